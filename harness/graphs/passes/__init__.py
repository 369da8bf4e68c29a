"""Rewrites of a trace that leave its meaning as it is."""
