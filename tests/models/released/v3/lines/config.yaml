# structeg==0.3.0
seed_everything: 0
trainer:
  enable_progress_bar: false
  default_root_dir: .
model:
  C: 1.0
  tol: 0.03
  features: basic
data:
  train: train.jsonl
  val: null
