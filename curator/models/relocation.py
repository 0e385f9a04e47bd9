"""Finding a directory that a model file names by absolute path, after its workspace has moved."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_workspace_root: ContextVar[Path | None] = ContextVar("workspace_root", default=None)


@contextmanager
def use_model_location(model_path: Path) -> Iterator[None]:
    """Within the block, `locate_directory` searches the workspace whose `models/` directory holds `model_path`."""
    token = _workspace_root.set(model_path.resolve().parent.parent)
    try:
        yield
    finally:
        _workspace_root.reset(token)


def locate_directory(stored_path: str, pattern: str) -> str:
    """Return `stored_path` or, if it is missing, its longest suffix under the workspace that contains `pattern`.

    The stored path is part of the model's fingerprint, so it is never rewritten.
    """
    root, path = _workspace_root.get(), Path(stored_path)
    if root is None or not path.is_absolute() or path.is_dir():
        return stored_path
    candidates = (root.joinpath(*path.parts[start:]) for start in range(1, len(path.parts) + 1))
    return next((str(candidate) for candidate in candidates if any(candidate.glob(pattern))), stored_path)
