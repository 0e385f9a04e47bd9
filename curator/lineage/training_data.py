"""Which of the workspace's trials a model has seen."""

from dataclasses import dataclass, field
from pathlib import Path

from curator.context import Context
from curator.datasets.export.manifest import find_manifest
from curator.datasets.export.rows import TRAIN_SPLIT
from curator.errors import CuratorError
from curator.progress import log_info
from curator.store import exports, lineage
from curator.store.exports import ExportedTrial, ExportRecord
from curator.store.lineage import ExportDetails

NO_EXPORT = "none"


@dataclass(frozen=True)
class SeenData:
    """What an imported model trained on."""

    details: ExportDetails | None = None
    labels: dict[str, tuple[str | None, float]] = field(default_factory=dict)
    """The label and weight by content key. The other segments of its training recordings are `SEEN_ONLY`."""
    pool_label_count: int = 0


def resolve_seen_data(context: Context, trained_on: str | None) -> SeenData:
    """`trained_on` is an export's path or version, or `none`. If it is None, every exported train split is seen."""
    if trained_on == NO_EXPORT:
        return SeenData({"versions": [], "assumed": False})
    with context.db.read() as tx:
        records = [r for r in exports.list_exports(tx) if any(trial.split == TRAIN_SPLIT for trial in r.trials)]
    if trained_on is None:
        if not records:
            return SeenData()
        trials = [trial for record in records for trial in record.trials]
        details: ExportDetails = {"versions": [record.version for record in records], "assumed": True}
    else:
        version, trials = _find_export(context, trained_on, records)
        details = {"versions": [version], "assumed": False}
    trials = [trial for trial in trials if trial.split == TRAIN_SPLIT]
    with context.db.read() as tx:
        segments = context.catalog.find_by_column(
            tx, "digest", {trial.digest for trial in trials}, include_removed=True
        )
        pool_names = {name for name, (role, _) in lineage.get_set_kinds(tx).items() if role == "pool"}
    labels = {segment.content_key: lineage.SEEN_ONLY for segment in segments if segment.content_key}
    if details["assumed"]:
        return SeenData(details, labels)
    trained = {trial.content_key: (trial.label, 1.0) for trial in trials if trial.content_key in labels}
    pool_keys = {segment.content_key for segment in segments if segment.set in pool_names}
    return SeenData(details, labels | trained, len(pool_keys & trained.keys()))


def _find_export(context: Context, reference: str, records: list[ExportRecord]) -> tuple[str, list[ExportedTrial]]:
    if record := next((record for record in records if record.version == reference), None):
        return record.version, record.trials
    path = Path(reference).expanduser()
    if not (manifest := find_manifest(path)):
        versions = ", ".join(f"{record.version} ({record.paths[0]})" for record in records) or "none yet"
        raise CuratorError(
            f"--trained-on '{reference}' is not an export with a manifest, a version or '{NO_EXPORT}'. "
            f"This workspace's versions are: {versions}."
        )
    paths = {path for record in records if record.version == manifest.version for path in record.paths}
    if others := [r.version for r in records if r.version != manifest.version and not paths.isdisjoint(r.paths)]:
        log_info(
            f"{path} holds version {manifest.version}, and has also held {', '.join(others)}. "
            "If the model trained on an earlier one, give that version to --trained-on."
        )
    return manifest.version, manifest.list_trials()
