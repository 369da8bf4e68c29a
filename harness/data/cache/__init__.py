"""Decoded pixels, and the files that keep them."""
