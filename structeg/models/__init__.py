"""Takes raw input to predictions, for each kind of model. It is internal, and `structeg.load` is the way in."""
