"""All SQL. Each function takes an open transaction from `Database`, so callers can combine calls atomically."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # Alembic is slow to import
