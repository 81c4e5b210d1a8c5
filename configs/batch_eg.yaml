# Batch EG as the paper's Figure 2 prints it; the solver compact_eg takes the same steps without duals.
# These values suit a few hundred sentences. More need a smaller step.
model:
  task: tagger
  solver: batch_eg
  step_size: 1.0
  start: 3.0
trainer:
  max_epochs: 50
