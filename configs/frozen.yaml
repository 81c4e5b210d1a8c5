# A frozen encoder alone under the head.
model:
  task: tagger
  encoder: google-bert/bert-base-cased
  features: none
