"""Model metadata, loaders, checkpoints and the backbone interface."""
