"""Which pictures there are, with their labels and splits."""
