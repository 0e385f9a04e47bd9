"""`relink`: locating moved audio files by their content digest."""

from collections import defaultdict
from dataclasses import dataclass, replace

from curator.audio import directories, locations
from curator.context import Context
from curator.errors import AudioError, CuratorError
from curator.manifests.audio_lookup import join_location
from curator.parallel.threads import map_in_threads
from curator.progress import create_progress_bar
from curator.store import catalog
from curator.trials.audio_files import verify_files
from curator.types import WITHDRAWN, Trial


@dataclass(frozen=True)
class RelinkResult:
    relinked: int
    still_missing: int


def _compute_digest(location: str) -> str:
    try:
        with locations.open_location(location) as file:
            return locations.compute_digest(file)
    except AudioError:
        return ""


def _index_by_digest(directory: str, workers: int) -> dict[str, list[str]]:
    paths = [join_location(directory, path) for path in directories.list_directory(directory).audio_paths]
    index = defaultdict(list)
    with create_progress_bar("Hashing files", len(paths), "file") as progress:
        for path, digest in zip(paths, map_in_threads(_compute_digest, paths, workers), strict=True):
            index[digest].append(path)
            progress.update()
    return index


def _relocate_trial(trial: Trial, candidates: list[str]) -> Trial:
    """Return `trial` at the candidate whose trailing path components best match those of its old location."""
    old_parts = trial.span.location.split("/")[::-1]
    path = max(candidates, key=lambda candidate: list(map(str.__eq__, candidate.split("/")[::-1], old_parts)))
    return replace(trial, span=trial.span._replace(location=path), stamp=locations.read_stamp(path) or "", problem=None)


def relink_audio(context: Context, directory: str) -> RelinkResult:
    if not locations.is_url(directory) and not directories.is_directory(directory):
        raise CuratorError(f"{directory} is not a directory.")
    with context.lock_job("adding audio"):
        with context.db.read() as tx:
            trials = context.catalog.list_in_sets(tx, catalog.list_sets(tx), usable_only=False)
        _, failures = verify_files(context, [trial for trial in trials if trial.digest and not trial.problem])
        missing = [trial for trial, _ in failures]
        missing += [trial for trial in trials if trial.digest and trial.problem and trial.problem.kind != WITHDRAWN]
        index = _index_by_digest(directory, context.config.compute.workers) if missing else {}
        relinked = [_relocate_trial(trial, index[trial.digest]) for trial in missing if trial.digest in index]
        with context.db.write() as tx:
            context.catalog.update_trials(tx, relinked)
            catalog.refresh_set_totals(tx)
    return RelinkResult(len(relinked), len(missing) - len(relinked))
