"""Kernels in plain PyTorch, built on matrix products. They suit a GPU, and many labels on a CPU."""
