"""LightningModules, and the manual-optimization path."""
