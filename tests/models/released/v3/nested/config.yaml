# structeg==0.3.0
seed_everything: 0
trainer:
  enable_progress_bar: false
  default_root_dir: .
model:
  task: nested
  C: 1.0
  objective: log
  tol: 0.03
  features: basic
  max_width: 3
data:
  train: train.jsonl
  val: null
