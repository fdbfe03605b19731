"""Code that depends on the platform, or that exists only to save time or memory.

Nothing here changes a result beyond rounding, except the mixed precision that a caller requests.
"""
