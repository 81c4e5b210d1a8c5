"""The general route reaches any structure and any linear scorer through autograd."""
