# structeg==0.3.0
seed_everything: 0
trainer:
  max_epochs: 4
  enable_progress_bar: false
  default_root_dir: .
model:
  C: 1.0
  objective: log
  features: basic
data:
  train: train.txt
  val: null
  batch_size: 2
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 0.02
    weight_decay: 0.0
