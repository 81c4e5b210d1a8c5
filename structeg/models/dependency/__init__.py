"""A dependency parser."""
