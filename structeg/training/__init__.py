"""The run that trains a built-in model, and its folder. Internal, and free of Lightning."""
