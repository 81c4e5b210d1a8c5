"""numba kernels on NumPy arrays. They compute in float64, whatever they are given, and import no torch."""
