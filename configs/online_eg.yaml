# Online EG as the paper prints it, with its edge features.
model:
  task: tagger
  solver: online_eg
  step_size: 10.0
  start: 10.0
  edge_features: true
trainer:
  max_epochs: 50
