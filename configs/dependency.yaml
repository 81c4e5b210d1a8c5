# A projective dependency parser for CoNLL-U.
model:
  task: dependency
