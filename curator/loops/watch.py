"""`watch`: retrains during annotation, so that each label improves later picks.

With a budget it opens a round and fills it wave by wave. Without one it can take over a round from `select`, and
replaces that round's unanswered items after each retraining.
"""

import shutil
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from curator import limits
from curator.annotation import connection
from curator.annotation.delivery import SyncResult, deliver_round, sync_queues
from curator.annotation.sync import withdraw_items
from curator.confidence import ESTIMATORS
from curator.context import Context
from curator.errors import CuratorError, StudioUnavailable
from curator.inference import stored_models
from curator.inference.pool import PoolIndex
from curator.labels.splits import has_both_classes, load_training_data
from curator.labels.state import LabelState, read_label_state
from curator.learners.gain import measure_gain
from curator.learners.training import load_or_fit_model, retrain_model
from curator.models import is_head_only
from curator.progress import format_count, log_info, suppress_duplicate_logs
from curator.rounds import waves
from curator.rounds.filters import PoolFilters
from curator.rounds.picks import SelectedTrial
from curator.rounds.scope import build_scope
from curator.rounds.waves import GOLD_KIND, SELECTION_LOCK
from curator.selection import STRATEGIES
from curator.store import lineage, rounds
from curator.types import QueueItem, Round

_MIN_QUEUE_LENGTH = 20  # heuristic: tasks kept ready for each annotator, however small the wave


@dataclass(frozen=True)
class WatchResult:
    round: int
    budget: int
    picked: int
    pending: int
    waves: int
    model: str
    finished: bool
    still_paying: bool | None
    """Whether the latest labels brought a measurable gain. None if that is not yet known."""


def watch_round(
    context: Context,
    budget: int | None,
    *,
    seed: int,
    options: dict[str, Any],
    filters: PoolFilters,
    interval: float,
    heatmaps: bool,
    once: bool,
    until_plateau: bool,
) -> WatchResult:
    """Run the loop. All state is in the workspace, so it can be interrupted at any time and restarted.

    `options` is the selection settings that the user gave. They also override those of a resumed round.
    """
    limits.check_seed(seed)
    if budget is not None:
        limits.check_budget(budget)
    context = context.with_settings(selection=options)
    # Reject an unknown strategy, estimator, set or column before it is stored in a round.
    STRATEGIES[context.config.selection.strategy]
    ESTIMATORS[context.config.selection.estimator]
    if filters:
        build_scope(context, PoolIndex.read(context), filters)
    with context.lock_job("watching", wait=False), suppress_duplicate_logs():
        overrides = {name: value for name, value in options.items() if value is not None}
        overrides |= (filters.to_settings() if filters else {}) | ({} if heatmaps else {"heatmaps": False})
        round_ = _resume_round(context, budget, overrides) or _open_round(context, budget, seed, heatmaps, filters)
        if not connection.is_configured(context):
            log_info("No Label Studio is set up, so answer the top of `curator queue` with `curator label FILE`.")
        watcher = _Watcher(context, round_, until_plateau)
        try:
            while not (result := watcher.run_step()).finished and not once:
                time.sleep(interval)
        except KeyboardInterrupt:
            watcher.sync_tasks(expect_more=False)  # so that annotators are not told to wait for more tasks
            raise
        return result


def _resume_round(context: Context, budget: int | None, overrides: dict[str, Any]) -> Round | None:
    """Resume the open `watch` round or, if `budget` is None, the latest `select` round that has pending items."""
    with context.lock_job(SELECTION_LOCK), context.db.write() as tx:
        labels = read_label_state(context, tx)
        watch_rounds = [r for r in labels.rounds.values() if r.is_open and r.settings["mode"] == "watch"]
        pending_rounds = [labels.rounds[item.round] for item in labels.list_pending_items() if budget is None]
        resumable = watch_rounds or [round_ for round_ in pending_rounds if round_.settings["mode"] == "select"]
        if not resumable:
            return None
        round_ = resumable[-1]
        if not watch_rounds:
            overrides = {"mode": "watch", "wave": context.config.selection.wave, "answered": 0} | overrides
        settings = round_.settings | overrides
        rounds.update_round(tx, round_.number, budget=budget or round_.budget, settings=settings, state="open")
        round_ = rounds.find_round(tx, round_.number)
    log_info(f"Resuming round {round_.number}, which has a total budget of {round_.budget:,}.")
    return round_


def _open_round(context: Context, budget: int | None, seed: int, heatmaps: bool, filters: PoolFilters) -> Round:
    if budget is None:
        raise CuratorError(
            "No watch is under way, and no round has pending trials. Start one with `curator watch --budget N`."
        )
    with context.lock_job(SELECTION_LOCK):
        record, model = load_or_fit_model(context)
        settings = waves.build_round_settings(context, model, heatmaps, "watch") | filters.to_settings()
        planned, size = Round.create(record.name, budget, seed, settings, state="open"), min(settings["wave"], budget)
        return waves.add_first_wave(context, planned, model, size=size, gold_count=_count_gold_due(planned, [], size))


class _Watcher:
    def __init__(self, context: Context, round_: Round, until_plateau: bool) -> None:
        self._context, self._round, self._until_plateau = context, round_, until_plateau
        self._wave_size: int = round_.settings["wave"]
        self._is_selecting = True

    def run_step(self) -> WatchResult:
        sync_result, labels = self.sync_tasks(), read_label_state(self._context)
        if finished := not labels.rounds[self._round.number].is_open or self._advance_round(labels, sync_result):
            self.sync_tasks(expect_more=False)
        with self._context.db.read() as tx:
            labels, active = read_label_state(self._context, tx), lineage.find_model(tx, None)
        items = self._list_items(labels)
        return WatchResult(
            round=self._round.number,
            budget=self._round.budget,
            picked=_count_picks(items),
            pending=len(labels.list_pending_items(self._round.number)),
            waves=items[-1].wave if items else 0,
            model=active.name,
            finished=finished,
            still_paying=measure_gain(self._context).still_paying,
        )

    def sync_tasks(self, *, expect_more: bool = True) -> SyncResult | None:
        """Pull labels and refill the annotators' queues. An outage loses nothing, and is retried in the next step."""
        queue_length = max(_MIN_QUEUE_LENGTH, 2 * self._wave_size)
        if not connection.is_configured(self._context):
            deliver_round(self._context, self._round, push=False, max_queue_length=queue_length)
            return None
        try:
            result = sync_queues(self._context, expect_more=expect_more, max_queue_length=queue_length)
        except StudioUnavailable as error:
            log_info(f"{error} Trying again shortly.")
            return None
        log_info(f"Annotators work at {result.url}")
        return result

    def _list_items(self, labels: LabelState) -> list[QueueItem]:
        return [item for item in labels.items if item.round == self._round.number]

    def _advance_round(self, labels: LabelState, sync_result: SyncResult | None) -> bool:
        """Retrain and enqueue a wave if one is due. Return True when nothing remains to enqueue or to wait for."""
        items, unassignable = self._list_items(labels), sync_result.unassignable_tokens if sync_result else set()
        pending = [item for item in labels.list_pending_items(self._round.number) if item.token not in unassignable]
        size, missing_count = self._get_wave_size(items), sync_result.missing_task_count if sync_result else 0
        # Half a wave leaves time for retraining. An annotator who runs out cannot work on partly answered items.
        is_due = len(_filter_unanswered(labels, pending) if missing_count else pending) <= self._wave_size // 2
        # The current model picks only what keeps the annotators busy during retraining.
        is_refilled = self._add_wave(items, min(missing_count, size // 2 if is_due else size))
        if is_refilled or (is_due and (size > 0 or not pending)):
            self._retrain_model()
        if not is_due:
            self._reselect_unanswered(labels, items, pending)
        else:
            items = self._list_items(read_label_state(self._context))
            if not (self._add_wave(items, self._get_wave_size(items)) or pending or is_refilled):
                with self._context.db.write() as tx:
                    rounds.update_round(tx, self._round.number, state="closed")
                return True
        return False

    def _get_wave_size(self, items: list[QueueItem]) -> int:
        return min(self._wave_size, self._round.budget - _count_picks(items))

    def _add_wave(self, items: list[QueueItem], size: int) -> bool:
        if size <= 0 or not self._is_selecting:
            return False
        with self._context.lock_job(SELECTION_LOCK):
            record, model = stored_models.load_stored_model(self._context)
            gold_count = _count_gold_due(self._round, items, size)
            if not waves.add_wave(self._context, self._round, record.name, model, size=size, gold_count=gold_count):
                return False
        progress = f"{_count_picks(items):,} of {self._round.budget:,}"
        log_info(f"Wave {items[-1].wave + 1}: picked by {record.name}, after {progress}.")
        self.sync_tasks()
        return True

    def _reselect_unanswered(self, labels: LabelState, items: list[QueueItem], pending: list[QueueItem]) -> None:
        """In a round taken over from `select`, retrain after each wave of answers and replace the unanswered items."""
        context, round_ = self._context, self._round
        settings, answered_count = labels.rounds[round_.number].settings, _count_picks(items) - _count_picks(pending)
        if "answered" not in settings or answered_count < settings["answered"] + self._wave_size:
            return
        self._retrain_model()
        unanswered = _filter_unanswered(labels, pending)
        with context.lock_job(SELECTION_LOCK):
            record, model = stored_models.load_stored_model(context)
            if not self._is_selecting:
                self._replace_items(unanswered, record.name, [])
            elif (size := _count_picks(unanswered)) and unanswered[-1].model != record.name:
                gold_count = len(unanswered) - size
                plan = waves.plan_wave(
                    context, round_, record.name, model, size=size, gold_count=gold_count, replaced_items=unanswered
                )
                self._replace_items(unanswered, record.name, plan.selected_trials)
            with context.db.write() as tx:
                rounds.update_round(tx, round_.number, settings=settings | {"answered": answered_count})
        self.sync_tasks()

    def _replace_items(self, items: list[QueueItem], model_name: str, candidates: list[SelectedTrial]) -> None:
        """Withdraw those of `items` that are still unanswered, and enqueue as many of `candidates` of the same type."""
        try:
            withdrawn = withdraw_items(self._context, items)
        except StudioUnavailable as error:
            log_info(f"{error} The queue is unchanged.")
            return
        with self._context.db.write() as tx:
            labels = read_label_state(self._context, tx)
            withdrawn = _filter_unanswered(labels, withdrawn)
            rounds.remove_items(tx, (item.token for item in withdrawn))
            labels = read_label_state(self._context, tx)
            queued_keys = {item.content_key for item in self._list_items(labels)}
            free_slots, accepted = Counter(item.kind == GOLD_KIND for item in withdrawn), []
            for candidate in candidates:
                key, is_gold = candidate.trial.content_key, candidate.kind == GOLD_KIND
                if key not in queued_keys and (is_gold or key not in labels.consensus) and free_slots[is_gold] > 0:
                    free_slots[is_gold] -= 1
                    accepted.append(candidate)
            waves.enqueue_trials(tx, labels, self._round, model_name, accepted)
        withdrawn_count = format_count(len(withdrawn), "unanswered trial")
        log_info(f"Withdrew {withdrawn_count}, and queued {len(accepted):,} from {model_name}.")

    def _retrain_model(self) -> None:
        data = load_training_data(self._context)
        if not data.pool_trials or not has_both_classes([*data.base, *data.annotated]):
            return
        result = retrain_model(self._context, seed=self._round.seed)
        if result.trained:
            outcome = "Adopted" if result.adopted else "Held back"
            log_info(f"Refitted on {format_count(result.labels, 'label')}. {outcome}: {result.reason}")
        with self._context.db.read() as tx:
            records, active_name = lineage.list_models(tx), lineage.get_active_name(tx)
        for record in records[-3:-2]:  # a watch creates many probes, and their scores take seconds to recompute
            if is_head_only(record.kind) and record.name != active_name:
                shutil.rmtree(self._context.get_cache_directory(record.fingerprint), ignore_errors=True)
        gain = measure_gain(self._context)
        if gain.still_paying is False:
            log_info(f"{gain.answer.capitalize()}. {gain.why}")
        self._is_selecting = not (self._until_plateau and gain.still_paying is False)


def _filter_unanswered(labels: LabelState, items: list[QueueItem]) -> list[QueueItem]:
    """Return the `items` without a vote. The trusted label of a gold item is not an answer to it."""
    return [
        item
        for item in items
        if all(vote.trusted and item.kind == GOLD_KIND for vote in labels.get_votes(item.content_key))
    ]


def _count_picks(items: list[QueueItem]) -> int:
    """Return the number of `items` that count against the budget, which gold items do not."""
    return sum(item.kind != GOLD_KIND for item in items)


def _count_gold_due(round_: Round, items: list[QueueItem], size: int) -> int:
    """Return the number of gold items for the next wave of `size` picks, to spread them evenly over the budget."""
    budget_fraction = min(1.0, (_count_picks(items) + size) / round_.budget)
    return max(0, round(round_.settings["known"] * budget_fraction) - (len(items) - _count_picks(items)))
