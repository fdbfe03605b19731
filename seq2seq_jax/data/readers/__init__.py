"""Reads the user's files, DataFrames and dictionaries. Start at `pairs` or `inputs`."""
