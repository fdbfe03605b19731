"""Time series forecasting.

`readers/` parses a table into regular `Series`, and `splits.py` splits them in time. `windows.py`
slices the splits into windows, and `scaling.py` converts a window to model inputs and targets.
`forecaster.py` is the public API.

pandas is imported inside the functions that use it, so that other tasks do not pay for the import.
"""
