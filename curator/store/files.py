"""Paths of the user's files: tables that the workspace imported, and outputs that contain data about recordings."""

import os
from collections.abc import Iterable
from pathlib import Path

from sqlalchemy import delete, insert, select

from curator.audio.filenames import decode_path, resolve_disk_path
from curator.store.database import Transaction, get_fact, iter_chunks, set_fact
from curator.store.schema import annotations, derived_files, trials

_INPUT_TABLES_FACT = "input_tables"


def _to_stored_path(root: Path, path: Path) -> str:
    """Return `path` relative to `root` if it lies inside, so that the workspace can be moved."""
    path = path.resolve()
    return decode_path(os.fspath(path.relative_to(root) if path.is_relative_to(root) else path))


def _to_disk_path(root: Path, stored_path: str) -> Path:
    return Path(resolve_disk_path(os.fspath(root / stored_path)))


def record_input_table(tx: Transaction, root: Path, source: object) -> None:
    """Protect `source` from being overwritten by an output. Anything but the path of a local file is ignored."""
    if isinstance(source, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(source)):
        stored_paths = {*(get_fact(tx, _INPUT_TABLES_FACT) or ()), _to_stored_path(root, Path(path))}
        set_fact(tx, _INPUT_TABLES_FACT, sorted(stored_paths))


def list_input_tables(tx: Transaction, root: Path) -> list[Path]:
    sources = filter(os.path.isabs, tx.scalars(select(annotations.c.source).distinct()))
    paths = [_to_disk_path(root, path) for path in (*(get_fact(tx, _INPUT_TABLES_FACT) or ()), *sources)]
    return [path.parent if path.parent.is_file() else path for path in paths]  # a sheet is named `book.xlsx/Sheet`


def is_registered_audio(tx: Transaction, root: Path, path: Path) -> bool:
    stored_path = _to_stored_path(root, path)
    locations = (decode_path(os.path.abspath(path)), stored_path, f"./{stored_path}")
    column = trials.c.location
    conditions = [column.startswith(f"{location}/", autoescape=True) for location in locations]  # archive members
    return any(
        tx.scalar(select(trials.c.id).where(condition).limit(1)) for condition in (column.in_(locations), *conditions)
    )


def record_derived_file(tx: Transaction, root: Path, path: Path, content_keys: Iterable[str]) -> None:
    stored_path = _to_stored_path(root, path)
    tx.execute(delete(derived_files).where(derived_files.c.path == stored_path))
    for keys in iter_chunks(set(content_keys)):
        tx.execute(insert(derived_files), [{"path": stored_path, "content": key} for key in keys])


def find_derived_files(tx: Transaction, root: Path, content_keys: Iterable[str]) -> list[Path]:
    """Return the existing files that were recorded with any of `content_keys`."""
    queries = (
        select(derived_files.c.path).where(derived_files.c.content.in_(keys)) for keys in iter_chunks(content_keys)
    )
    paths = {_to_disk_path(root, path) for query in queries for path in tx.scalars(query)}
    return sorted(filter(Path.is_file, paths))
