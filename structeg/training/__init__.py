"""The run that trains any model, and its folder. It is internal, and free of Lightning."""
