"""Watching a model's numbers: their ranges, and where they stop being finite."""
