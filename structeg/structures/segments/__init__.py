"""Semi-Markov chains."""
