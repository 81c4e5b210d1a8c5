# structeg==0.3.0
seed_everything: 0
trainer:
  enable_progress_bar: false
  default_root_dir: .
model:
  C:
  - 0.02
  - 0.1
  features: basic
data:
  train: train.txt
  val: train.txt
  batch_size: 2
