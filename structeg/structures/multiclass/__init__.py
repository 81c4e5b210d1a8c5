"""One label for each example."""
