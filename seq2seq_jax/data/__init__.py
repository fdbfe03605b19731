"""The input pipeline: reading files, splitting, tokenizing and batching. It imports no JAX."""
