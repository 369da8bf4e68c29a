"""Saving and loading checkpoints and weights."""
