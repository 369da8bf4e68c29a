"""Saving a trained model for use without the harness, as a torch.export program or in ONNX."""
