# A parser over the treebank's grammar, with features of anchored rules.
model:
  task: wcfg
