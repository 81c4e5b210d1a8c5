# structeg==0.2.0
seed_everything: 0
trainer:
  enable_progress_bar: false
  default_root_dir: .
model:
  features: basic
data:
  train: train.txt
  val: null
  batch_size: 2
