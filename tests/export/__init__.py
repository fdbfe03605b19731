"""Tests of exports and of the ONNX converter."""
