"""`diagnose`: real steps in each half mode beside fp32, and advice that has been tried."""
