"""The Flax modules of a model: front end -> encoder -> decoder -> head.

Start with `rnn.py` and `cells.py`, or with `transformer.py`. `seq2seq.py` joins the components,
and `factory.py` builds them from `ModelSettings`. No other module here reads a setting.

Arrays are batch-first, padding comes last, and a mask is true at the positions that are not
padding.
"""
