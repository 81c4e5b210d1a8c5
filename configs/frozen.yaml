# A frozen encoder alone under the head.
model:
  encoder: google-bert/bert-base-cased
  features: none
