"""Imports a Hugging Face checkpoint as an ordinary run. `importer.py` is the entry point."""
