"""Metrics of outputs against raw references, with confidence intervals and significance tests."""
