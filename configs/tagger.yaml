# A sparse max-margin tagger. These are the defaults.
model:
  task: tagger
  objective: hinge
  C: 0.1
  tol: 1.0e-2
