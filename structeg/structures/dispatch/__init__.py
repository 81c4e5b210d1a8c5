"""Which kernel runs: `table` lists the kernels, `choice` picks one, and `results` gives its result a gradient."""
