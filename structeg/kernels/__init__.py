"""Compiled inner loops. Internal."""
