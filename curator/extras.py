"""Optional dependencies. Each belongs to an extra in pyproject.toml."""

from collections.abc import Iterator
from contextlib import contextmanager

from curator.errors import CuratorError


def format_install_hint(extra: str) -> str:
    return f"Install the `{extra}` extra: run `pip install '.[{extra}]'` in curator's source directory."


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Convert a failed import to a `CuratorError` that names `feature` and the `extra` that provides it."""
    try:
        yield
    except ImportError as error:
        raise CuratorError(f"{feature} needs an optional package ({error}). {format_install_hint(extra)}") from error
