"""From raw input to predictions: taggers, parsers and classifiers. Internal; `structeg.load` is the way in."""
