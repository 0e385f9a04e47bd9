"""`export`: the curated set as a table or as audio for a training recipe, with its manifest and data card."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
