"""Decoding algorithms. They take a step function and its state, and import no model.

Start with `greedy.py`, then `beam.py`. `base.py` has the types that they share.
"""
