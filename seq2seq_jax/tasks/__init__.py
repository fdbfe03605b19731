"""Everything that depends on the kind of data: text, audio, images and time series.

Code outside this package uses only the interface in `base.py` and the functions in `registry.py`.
"""
