"""Graph replay and compilation."""
