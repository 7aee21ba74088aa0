"""A training engine on PyTorch. Names load on first use, so `import stoker` is quick and changes nothing."""

import lazy_loader

from stoker.runtime.environment import keeping_environment

__version__ = "0.3.0"

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = keeping_environment()(_load)
