"""Running `export`: resolving its output, choosing its rows, and recording what was written."""

import importlib
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from curator.context import Context
from curator.datasets.export import asvspoof, manifest, tables
from curator.datasets.export.card import build_data_card
from curator.datasets.export.clips import iter_clips
from curator.datasets.export.manifest import CARD_NAME, MANIFEST_NAME, Manifest
from curator.datasets.export.model_rows import load_model_rows, rewind_label_state
from curator.datasets.export.rows import SPLITS, VALIDATION_SPLIT, ExportRow, compute_short_hash, load_curated_rows
from curator.datasets.export.splitting import DEFAULT_VALIDATION_FRACTION, assign_splits
from curator.errors import CuratorError
from curator.files import PARTIAL_PREFIX, write_file
from curator.labels.state import LabelState, read_label_state
from curator.manifests.tables import TABLE_SUFFIXES, check_output_directory, check_output_path
from curator.progress import format_count, log_info
from curator.store import exports, lineage
from curator.store.exports import ExportedTrial
from curator.trials.audio_files import report_failures, verify_files
from curator.types import CLASS_NAMES

_DEFAULT_PATHS = {
    "csv": "curated.csv",
    "asvspoof": f"curated/{asvspoof.PROTOCOL}",
    "parquet": "curated-parquet",
    "lhotse": "curated-lhotse",
    "history": "annotations.csv",
}
_PROTOCOL_SUFFIXES = (".txt", ".tsv", ".trl", ".trn")  # ASVspoof 5's .tsv files are space-separated too


@dataclass(frozen=True)
class ExportResult:
    path: Path
    rows: int
    audio: Path | None = None
    """The directory that holds the audio."""
    version: str | None = None
    splits: dict[str, int] = field(default_factory=dict)
    """The row count of each split."""
    manifest: Path | None = None
    card: Path | None = None


@dataclass(frozen=True)
class _Dataset:
    rows: list[ExportRow]
    state: LabelState
    format_name: str
    model_name: str | None

    def build_card(self) -> str:
        return build_data_card(self.rows, self.state, self.format_name, self.model_name)

    def build_manifest(self, files: Mapping[str, Path]) -> Manifest:
        return Manifest.build(self.rows, self.format_name, self.model_name, files)


def export_dataset(
    context: Context,
    output: Path | None,
    format_name: str | None,
    *,
    with_base: bool,
    model_name: str | None,
    validation: float | None,
    group_by: Sequence[str],
) -> ExportResult:
    """See `Workspace.export`."""
    format_name = format_name or ("asvspoof" if output and output.suffix.lower() == ".txt" else "csv")
    if format_name not in _DEFAULT_PATHS:
        raise CuratorError(f"There is no format '{format_name}'. Choose from: {', '.join(_DEFAULT_PATHS)}.")
    validation = DEFAULT_VALIDATION_FRACTION if validation is None else validation
    if not 0 <= validation < 1:
        raise CuratorError(f"--validation must be a fraction from 0 to below 1, such as 0.2, not {validation}.")
    path, directory = _resolve_output((output or Path(_DEFAULT_PATHS[format_name])).absolute(), format_name)
    for target in filter(None, (path, directory)):
        context.check_overwrite(target)
    with context.lock_job("exporting"):
        state = read_label_state(context)
        if model_name is not None:
            with context.db.read() as tx:
                record = lineage.find_model(tx, model_name)
            state, model_name = rewind_label_state(context, state, record), record.name
        if format_name == "history":
            return _export_history(context, state, path)
        if model_name is None:
            rows = load_curated_rows(context, state, with_base=with_base)
        elif not (rows := load_model_rows(context, state, record)):
            raise CuratorError(f"'{model_name}' was trained elsewhere, and imported without --trained-on.")
        rows = _filter_exportable_rows(context, assign_splits(rows, validation, group_by), format_name)
        dataset = _Dataset(rows, state, format_name, model_name)
        result = (
            _export_audio(context, dataset, path, directory) if directory else _export_table(context, dataset, path)
        )
    validation_labels = {row.label for row in rows if row.split == VALIDATION_SPLIT}
    if validation and (missing := [label for label in CLASS_NAMES if label not in validation_labels]):
        log_info(f"The validation split has no {' or '.join(missing)} trial: too few recordings or speakers have one.")
    return result


def _resolve_output(output: Path, format_name: str) -> tuple[Path, Path | None]:
    """Return the path to report, and the directory of a format that has audio."""
    if format_name in ("csv", "history"):
        check_output_path(output, *TABLE_SUFFIXES)
        return output, None
    if format_name == "asvspoof" and output.suffix.lower() in _PROTOCOL_SUFFIXES and not output.is_dir():
        return output, output.parent if output.name == asvspoof.PROTOCOL else manifest.get_audio_directory(output)
    check_output_directory(output)
    return output / asvspoof.PROTOCOL if format_name == "asvspoof" else output, output


def _filter_exportable_rows(context: Context, rows: list[ExportRow], format_name: str) -> list[ExportRow]:
    """Drop rows whose audio has changed. A table keeps absent files, which may be on an unmounted disk."""
    _, failures = verify_files(context, [row.trial for row in rows])
    failures = [(trial, error) for trial, error in failures if not (format_name == "csv" and error.kind == "missing")]
    report_failures(failures)
    failed_ids = {trial.id for trial, _ in failures}
    rows = [row for row in rows if row.trial.id not in failed_ids]
    if format_name == "asvspoof" and (unlabelled_count := sum(row.label is None for row in rows)):
        log_info(f"Left out {format_count(unlabelled_count, 'trial')} with no label, which a protocol cannot list.")
        rows = [row for row in rows if row.label]
    if not rows:
        raise CuratorError("There are no labelled trials to export yet.")
    return rows


def _export_history(context: Context, state: LabelState, path: Path) -> ExportResult:
    with context.db.read() as tx:
        annotated = context.catalog.get_by_id(tx, sorted({vote.trial_id for vote in state.history}))
    tables.write_history_table(path, state)
    trials = [ExportedTrial(trial.digest, trial.content_key, None, None) for trial in annotated]
    with context.db.write() as tx:
        exports.add_export(tx, context.root, f"history-{compute_short_hash(repr(trials))}", path, trials)
    return ExportResult(path, len(state.history))


def _export_table(context: Context, dataset: _Dataset, path: Path) -> ExportResult:
    tables.write_span_table(path, dataset.rows)
    if not path.is_file() or path.is_relative_to("/dev"):  # a pipe or a device has no directory for the other files
        return _record_export(context, dataset.build_manifest({}), path)
    manifest_path, card_path = manifest.get_table_sidecars(path)
    write_file(card_path, dataset.build_card())
    contents = dataset.build_manifest({file.name: file for file in (path, card_path)})
    write_file(manifest_path, contents.to_json())
    return replace(_record_export(context, contents, path), manifest=manifest_path, card=card_path)


def _export_audio(context: Context, dataset: _Dataset, path: Path, directory: Path) -> ExportResult:
    """Write everything to a staging directory first, so that a failure leaves an earlier export whole."""
    writer = importlib.import_module(f"{__package__}.{dataset.format_name}")  # on demand, since pyarrow is optional
    staging = directory / f"{PARTIAL_PREFIX}export"
    manifest.check_entries_replaceable(directory, writer.ENTRIES)
    shutil.rmtree(staging, ignore_errors=True)  # left by a killed process
    staging.mkdir(parents=True)
    try:
        rows = writer.write_dataset(staging, directory, dataset.rows, iter_clips(context, dataset.rows))
        dataset = replace(dataset, rows=rows)
        card_header = writer.format_card_header(rows) if dataset.format_name == "parquet" else ""
        write_file(staging / CARD_NAME, card_header + dataset.build_card())
        files = {file.relative_to(staging).as_posix(): file for file in staging.rglob("*") if file.is_file()}
        contents = dataset.build_manifest(files)
        write_file(staging / MANIFEST_NAME, contents.to_json())
        result = _record_export(context, contents, path, directory)
        manifest.publish_files(staging, directory, contents)
    finally:
        shutil.rmtree(staging)
    if writer is asvspoof and path != directory / asvspoof.PROTOCOL:
        write_file(path, (directory / asvspoof.PROTOCOL).read_bytes())
    return replace(result, manifest=directory / MANIFEST_NAME, card=directory / CARD_NAME)


def _record_export(context: Context, contents: Manifest, path: Path, directory: Path | None = None) -> ExportResult:
    with context.db.write() as tx:
        exports.add_export(tx, context.root, contents.version, directory or path, contents.list_trials())
    split_counts = {split: sum(row.split == split for row in contents.rows) for split in SPLITS}
    return ExportResult(path, len(contents.rows), directory, contents.version, split_counts)
