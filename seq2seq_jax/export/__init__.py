"""Exports a run as a directory that predicts without this library.

`writer` validates the request and assembles the files, `serialization` traces the search for JAX or
for `onnx`, and `directory` writes the files. `predict.py` is the script that the export runs.
"""
