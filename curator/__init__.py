"""Active-learning data curation for speech anti-spoofing. Start from `Workspace`, or from `Detector` to deploy."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
