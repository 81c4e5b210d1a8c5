"""Bounds on the optimum. Nothing here changes the weights, the duals or the schedule."""
