"""Entities that nest."""
