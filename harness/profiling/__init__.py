"""`profile`: where a training step's time and memory go, and what to change."""
