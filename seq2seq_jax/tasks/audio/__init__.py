"""Speech recognition and audio classification."""
