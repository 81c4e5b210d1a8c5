"""Benchmarks, each beside its peers in one run. `scripts/benchmark` runs them."""
