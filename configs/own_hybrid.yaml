# An encoder and hand-made features under one CRF, in a module of your own: structeg/examples/hybrid.py.
# The scorer gets labels, num_attributes and vector_size from the data, and the backbone gets the encoder's name.
model:
  class_path: structeg.lightning.EGModule
  init_args:
    scorer: {class_path: structeg.examples.hybrid.Hybrid}
    backbone: {class_path: structeg.lightning.WordEncoder}
    objective: softmax_margin
    tol: 0.01
data:
  class_path: structeg.lightning.TaggingDataModule
  init_args:
    train: sample:train
    val: sample:dev
    encoder: google-bert/bert-base-cased
