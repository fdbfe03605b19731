"""The special token ids that every vocabulary reserves: padding, unknown, BOS and EOS.

They have no text form, so no input can be tokenized into them.
"""

PAD = 0
UNKNOWN = 1
START = 2
END = 3
NUM_SPECIAL_TOKENS = 4
