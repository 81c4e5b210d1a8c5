# AdamW trains the encoder and EG the head, in turns.
model:
  task: tagger
  encoder: google-bert/bert-base-cased
  features: none
  objective: log
  C: 0.01
  finetune_epochs: 3
