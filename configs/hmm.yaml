# A hidden Markov model, from counts.
model:
  task: tagger
  solver: counts
