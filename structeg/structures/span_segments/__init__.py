"""Semi-Markov chains that are factored into spans and transitions."""
