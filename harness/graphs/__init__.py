"""Capturing and guarding any callable. Nothing here knows of the Trainer."""
