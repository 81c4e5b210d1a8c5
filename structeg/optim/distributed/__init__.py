"""Steps on several processes."""
