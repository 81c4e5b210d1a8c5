"""A constituency parser over the treebank's grammar."""
