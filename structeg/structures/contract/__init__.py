"""What every structure is, and what follows from that."""
