# structeg==0.3.0
seed_everything: 0
trainer:
  enable_progress_bar: false
  default_root_dir: .
model:
  task: classifier
  tol: 0.03
data:
  train: train.svm
  val: null
