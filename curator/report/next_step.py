"""The next step that `status`, the report and most commands recommend. No model is loaded."""

from collections.abc import Sequence

from curator.annotation import connection
from curator.annotation.team import TeamProgress
from curator.context import Context
from curator.labels.listener_advice import advise_on_listeners
from curator.labels.state import DOUBTFUL, LabelState
from curator.learners.gain import LabellingGain
from curator.progress import format_count
from curator.store.catalog import SetInfo
from curator.store.lineage import ModelRecord

_TRUSTED_LABELS_ADVICE = (
    "But before anyone is paid to listen: do you have audio that you know is real, such as enrolments or the agents' "
    'side of calls? Run `curator label FILE --trusted` or `curator label --where "audio_channel = 0" --as bonafide '
    "--trusted`, then `curator retrain`."
)


def suggest_next_step(
    context: Context,
    sets: Sequence[SetInfo],
    records: Sequence[ModelRecord],
    state: LabelState,
    team: TeamProgress,
    gain: LabellingGain,
    withdrawal_warning: str,
) -> str:
    """`withdrawal_warning` is empty unless the active model was trained on withdrawn labels."""
    if not (pool_size := sum(info.trials for info in sets if info.role == "pool")):
        return "Add unlabelled audio: `curator add DIRECTORY`."
    labelling_step = _suggest_labelling_step(context, state, team)
    if not state.labelled_keys:
        if withdrawal_warning:
            return withdrawal_warning
        if not records:
            return _suggest_first_model(sets)
        return f"{labelling_step or _suggest_next_round(state, gain)} {_TRUSTED_LABELS_ADVICE}"
    if labelling_step:
        return labelling_step
    if not any(record.details.get("history") == len(state.history) for record in records):
        return "Learn from the new labels: `curator retrain`."
    priors = [prior for record in records if (prior := record.details.get("spoof_prior")) is not None]
    return advise_on_listeners(state, priors[-1] if priors else None, pool_size) or _suggest_next_round(state, gain)


def _suggest_first_model(sets: Sequence[SetInfo]) -> str:
    has_train_set = any(info.role == "train" and info.trials for info in sets)
    train_step = ", or train one with `curator train`" if has_train_set else ""
    return (
        "Open a round: `curator select --budget 100`, which needs no model. "
        f"If you have a CM, add it first with `curator model import FILE`{train_step}."
    )


def _suggest_labelling_step(context: Context, state: LabelState, team: TeamProgress) -> str | None:
    if not (pending := state.list_pending_items()):
        return None
    if not connection.is_configured(context):
        return "Get the queue labelled: `curator studio up` and `curator studio push`, or `curator label FILE`."
    if team.blocked_items == len(pending):
        return (
            f"Every annotator has skipped or answered the last {format_count(len(pending), 'item')}. End the round "
            "with `curator round close`, or add an annotator with `curator studio invite`."
        )
    if team.needs_push or not all(item.sent for item in pending):
        return "Send the queue to the annotators: `curator studio push`."
    return "Label in Label Studio, then `curator retrain`. `curator studio pull` updates these counts."


def _suggest_next_round(state: LabelState, gain: LabellingGain) -> str:
    if gain.answer == "plateau":
        return "The model has reached a plateau. See `curator report`, and export it with `curator model export`."
    if gain.answer == "labels are not helping":
        return (
            "Check the labels before paying for more. `curator label FILE --undo` withdraws a file's, and "
            "`curator select --budget 100 --known 20` measures each annotator on gold items."
        )
    budget = 100 if state.rounds else 500
    advice = f"Open a round: `curator select --budget {budget}`, or `curator watch --budget 500` for small waves."
    doubtful_count = sum(consensus.outcome == DOUBTFUL for consensus in state.consensus.values())
    second_opinion = f" `curator round second-opinion` sends the {doubtful_count:,} doubtful back."
    return advice + second_opinion if doubtful_count else advice
