"""The fused route trains on a feature matrix inside CPU kernels."""
