"""`studio practice`: a short set of clips with known labels and immediate feedback, for training annotators.

Listeners detect spoofs better after a few examples with feedback (Müller, Pizzi and Williams, 2022, "Human
perception of audio deepfakes").
"""

from dataclasses import dataclass

from curator.annotation import pages
from curator.annotation.clips import MAX_REFERENCES, load_clips
from curator.annotation.connection import PRACTICE_FACT, compute_media_stem, fetch_projects
from curator.annotation.gold import sample_practice_trials
from curator.annotation.heatmaps import HeatmapStore
from curator.annotation.sync import SENDING_LOCK
from curator.context import Context
from curator.errors import CuratorError
from curator.inference import stored_models
from curator.labels.state import read_label_state
from curator.progress import log_info
from curator.store import catalog, database
from curator.trials.audio_files import filter_available_trials
from curator.types import CLASS_NAMES, Trial

_MAX_CLIPS = 100  # size limit of a practice set; a heuristic


@dataclass(frozen=True)
class PracticeResult:
    clips: int
    url: str


def _select_examples(context: Context, count: int) -> tuple[list[Trial], dict[str, str]]:
    """Return up to `count` readable trials, and their labels by content key."""
    sample = sample_practice_trials(context, read_label_state(context), count)
    labels = {trial.content_key: label for trial, label in sample}
    trials = filter_available_trials(context, [trial for trial, _ in sample])
    if len({labels[trial.content_key] for trial in trials}) < len(CLASS_NAMES):
        raise CuratorError(
            "Practice needs labelled clips of both classes. Add some with `curator add FILE --to train` or "
            "`curator label FILE --trusted`."
        )
    return trials, labels


def _get_heatmap_model(context: Context) -> str | None:
    """Return the active model's name, or None if it is a table of precomputed outputs."""
    record, model = stored_models.load_stored_model(context)
    return record.name if model.takes_audio else None


def create_practice_set(context: Context, *, clips: int, heatmaps: bool) -> PracticeResult:
    """Create the practice project, or replace its tasks."""
    if not 2 <= clips <= _MAX_CLIPS:
        raise CuratorError(f"clips={clips} is out of range: a practice set has 2 to {_MAX_CLIPS} clips.")
    with context.lock_job(SENDING_LOCK):
        projects, (trials, labels) = fetch_projects(context), _select_examples(context, clips)
        model_name, workspace_key = _get_heatmap_model(context) if heatmaps else None, context.workspace_key
        with context.db.read() as tx:
            reference_ids = catalog.sample_pool_ids(tx, MAX_REFERENCES)
        examples = load_clips(context, trials, [model_name] * len(trials), reference_ids)
        keys_by_stem = {compute_media_stem(workspace_key, trial.content_key): trial.content_key for trial in trials}
        with context.db.write() as tx:  # keep earlier practice clips, because annotators have seen their labels
            database.set_fact(tx, PRACTICE_FACT, (database.get_fact(tx, PRACTICE_FACT) or {}) | keys_by_stem)
        store, media_project = HeatmapStore(context), projects.ensure_media_project()
        batch = [store.get_media(examples[index]) for index in store.draw_missing(examples)]
        media_project.upload_missing(batch)
        tasks = [
            media_project.build_task(media, note=pages.format_feedback(labels[trial.content_key]))
            for trial, media in zip(trials, batch, strict=True)
            if media_project.has_files(media)
        ]
        if len(tasks) < clips:
            log_info(f"Only {len(tasks)} of {clips} practice clips could be found among the unused, labelled trials.")
        return PracticeResult(len(tasks), projects.replace_practice_tasks(tasks))
