"""The record of exports: where each version was written, and which recordings it holds."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import select

from curator.store.database import Transaction, get_fact, set_fact
from curator.store.schema import facts

_FACT_PREFIX = "export:"


class ExportedTrial(NamedTuple):
    digest: str
    content_key: str
    label: str | None
    """None for a segment of a bag, and in a history export."""
    split: str | None
    """None in a history export."""


@dataclass(frozen=True)
class ExportRecord:
    version: str
    paths: list[str]
    """Relative to the workspace if they lie inside it."""
    trials: list[ExportedTrial]


def list_exports(tx: Transaction) -> list[ExportRecord]:
    values = tx.scalars(select(facts.c.value).where(facts.c.name.startswith(_FACT_PREFIX)).order_by(facts.c.name))
    return [ExportRecord(**value | {"trials": list(map(ExportedTrial._make, value["trials"]))}) for value in values]


def add_export(tx: Transaction, root: Path, version: str, path: Path, trials: list[ExportedTrial]) -> None:
    earlier_paths = (get_fact(tx, _FACT_PREFIX + version) or {}).get("paths", [])
    stored_path = str(path.relative_to(root) if path.is_relative_to(root) else path)
    _save_export(tx, ExportRecord(version, sorted({*earlier_paths, stored_path}), trials))


def find_export_paths(tx: Transaction, root: Path, digests: Collection[str]) -> list[Path]:
    """Return each path to which a recording with one of `digests` was exported, even if it has moved since."""
    matches = (record for record in list_exports(tx) if any(trial.digest in digests for trial in record.trials))
    return sorted({root / path for record in matches for path in record.paths})


def erase_exported_trials(tx: Transaction, digests: Collection[str]) -> None:
    """Remove the recordings with `digests` from the record. The exported files are not changed."""
    for record in list_exports(tx):
        if len(remaining := [trial for trial in record.trials if trial.digest not in digests]) < len(record.trials):
            _save_export(tx, replace(record, trials=remaining))


def _save_export(tx: Transaction, record: ExportRecord) -> None:
    set_fact(tx, _FACT_PREFIX + record.version, vars(record))
