# The dependency parser with a frozen encoder beside its sparse features.
model:
  task: dependency
  encoder: google-bert/bert-base-cased
