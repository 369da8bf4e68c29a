"""Fitting a step into the memory that there is."""
