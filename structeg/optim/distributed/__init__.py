"""Steps on several processes or threads."""
