"""A training engine on PyTorch. Names load on first use, so `import stoker` is quick and changes nothing."""

import lazy_loader

__version__ = "0.3.0.dev0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
