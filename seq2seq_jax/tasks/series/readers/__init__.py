"""Parsing of tables into time series. The entry point is `loading.read_series`."""
