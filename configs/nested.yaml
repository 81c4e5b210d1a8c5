# Entities that lie in one another. Add --model.encoder for an encoder's vectors beside the features.
model:
  task: nested
