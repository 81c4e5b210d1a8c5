# A span parser for bracketed treebanks.
model:
  task: parser
