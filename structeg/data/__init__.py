"""Readers, writers, features and metrics. Internal, and free of torch."""
