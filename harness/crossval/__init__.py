"""Cross-validation: an ordinary run for each fold, and their results together."""
