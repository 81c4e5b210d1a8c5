"""What all kernels share: compiling, caching, vectors and threads. Internal."""
