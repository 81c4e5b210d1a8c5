"""Tag schemes, trees, tokens and metrics. Internal, and free of torch."""
