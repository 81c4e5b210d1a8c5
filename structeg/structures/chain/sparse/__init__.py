"""Chains with many states and few transitions."""
