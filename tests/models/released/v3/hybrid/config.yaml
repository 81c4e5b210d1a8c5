# structeg==0.3.0
seed_everything: 0
trainer:
  enable_progress_bar: false
  default_root_dir: .
model:
  tol: 0.03
  features: basic
  encoder: encoder
data:
  train: train.txt
  val: null
