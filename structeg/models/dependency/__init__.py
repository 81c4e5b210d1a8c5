"""A projective dependency parser."""
