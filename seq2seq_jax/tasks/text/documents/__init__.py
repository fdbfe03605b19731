"""Translates the lines of a document: a sentence at a time, and with their markup unchanged.

`translator.py` is the file to open first. It needs only a function from texts to outputs.

An export includes every module here except `run_adapter.py`, so those import only each other, the
standard library and sentencex, and must run on Python 3.11.
"""
