"""Carries any structure to its kernels on the CPU or the GPU, and back."""
