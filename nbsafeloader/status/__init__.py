"""Records of workers and loaders."""
