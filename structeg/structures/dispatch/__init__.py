"""Which kernel runs: `table` lists the kernels, `choice` picks one, and `on_cpu` and `on_gpu` call it."""
