"""What the three parsers share."""
