"""Watching a model's numbers: the health check and `diagnose`."""
