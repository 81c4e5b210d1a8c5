# Walks five values of C with warm starts, and keeps the best on --data.val.
model:
  task: tagger
  C: [0.01, 0.02, 0.05, 0.1, 0.2]
