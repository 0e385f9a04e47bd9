"""Detection of missing or changed audio files. Failures are not stored, so remounting a disk clears them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from curator.audio.locations import is_url
from curator.audio.trials import verify_file
from curator.context import Context
from curator.errors import AudioError, CuratorError
from curator.parallel.threads import map_in_threads
from curator.progress import format_count, log_info
from curator.store import catalog, files
from curator.types import Bools, Trial

SAVING_JOB = "saving what it computed from audio"
_MAX_CONCURRENT_REQUESTS = 32  # when verifying URLs; a limit on the load on the server


def _verify_file(trial: Trial) -> str | AudioError:
    try:
        return verify_file(trial.span.location, trial.stamp, trial.digest)
    except AudioError as error:
        return error.with_traceback(None)


def verify_files(context: Context, trials: Sequence[Trial]) -> tuple[list[Trial], list[tuple[Trial, AudioError]]]:
    """Return the trials whose files are unchanged since they were added, and the other trials with their errors."""
    files = {(trial.span.location, trial.digest): trial for trial in trials}
    is_remote = any(is_url(location) for location, _ in files)
    map_files = partial(map_in_threads, workers=_MAX_CONCURRENT_REQUESTS) if is_remote else map
    outcomes = dict(zip(files, map_files(_verify_file, files.values()), strict=True))
    available, restamped, failures = [], [], []
    for trial in trials:
        outcome = outcomes[trial.span.location, trial.digest]
        if isinstance(outcome, AudioError):
            failures.append((trial, outcome))
            continue
        available.append(trial)
        if outcome != trial.stamp:
            restamped.append(replace(trial, stamp=outcome))
    if restamped:  # so that a copied file is hashed only once
        with context.db.write() as tx:
            catalog.update_stamps(tx, restamped)
    return available, failures


def filter_available_trials(context: Context, trials: Sequence[Trial]) -> list[Trial]:
    available, failures = verify_files(context, trials)
    report_failures(failures)
    return available


@contextmanager
def lock_registered_audio(context: Context, content_keys: Sequence[str]) -> Iterator[Bools]:
    """Yield a mask of the `content_keys` that were not erased. Save derived data in the block: it blocks `forget`."""
    with context.lock_job(SAVING_JOB):
        with context.db.read() as tx:
            registered_keys = catalog.filter_registered_keys(tx, content_keys)
        yield np.array([key in registered_keys for key in content_keys], bool)


@contextmanager
def lock_derived_files(context: Context, paths: Sequence[Path], trials: Sequence[Trial]) -> Iterator[None]:
    """Record for `forget` that the block writes data about `trials` to `paths`. Raise if one was erased meanwhile."""
    content_keys = [trial.content_key for trial in trials if trial.id]  # id 0 is a file outside the workspace
    with lock_registered_audio(context, content_keys) as is_registered:
        if not is_registered.all():
            raise CuratorError("A recording was erased while this command was running. Run the command again.")
        with context.db.write() as tx:
            for path in paths:
                files.record_derived_file(tx, context.root, path, [trial.content_key for trial in trials])
        yield


def report_failures(failures: Sequence[tuple[Trial, AudioError]]) -> None:
    examples = {error.kind: (trial, error) for trial, error in reversed(failures)}
    for kind, count in Counter(error.kind for _, error in failures).items():
        trial, error = examples[kind]
        log_info(f"Left out {format_count(count, 'trial')}, such as {trial.name} ({trial.span.location}): {error}.")
