"""From a study's cells to intervals and verdicts."""
