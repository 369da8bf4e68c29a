"""From options to an assembled Trainer; the run folder, checkpoints and resume."""
