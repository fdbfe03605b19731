"""Sources that are files: their paths, and their cached features."""
