"""`forget`: erasing the workspace's data about recordings, and listing what remains. Source audio is never modified."""

import shlex
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from curator.annotation.connection import PRACTICE_FACT, erase_clips
from curator.context import Context
from curator.datasets.erasure_models import erase_precomputed_rows, find_probes_with_landmarks
from curator.datasets.erasure_rounds import redact_round_settings
from curator.errors import CuratorError, StudioError
from curator.files import PARTIAL_PREFIX
from curator.labels.state import read_label_state
from curator.models.augmentation import CHANNELS, compute_view_key
from curator.store import erasure, exports, files, lineage
from curator.store.arrays import ArrayCache, to_key_array
from curator.store.database import get_fact, set_fact
from curator.trials.audio_files import SAVING_JOB
from curator.trials.leakage import find_recoded_copies
from curator.trials.references import to_file_stem
from curator.trials.resolver import load_resolver
from curator.types import Trial

_WRITING_JOBS = ("adding audio", "selecting trials", "training", "exporting", "sending a round", "pulling labels")
_REPORT_MARKER = b": curator report</title>"
_REPORT_MARKER_BYTES = 4096  # the marker lies within this many bytes of a report's start


@dataclass(frozen=True)
class RemainingData:
    description: str
    remedy: str
    """How to remove it."""


@dataclass
class ErasureResult:
    trials: list[str]
    """Every segment, channel and byte-identical copy of the recordings."""
    annotations: int
    models: list[str]
    """Models that were trained on the recordings or store their features. They are kept."""
    exports: list[Path]
    erased: bool = False
    tasks: int = 0
    left_on_server: list[str] = field(default_factory=list)
    """Uploaded files that Label Studio stops serving but does not delete from its disk."""
    left_here: list[Path] = field(default_factory=list)
    """Database backups, and reports and explanations outside the workspace."""
    copies: list[str] = field(default_factory=list)
    """The locations of registered recordings that sound like copies in another coding. They are kept."""
    remaining: list[RemainingData] = field(default_factory=list)
    """Everything that was not erased, with its remedy."""


def _find_recording_trials(context: Context, targets: Sequence[str]) -> list[Trial]:
    """Return all trials of the `targets` and of their copies, in any set, including removed sets."""
    with context.db.read() as tx:
        current, historical = (load_resolver(context, tx, targets, include_removed=flag) for flag in (False, True))
        trials = [trial for name in targets for trial in current.resolve_or_empty(name) or historical.resolve(name)]
        digests = {trial.digest for trial in trials} - {""}
        trials += context.catalog.find_by_column(tx, "digest", digests, include_removed=True)
    return list({trial.id: trial for trial in trials}.values())


def forget_recordings(
    context: Context, targets: Sequence[str], *, erase: bool, find_copies: bool = True
) -> ErasureResult:
    """Erase `targets`, or only report them if not `erase`. Rows are deleted last, so an interrupted run can resume."""
    # The search may decode the whole workspace, so it runs before other commands are locked out.
    copies = find_recoded_copies(context, _find_recording_trials(context, targets)) if erase and find_copies else []
    with ExitStack() as locks:
        for job in _WRITING_JOBS if erase else ():
            locks.enter_context(context.lock_job(job))
        trials = _find_recording_trials(context, targets)
        trial_ids, digests = {trial.id for trial in trials}, {trial.digest for trial in trials} - {""}
        with context.db.read() as tx:
            state = read_label_state(context, tx)
            annotations = [annotation for annotation in state.history if annotation.trial_id in trial_ids]
            items = [item for item in state.items if item.trial_id in trial_ids]
            keys = {annotation.content_key for annotation in annotations} | {item.content_key for item in items}
            content_keys = sorted(keys | {trial.content_key for trial in trials if trial.content_key})
            result = ErasureResult(
                list(dict.fromkeys(trial.name for trial in trials)),
                len(annotations),
                lineage.find_models_trained_on(tx, content_keys),
                exports.find_export_paths(tx, context.root, digests),
            )
        if not erase:
            return result
        result.models = list(dict.fromkeys(result.models + find_probes_with_landmarks(context, trials)))
        try:
            tokens = {item.token for item in items}
            result.tasks, result.left_on_server = erase_clips(context, tokens=tokens, content_keys=content_keys)
        except StudioError as error:
            raise CuratorError(f"{error} The recording's tasks may be there, so nothing was erased yet.") from error
        locks.enter_context(context.lock_job(SAVING_JOB))  # a running job then finds the rows deleted and saves nothing
        erase_precomputed_rows(context, to_key_array(content_keys))
        _erase_caches(context.root, content_keys)
        external_paths = _erase_derived_files(context, trials, content_keys)
        _erase_rows(context, trials, content_keys, digests)
    result.erased, result.copies = True, copies or []
    result.left_here = sorted([*context.root.glob("*.backup"), *external_paths])
    result.remaining = list(_list_remaining(context, result, is_search_complete=copies is not None))
    return result


def _erase_caches(root: Path, content_keys: list[str]) -> None:
    view_keys = to_key_array(compute_view_key(key, view) for key in content_keys for view in range(len(CHANNELS) + 1))
    for directory in (root / "cache").glob("*/"):
        if directory.name.startswith(PARTIAL_PREFIX):
            shutil.rmtree(directory)
        else:
            ArrayCache(directory).erase_rows(view_keys)
    prefixes = (PARTIAL_PREFIX, *content_keys)
    for path in (root / "heatmaps").glob("*/*"):
        if path.name.startswith(prefixes):
            path.unlink()


def _erase_derived_files(context: Context, trials: list[Trial], content_keys: list[str]) -> list[Path]:
    """Delete the reports and explanations in the workspace, and return those that lie outside it."""
    with context.db.read() as tx:
        paths = set(files.find_derived_files(tx, context.root, content_keys))
    names = {name for trial in trials for name in (trial.name, trial.recording)}
    prefixes = tuple(to_file_stem(name) + to_file_stem(separator) for name in names for separator in ".@-")
    paths |= {path for path in (context.root / "explanations").rglob("*") if path.name.startswith(prefixes)}
    paths |= set(filter(_is_report, context.root.rglob("*.[hH][tT][mM]*")))  # any report may name the recordings
    for path in paths:
        if path.is_relative_to(context.root) and path.is_file():
            path.unlink()
    return [path for path in paths if not path.is_relative_to(context.root)]


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _REPORT_MARKER in file.read(_REPORT_MARKER_BYTES)


def _erase_rows(context: Context, trials: list[Trial], content_keys: list[str], digests: Collection[str]) -> None:
    with context.db.write() as tx:
        redact_round_settings(tx, trials)
        if practice := get_fact(tx, PRACTICE_FACT):
            set_fact(tx, PRACTICE_FACT, {stem: key for stem, key in practice.items() if key not in content_keys})
        exports.erase_exported_trials(tx, digests)
        erasure.Tombstones(tx).add_digests(tx, digests)
        erasure.erase_trials(tx, sorted(trial.id for trial in trials), content_keys)
    context.db.purge_deleted_rows()


def _list_remaining(context: Context, result: ErasureResult, *, is_search_complete: bool) -> Iterator[RemainingData]:
    for name in result.models:
        remedy = f"Train a replacement with `curator retrain --adopt`, then run `curator model remove {name} --yes`."
        yield RemainingData(f"the model '{name}', which was fitted to the audio and may store its features", remedy)
    for location in result.copies:
        remedy = f"Listen to it, then run `curator forget {shlex.quote(location)}`."
        yield RemainingData(f"{location}, which sounds like a copy in another coding", remedy)
    if not is_search_complete:
        description = "any copies in another coding: the audio is unreadable, so they were not searched for"
        yield RemainingData(description, "Name each in `curator forget`.")
    for path in result.exports:
        yield RemainingData(f"the export {path}", "Export to that path again, or delete it with its audio.")
    for path in result.left_here:
        yield RemainingData(str(path), f"Run `rm {shlex.quote(str(path))}`.")
    for upload in result.left_on_server:
        yield RemainingData(f"the upload {upload} on Label Studio's disk", "Ask its administrator to delete it.")
    if not context.db.is_sqlite:
        remedy = "Ask its administrator to expire them."
        yield RemainingData("old rows in PostgreSQL's write-ahead log, and in any dumps or backups", remedy)
