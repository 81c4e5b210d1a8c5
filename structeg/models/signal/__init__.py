"""Sequences of numeric vectors, such as sensor readings."""
