"""A strategy decides what EG changes between passes. The solver holds one, and does not ask which."""
