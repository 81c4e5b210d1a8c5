"""Dependency trees whose arcs may cross."""
