# A frozen encoder and the sparse features under one head.
model:
  task: tagger
  encoder: google-bert/bert-base-cased
  features: default
  last_subword: true
  bioes: true
  objective: softmax_margin
