"""Saved results to statistics, tables and a page. Nothing here imports torch."""
