"""From raw input to predictions, with a folder for each kind of model. Internal; `structeg.load` is the way in."""
