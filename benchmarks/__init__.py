"""Measurements behind the figures in docs/performance.md. Run each as `python -m benchmarks.NAME`."""
