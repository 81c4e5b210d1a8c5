"""Sets of labelled spans that nest."""
