"""Batches, made on the training device."""
