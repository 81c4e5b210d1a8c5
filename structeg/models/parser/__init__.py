"""A constituency parser over labelled spans."""
