"""A scorer of one's own is a kind of model too. Nothing here needs Lightning."""
