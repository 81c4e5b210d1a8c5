# A biaffine dependency parser of your own: structeg/examples/networks.py. Give --data.train and --data.val.
model:
  class_path: structeg.lightning.GradientModule
  init_args:
    scorer: {class_path: structeg.examples.networks.Biaffine}
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.004, betas: [0.9, 0.9], fused: true}}
    lr_scheduler: {class_path: torch.optim.lr_scheduler.ExponentialLR, init_args: {gamma: 0.85}}
data:
  class_path: structeg.lightning.ParsingDataModule
  init_args: {train: train.conllu}
