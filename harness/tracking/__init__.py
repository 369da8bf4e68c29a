"""What is recorded of a run: events, hyperparameters, progress and results."""
