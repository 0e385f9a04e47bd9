"""Verdicts on whole recordings. This package needs no workspace and, for an ONNX model, no torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
