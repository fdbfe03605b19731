"""Converts a JAX function with symbolic input shapes to ONNX. It knows nothing of our models.

`graph` interprets a jaxpr, and `rules` has the translation of each primitive, with `indexing` for
gather and scatter and `int8` for quantization. jax2onnx would do the same job, but it requires
fixed sequence lengths and an older Orbax.
"""
