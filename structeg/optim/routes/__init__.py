"""How a solver reaches the data. `training/runs/route.py` chooses a route for the built-in models."""
