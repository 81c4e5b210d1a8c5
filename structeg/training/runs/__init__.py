"""The kinds of run: by a solver of the dual, on active labels, or by gradient."""
