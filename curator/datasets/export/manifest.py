"""An export's manifest, and replacing one export with another without touching other files."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from curator.datasets.export.rows import ExportRow, compute_version
from curator.errors import CuratorError
from curator.store.exports import ExportedTrial

MANIFEST_NAME, CARD_NAME = "manifest.json", "README.md"


class ManifestRow(BaseModel):
    trial: str
    split: str
    label: str | None
    bag: bool
    recording: str
    digest: str
    """The hash of the source file's bytes."""
    spans: list[tuple[int | None, float, float | None]]
    """The channel, start and end of each segment in the source file."""
    content_keys: list[str]


class Manifest(BaseModel):
    version: str
    format: str
    model: str | None
    files: dict[str, str]
    """The SHA-256 of each file, by its path relative to the manifest."""
    rows: list[ManifestRow]

    @classmethod
    def build(cls, rows: Sequence[ExportRow], format_name: str, model: str | None, files: Mapping[str, Path]) -> Self:
        return cls(
            version=compute_version(rows),
            format=format_name,
            model=model,
            files={name: _hash_file(files[name]) for name in sorted(files)},
            rows=list(map(_build_manifest_row, rows)),
        )

    def to_json(self) -> str:
        return f"{self.model_dump_json(indent=1)}\n"

    def list_trials(self) -> list[ExportedTrial]:
        return [
            ExportedTrial(row.digest, key, None if row.bag else row.label, row.split)
            for row in self.rows
            for key in row.content_keys
        ]


def _build_manifest_row(row: ExportRow) -> ManifestRow:
    return ManifestRow(
        trial=row.name,
        split=row.split,
        label=row.label,
        bag=row.is_bag,
        recording=row.trial.recording,
        digest=row.trial.digest,
        spans=[trial.span[1:] for trial in row.segments],
        content_keys=[trial.content_key for trial in row.segments],
    )


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_table_sidecars(table: Path) -> tuple[Path, Path]:
    """Return the paths of a table's manifest and data card."""
    return table.with_name(f"{table.name}.{MANIFEST_NAME}"), table.with_name(f"{table.name}.card.md")


def get_audio_directory(protocol: Path) -> Path:
    return protocol.with_name(f"{protocol.stem}-audio")


def read_manifest(path: Path) -> Manifest | None:
    """Return None if `path` is not an export's manifest."""
    with suppress(ValidationError):
        return Manifest.model_validate_json(path.read_bytes()) if path.is_file() else None
    return None


def find_manifest(path: Path) -> Manifest | None:
    """Return the manifest of the export at `path`: its directory, its table or protocol, or any file in it."""
    path = path.resolve()
    if not path.name or not path.exists():
        return None
    named = path, path / MANIFEST_NAME, get_table_sidecars(path)[0], get_audio_directory(path) / MANIFEST_NAME
    if manifest := next(filter(None, (read_manifest(other) for other in named if other.suffix == ".json")), None):
        return manifest
    for parent in path.parents:
        if (manifest := read_manifest(parent / MANIFEST_NAME)) and path.relative_to(
            parent
        ).as_posix() in manifest.files:
            return manifest
    return None


def check_entries_replaceable(directory: Path, entries: Iterable[str]) -> None:
    """Raise if `directory` has one of `entries` that an earlier export did not write."""
    previous = read_manifest(directory / MANIFEST_NAME)
    owned = {MANIFEST_NAME, *(name.partition("/")[0] for name in previous.files)} if previous else set()
    for name in (MANIFEST_NAME, CARD_NAME, *entries):
        if name not in owned and (directory / name).exists():
            raise CuratorError(f"The export would overwrite {directory / name}. Name a new directory with -o.")


def publish_files(staging: Path, directory: Path, manifest: Manifest) -> None:
    """Move an export from `staging` to `directory`, and delete the files of the export that it replaces.

    The manifest is replaced before the other files arrive, so that a repeat of an interrupted call owns all of them.
    """
    previous, root = read_manifest(directory / MANIFEST_NAME), directory.resolve()
    for name in previous.files if previous else ():
        if (path := directory / name).resolve().is_relative_to(root) and path.is_file():
            path.unlink()
            for parent in path.relative_to(directory).parents[:-1]:
                with suppress(OSError):  # it is not empty
                    (directory / parent).rmdir()
    for name in (MANIFEST_NAME, *manifest.files):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(directory / name)
