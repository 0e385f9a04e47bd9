"""Training a candidate model, validating it and deciding on its adoption."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
