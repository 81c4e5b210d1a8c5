"""A linear classifier."""
