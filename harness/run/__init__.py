"""A command's run: its folder, resuming it, and its summary."""
