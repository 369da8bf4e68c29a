"""What a trained model hands over: predictions, files that run without the harness, and which of them to ship."""
