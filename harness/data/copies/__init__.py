"""Which files show one picture."""
