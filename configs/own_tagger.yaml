# A BiLSTM tagger of your own: structeg/examples/networks.py. The scorer gets its sizes from the data.
model:
  class_path: structeg.lightning.GradientModule
  init_args:
    scorer: {class_path: structeg.examples.networks.BiLSTM}
    objective: softmax_margin
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.002, fused: true}}
    lr_scheduler: {class_path: torch.optim.lr_scheduler.ExponentialLR, init_args: {gamma: 0.85}}
data:
  class_path: structeg.lightning.TaggingDataModule
  init_args: {train: "sample:train", val: "sample:dev", min_count: 2}
