# A scorer of nested entities of your own: structeg/examples/networks.py. Give --data.train and --data.val.
model:
  class_path: structeg.lightning.GradientModule
  init_args:
    scorer: {class_path: structeg.examples.networks.SpanScorer}
    objective: softmax_margin
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.003, fused: true}}
    lr_scheduler: {class_path: torch.optim.lr_scheduler.ExponentialLR, init_args: {gamma: 0.85}}
data:
  class_path: structeg.lightning.TaggingDataModule
  init_args: {train: train.jsonl, nested: true, min_count: 2}
