"""Import of a user's Python code from its current files, and detection of changes to it."""

import ast
import hashlib
import importlib
import importlib.util
import pkgutil
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class ModuleSource:
    path: Path
    code: str
    """Without comments or layout, which cannot change a score."""

    @property
    def is_installed(self) -> bool:
        return not _INSTALL_DIRECTORIES.isdisjoint(self.path.parts)


_last_imports: dict[str, tuple[str, dict[str, ModuleSource]]] = {}  # each factory module's directory and code


def call_factory(factory: str, directory: str) -> Any:
    """Import and call `factory`, searching `directory` first. Modules edited since their import are imported again."""
    name = factory.partition(":")[0]
    (previous_directory, previous_sources), current_sources = _last_imports.get(name, ("", {})), collect_sources([name])
    if (previous_directory, previous_sources) != (directory, current_sources):
        _unload_modules(previous_sources | current_sources)
    if directory not in sys.path:
        sys.path.append(directory)  # for what the code imports later
    sys.path.insert(0, directory)
    try:
        model = pkgutil.resolve_name(factory)()
    finally:
        sys.path.remove(directory)
    _last_imports[name] = directory, collect_sources([name])
    return model


def describe_error(error: Exception) -> str:
    """Return the error's type and text, with the innermost line of uninstalled code that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_user_file(Path(frame.filename))]
    location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{location}"


def _is_user_file(path: Path) -> bool:
    library_roots = (Path(ast.__file__).parent, Path(__file__).parents[2])  # the standard library, and curator
    is_library = any(map(path.is_relative_to, library_roots)) or not _INSTALL_DIRECTORIES.isdisjoint(path.parts)
    return path.is_file() and not is_library


def _unload_modules(sources: dict[str, ModuleSource]) -> None:
    for name, source in sources.items():
        if not source.is_installed and name != "__main__":
            sys.modules.pop(name, None)
            # Python would reuse this bytecode after an edit within the same second that kept the file's size.
            with suppress(OSError):
                Path(importlib.util.cache_from_source(str(source.path))).unlink()
    importlib.invalidate_caches()


def collect_sources(names: Iterable[str]) -> dict[str, ModuleSource]:
    """Return the modules `names` and their transitive imports. The only installed package included is the first's."""
    pending, sources = list(names), dict[str, ModuleSource]()
    package = pending[0].partition(".")[0]
    while pending:
        name = pending.pop()
        module, top_level = sys.modules.get(name), name.partition(".")[0]
        is_external = top_level != package
        if module is None or name in sources or (is_external and top_level in (*sys.stdlib_module_names, "curator")):
            continue
        pending.append(name.rpartition(".")[0])
        path = Path(getattr(module, "__file__", None) or "")
        if path.suffix == ".py" and path.is_file() and not (is_external and ModuleSource(path, "").is_installed):
            tree = ast.parse(path.read_bytes(), path)
            sources[name] = ModuleSource(path, ast.unparse(tree))
            pending += _iterate_imports(tree, module)
    return sources


def _iterate_imports(tree: ast.Module, module: ModuleType) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            anchor = module.__package__ or ""
            parent = anchor.rsplit(".", node.level - 1)[0] if node.level else ""
            origin = ".".join(filter(None, [parent, node.module]))
            yield from (origin, *(f"{origin}.{alias.name}" for alias in node.names))


def compute_source_digest(sources: dict[str, ModuleSource]) -> str:
    return hashlib.sha256(repr([(name, sources[name].code) for name in sorted(sources)]).encode()).hexdigest()[:24]


def get_uninstalled_files(sources: dict[str, ModuleSource]) -> dict[str, str]:
    """Return the code that is not installed, by its path below an import root."""
    return {
        name.replace(".", "/") + ("/__init__.py" if source.path.name == "__init__.py" else ".py"): source.code
        for name, source in sources.items()
        if not source.is_installed
    }
