"""Tests of the run directory, its checkpoints and its migrations."""
