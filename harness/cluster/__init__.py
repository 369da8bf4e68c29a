"""Ranks, signals, SLURM and exact evaluation."""
