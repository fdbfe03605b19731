"""What every run has, whatever its task: a directory, metadata, checkpoints and a model."""
