"""The update rule, master weights, and one-pass optimizers. Nothing here imports Lightning."""
