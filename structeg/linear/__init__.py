"""Features, the feature matrix, and its products with weights. Internal; only `scorer` imports torch."""
