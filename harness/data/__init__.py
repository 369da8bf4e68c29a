"""The image DataModule, its sources and its loaders."""
