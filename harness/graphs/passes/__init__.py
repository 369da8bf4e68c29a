"""Reading a trace, and rewrites that leave its meaning as it is."""
