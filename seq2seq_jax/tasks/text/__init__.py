"""The tasks whose outputs are text. The audio and image tasks build on them.

Training data passes through `formats`, `corpus`, `vocabularies` and `dataset`, in that order.
Prediction starts in `run`.
"""
