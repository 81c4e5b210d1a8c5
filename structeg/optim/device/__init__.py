"""The device route trains on a feature matrix inside Triton kernels."""
