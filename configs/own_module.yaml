# A module and a data module of your own, by class path. These two classes are in structeg/examples/own_module.py.
model:
  class_path: structeg.lightning.EGModule
  init_args:
    scorer:
      class_path: structeg.examples.own_module.LinearTagger
      init_args: {inputs: 3, labels: 3}
    C: 0.1
    objective: log
data:
  class_path: structeg.examples.own_module.NoisyReadings
  init_args: {labels: 3}
