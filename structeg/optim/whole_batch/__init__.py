"""Quasi-Newton steps on the smoothed primal, for problems on which EG's steps cannot be small."""
