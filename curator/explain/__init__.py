"""SHAP values in time and frequency, and their figures."""

import lazy_loader

# `shap` and `matplotlib` are slow to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
