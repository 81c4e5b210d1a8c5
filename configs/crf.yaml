# A sparse CRF, whose probabilities need no calibration.
model:
  task: tagger
  objective: log
  C: 1.0
  tol: 1.0e-4
