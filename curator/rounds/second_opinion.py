"""`round second-opinion`: a round of trials that need one more vote."""

from collections.abc import Sequence

from curator.annotation import connection, sync
from curator.annotation.roster import list_annotators
from curator.context import Context
from curator.errors import CuratorError, StudioUnavailable
from curator.inference import stored_models
from curator.labels.splits import deduplicate_trials
from curator.labels.state import DOUBTFUL, LabelState, read_label_state
from curator.progress import format_count, log_info
from curator.rounds import waves
from curator.store import rounds
from curator.trials.resolver import resolve_pool_trials
from curator.types import Round, Trial


def _fetch_annotator_names(context: Context) -> set[str] | None:
    """Pull the annotations and return the annotators' names, or None if no server is configured or reachable."""
    if not connection.is_configured(context):
        return None
    try:
        projects, _ = sync.pull_projects(context)
    except StudioUnavailable as error:
        log_info(f"{error} So it is not known who is left to ask.")
        return None
    return set(list_annotators(context, projects, read_label_state(context)))


def _filter_assignable_trials(labels: LabelState, trials: list[Trial], annotators: set[str]) -> list[Trial]:
    """Return the trials on which at least one of `annotators` has not voted."""
    assignable = [t for t in trials if annotators - {vote.annotator for vote in labels.get_votes(t.content_key)}]
    if trials and not assignable:
        raise CuratorError(
            f"Nobody is left to ask: every annotator has heard the {format_count(len(trials), 'trial')} in doubt. "
            "Add an annotator with `curator studio invite`, or decide with `curator label FILE --trusted`."
        )
    if len(assignable) < len(trials):
        log_info(f"Left out {format_count(len(trials) - len(assignable), 'trial')} that every annotator has heard.")
    return assignable


def open_second_opinion_round(
    context: Context, names: Sequence[str], *, heatmaps: bool, push: bool
) -> waves.SelectResult:
    """Open a round of the trials in `names`, or of all doubtful trials, for annotators who have not voted on them."""
    with context.lock_job(waves.SELECTION_LOCK):
        record, model = stored_models.load_stored_model(context)
        settings = waves.build_round_settings(context, model, heatmaps, "second-opinion")
        annotators = _fetch_annotator_names(context) if push else None
        with context.db.read() as tx:
            labels = read_label_state(context, tx)
            doubtful_ids = [label.trial_id for label in labels.consensus.values() if label.outcome == DOUBTFUL]
            trials = resolve_pool_trials(context, tx, names) if names else context.catalog.get_by_id(tx, doubtful_ids)
        eligible_keys = labels.consensus.keys() - {item.content_key for item in labels.list_pending_items()}
        trials = deduplicate_trials(trial for trial in trials if trial.content_key in eligible_keys)
        if annotators is not None:
            trials = _filter_assignable_trials(labels, trials, annotators)
        reason = "the votes so far leave its label in doubt"
        if not (selected := waves.build_selected_trials(context, model, trials, "second-opinion", reason)):
            raise CuratorError(
                "No trial needs a second opinion: none has votes that leave it in doubt and is not already queued."
            )
        with context.db.write() as tx:
            round_ = rounds.open_round(tx, Round.create(record.name, len(selected), 0, settings), {})
            waves.enqueue_trials(tx, labels, round_, record.name, selected)
        return waves.publish_round(context, round_, push)
