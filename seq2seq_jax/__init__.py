"""Sequence-to-sequence learning in JAX and Flax. `__init__.pyi` lists the public names.

They are imported lazily, so that the command line can handle signals before JAX loads.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
