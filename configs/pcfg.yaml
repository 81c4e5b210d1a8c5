# A treebank PCFG, from counts.
model:
  task: wcfg
  solver: counts
