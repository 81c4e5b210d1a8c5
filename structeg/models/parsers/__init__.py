"""The three parsers: of labelled spans, of a treebank's grammar, and of dependencies."""
