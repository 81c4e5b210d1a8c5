"""One step of EG. `rules` says when it is accepted; `tensors` and `kernel` apply that on the two routes."""
