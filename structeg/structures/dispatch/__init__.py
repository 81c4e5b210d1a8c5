"""Which kernel runs: `table` lists the kernels, `choice` picks one, and `calls` adds autograd and compiling."""
