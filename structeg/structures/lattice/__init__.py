"""Chains in which each position has only a few of the labels."""
