"""What is being solved, and the weights and duals so far."""
