"""Binary trees of labelled spans."""
