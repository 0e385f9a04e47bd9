"""Fills a round's queue. A wave is a batch of trials that one model selects at once."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from curator import selection
from curator.annotation.delivery import DeliveryResult, deliver_round
from curator.annotation.gold import sample_gold_trials
from curator.context import Context
from curator.errors import CuratorError
from curator.explain.values import check_explainer_installed
from curator.inference.outputs import score_trials
from curator.inference.pool import PoolIndex
from curator.labels.spoofed_spans import find_partly_spoofed_keys
from curator.labels.state import UNUSABLE, LabelState, read_label_state
from curator.models.base import Countermeasure
from curator.progress import format_count, log_info
from curator.rounds.filters import PoolFilters
from curator.rounds.picks import SelectedTrial, WavePlan, get_audit_fraction, interleave_randomly, select_trials
from curator.rounds.scope import build_scope
from curator.store import rounds
from curator.store.database import Transaction
from curator.trials.audio_files import filter_available_trials
from curator.types import CLASS_NAMES, QueueItem, Round, Trial

SELECTION_LOCK = "selecting trials"
GOLD_KIND = "known"  # the `QueueItem.kind` of a gold item


@dataclass(frozen=True)
class SelectResult:
    round: int
    model: str
    budget: int
    selected: int
    """The number of distinct pool trials, excluding gold items."""
    known: int
    """The number of gold items."""
    seed: int
    settings: dict[str, Any]
    delivery: DeliveryResult


def get_taken_classes(labels: LabelState) -> dict[str, int]:
    """Return the class index, `PENDING` or `UNUSABLE` of each queued or annotated trial, by content key."""
    classes = {name: index for index, name in enumerate(CLASS_NAMES)} | {UNUSABLE: selection.UNUSABLE}
    pending = {item.content_key: selection.PENDING for item in labels.list_pending_items()}
    return pending | {key: classes.get(label.outcome, selection.PENDING) for key, label in labels.consensus.items()}


def build_round_settings(context: Context, model: Countermeasure, heatmaps: bool, mode: str) -> dict[str, Any]:
    if heatmaps and not model.takes_audio:
        log_info("No heatmaps: this model is a table of precomputed outputs.")
    elif heatmaps:
        check_explainer_installed(model, context.config.explain)
    resolved = {"audit": get_audit_fraction(context), "heatmaps": heatmaps and model.takes_audio, "mode": mode}
    return context.config.selection.model_dump() | resolved


def add_first_wave(context: Context, planned: Round, model: Countermeasure, *, size: int, gold_count: int) -> Round:
    if round_ := add_wave(context, planned, planned.model, model, size=size, gold_count=gold_count):
        return round_
    raise CuratorError(
        "No pool trial is left to pick. Add audio with `curator add`, or free some with `curator round close`."
    )


def has_only_early_wave(round_: Round) -> bool:
    """The first wave that is selected from the whole pool records the pool's size."""
    return round_.state == "preparing" and "available" not in round_.settings


def publish_round(context: Context, round_: Round, push: bool) -> SelectResult:
    """Deliver the round's items, and change its state from `preparing` to `open`."""
    delivery = deliver_round(context, round_, push=push)
    with context.db.write() as tx:
        rounds.update_round(tx, round_.number, only_if_state="preparing", state="open")
        is_gold = [item.kind == GOLD_KIND for item in rounds.list_items(tx, round_.number)]
    counts = is_gold.count(False), is_gold.count(True)
    return SelectResult(round_.number, round_.model, round_.budget, *counts, round_.seed, round_.settings, delivery)


def plan_wave(
    context: Context,
    round_: Round,
    model_name: str,
    model: Countermeasure,
    *,
    size: int,
    gold_count: int,
    replaced_items: Sequence[QueueItem] = (),
) -> WavePlan:
    """Select `size` trials plus gold items under `round_.settings`, as if `replaced_items` were not queued."""
    labels, released_keys = read_label_state(context), {item.content_key for item in replaced_items}
    items = [item for item in labels.items if item.content_key not in released_keys]
    queued_keys = [item.content_key for item in items if item.round == round_.number]
    with context.db.read() as tx:
        taken = dict.fromkeys([*queued_keys, *find_partly_spoofed_keys(context, tx, labels)], selection.PENDING)
    taken |= {key: class_index for key, class_index in get_taken_classes(labels).items() if key not in released_keys}
    filters = PoolFilters.from_settings(round_.settings)
    scope = build_scope(context, PoolIndex.read(context), filters, queued_keys, model=model)
    options = {name: round_.settings[name] for name in ("strategy", "estimator", "audit")}
    plan = select_trials(context.with_settings(selection=options), model_name, model, scope, taken, size, round_.seed)
    if not plan.selected_trials or not gold_count:
        return plan
    rng = np.random.default_rng([round_.seed, len(taken)])
    trials = sample_gold_trials(context, labels, {item.content_key for item in items}, gold_count, rng)
    gold = build_selected_trials(context, model, trials, GOLD_KIND, "a gold item, to measure the annotator")
    if len(gold) < gold_count:
        log_info(f"Only {len(gold)} of {gold_count} gold items could be added, from unused train or trusted trials.")
    return replace(plan, selected_trials=interleave_randomly(plan.selected_trials, gold, rng))


def add_wave(
    context: Context, round_: Round, model_name: str, model: Countermeasure, *, size: int, gold_count: int
) -> Round | None:
    """Select a wave and enqueue it in one transaction, storing the round if it is new. Return None if it is empty."""
    while (plan := plan_wave(context, round_, model_name, model, size=size, gold_count=gold_count)).selected_trials:
        with context.db.write() as tx:
            labels = read_label_state(context, tx)
            picks = [selected for selected in plan.selected_trials if selected.kind != GOLD_KIND]
            if any(selected.trial.content_key in labels.consensus for selected in picks):
                continue  # labels arrived during selection
            counts = {"available": plan.available_count, "considered": plan.considered_count}
            if not round_.number:
                round_ = rounds.open_round(tx, round_, counts)
            elif has_only_early_wave(round_):
                round_ = replace(round_, settings=round_.settings | counts)
                rounds.update_round(tx, round_.number, settings=round_.settings)
            enqueue_trials(tx, labels, round_, model_name, plan.selected_trials)
        if (count := len(picks)) < size:
            suffix = " within the filters" if round_.settings.get("filters") else ""
            log_info(f"Only {format_count(count, 'pool trial')} left{suffix} of the {size:,} requested.")
        return round_
    return None


def enqueue_trials(tx: Transaction, labels: LabelState, round_: Round, model: str, trials: list[SelectedTrial]) -> None:
    rounds.add_items(tx, build_queue_items(labels, round_, model, trials))


def build_queue_items(labels: LabelState, round_: Round, model: str, trials: list[SelectedTrial]) -> list[QueueItem]:
    """Return the items of the next wave of `round_`."""
    queued = [item for item in labels.items if item.round == round_.number]
    wave, last_rank = (queued[-1].wave + 1, queued[-1].rank) if queued else (1, 0)
    return [
        QueueItem(
            token=secrets.token_hex(12),
            round=round_.number,
            wave=wave,
            rank=rank,
            trial_id=selected.trial.id,
            content_key=selected.trial.content_key,
            kind=selected.kind,
            required_votes=len(labels.get_votes(selected.trial.content_key)) + round_.settings["votes"],
            model=model,
            score=selected.score,
            confidence=selected.confidence,
            reason=selected.reason,
            trial=selected.trial.name,
            set=selected.trial.set,
        )
        for rank, selected in enumerate(trials, last_rank + 1)
    ]


def build_selected_trials(
    context: Context, model: Countermeasure, trials: list[Trial], kind: str, reason: str
) -> list[SelectedTrial]:
    """Score `trials` that were chosen without a strategy, and drop those that are missing or cannot be scored."""
    scores, scored_trials = score_trials(context, model, filter_available_trials(context, trials))
    return [
        SelectedTrial(trial, kind, float(score), abs(float(margin)), reason)
        for trial, score, margin in zip(scored_trials, scores.values, scores.margins, strict=True)
    ]
