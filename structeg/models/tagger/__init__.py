"""A linear-chain tagger."""
