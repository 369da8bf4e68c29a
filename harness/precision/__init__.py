"""The table of modes, and what each does to a forward pass."""
