# The CRF of crf.yaml, trained by a gradient optimizer.
model:
  task: tagger
  objective: log
  C: 1.0
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 0.02
    weight_decay: 0.0  # The objective has its own L2 term.
data:
  batch_size: 64
trainer:
  max_epochs: 10
