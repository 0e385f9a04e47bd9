"""Label Studio: the client, the local server, task assignment, delivery and synchronization."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
