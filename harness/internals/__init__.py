"""Every use of a private name of torch or Lightning. tests/test_internals.py fails when one moves."""
