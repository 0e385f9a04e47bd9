"""Integrity checks of the workspace's audio, model files and caches."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from curator.analysis.checks.findings import Finding
from curator.errors import AudioError, CuratorError
from curator.labels.state import LabelState
from curator.models.serialization import load_model
from curator.progress import format_count
from curator.store.arrays import ArrayCache
from curator.store.lineage import ModelRecord
from curator.types import Trial

_ADVICE_BY_ERROR_KIND = {
    "missing": "If the audio has moved, run `curator relink DIRECTORY`.",
    "changed": "Restore the files, or `curator add` them again. Labels stay with the audio that was annotated.",
}


def check_models(records: list[ModelRecord], get_model_path: Callable[[str], Path]) -> Iterator[Finding]:
    errors = []
    for record in records:
        try:
            if not record.fingerprint.startswith(load_model(get_model_path(record.name), trust_code=True).identity):
                errors.append(f"{record.name}: the weights in its file do not match its fingerprint")
        except CuratorError as error:
            errors.append(f"{record.name}: {error}")
    if errors:
        advice = "Restore the file in models/, or `curator model use` another and `curator retrain`."
        yield Finding("model", "error", f"{format_count(len(errors), 'model')} cannot be loaded.", advice, errors)


def check_caches(cache_root: Path) -> Iterator[Finding]:
    damaged = []
    for directory in sorted(cache_root.glob("[!.]*/")):
        try:
            ArrayCache(directory).verify_shards()
        except CuratorError:
            damaged.append(str(directory))
    if damaged:
        advice = "Delete these directories; they are recomputed."
        yield Finding("cache", "error", "Cached arrays are damaged.", advice, damaged)


def report_audio_failures(failures: list[tuple[Trial, AudioError]], label_state: LabelState) -> Iterator[Finding]:
    """Yield one finding for each kind of error in `failures`."""
    trials_by_kind = defaultdict(list)
    for trial, error in failures:
        trials_by_kind[error.kind].append(trial)
    for kind, trials in trials_by_kind.items():
        annotated_count = sum(trial.content_key in label_state.consensus for trial in trials)
        trial_count = format_count(len(trials), "trial")
        summary = f"The audio of {trial_count} is {kind}; {annotated_count:,} of them had been annotated."
        locations = [trial.span.location for trial in trials]
        yield Finding(kind, "error", summary, _ADVICE_BY_ERROR_KIND.get(kind, "Check the files."), locations)


def check_unused_trials(trials: list[Trial], label_state: LabelState) -> Iterator[Finding]:
    """Report trials that were unreadable when added, and trials whose audio changed after annotation."""
    if unreadable := [f"{trial.span.location}: {trial.problem}" for trial in trials if trial.problem]:
        summary = f"{format_count(len(unreadable), 'trial')} could not be read when added."
        advice = "They are never used. Repair them and `curator add` again, or leave them."
        yield Finding("set-aside", "warning", summary, advice, unreadable)
    consensus = label_state.consensus
    annotated_ids = {label.trial_id for label in consensus.values()}
    if replaced := [trial.name for trial in trials if trial.id in annotated_ids and trial.content_key not in consensus]:
        summary = f"The audio of {format_count(len(replaced), 'trial')} was replaced after annotation."
        advice = "Their old labels are kept but not used. They can be selected again."
        yield Finding("replaced", "warning", summary, advice, replaced)
