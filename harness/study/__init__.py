"""`bench` and `compare`: the plan, and one process per cell."""
