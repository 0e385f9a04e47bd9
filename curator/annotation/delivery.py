"""Sending tasks to the annotators' queues. Heatmaps are drawn in rank order, and each task is sent once it is ready."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from curator.annotation import connection, pages
from curator.annotation.clips import Clip, load_clips
from curator.annotation.heatmaps import HeatmapStore
from curator.annotation.media import ClipMedia
from curator.annotation.roster import Roster, list_annotators
from curator.annotation.sync import SENDING_LOCK, pull_projects
from curator.annotation.team import save_roster
from curator.batching import batch_by_size_or_timeout
from curator.context import Context
from curator.errors import StudioError
from curator.labels.state import LabelState, read_label_state
from curator.progress import format_count, log_info
from curator.store import rounds
from curator.types import QueueItem, Round

_SEND_SECONDS = 4  # timeout after which a partial batch is sent; a heuristic
_SEND_ITEMS = 100  # maximum items per batch; limits the media held in memory


@dataclass(frozen=True)
class AnnotatorQueue:
    annotator: str
    """An email address, or `anyone`."""
    url: str
    waiting: int


@dataclass
class DeliveryResult:
    heatmaps: int = 0
    """The number of heatmaps drawn by this call."""
    pushed: int = 0
    """The number of tasks sent by this call."""
    url: str | None = None
    """The annotators' URL, if all tasks were sent."""
    error: str | None = None
    """The error message, if sending failed."""
    queues: list[AnnotatorQueue] = field(default_factory=list)


@dataclass(frozen=True)
class SyncResult:
    pushed: Counter[int]  # the number of tasks sent, by round number
    url: str
    queues: list[AnnotatorQueue]
    missing_task_count: int  # the tasks that active annotators need in order not to run out before the next sync
    unassignable_tokens: set[str]  # pending items that every annotator has answered or skipped


def deliver_round(
    context: Context, round_: Round, *, push: bool, max_queue_length: int | None = None
) -> DeliveryResult:
    """Draw the round's missing heatmaps and send its missing tasks. A server error stops only the sending.

    `max_queue_length` limits the pending tasks per queue or, without a server, the number of heatmaps.
    """
    heatmaps, result = HeatmapStore(context), DeliveryResult()
    with context.lock_job(SENDING_LOCK):
        if push and connection.is_configured(context):
            try:
                update = _QueueUpdater(context, heatmaps).update_queues(round_.number, max_queue_length)
                result.pushed, result.url, result.queues = update.pushed.total(), update.url, update.queues
            except StudioError as error:
                result.error = str(error)
                log_info(f"{error} Round {round_.number} stays queued; `curator studio push` will send it.")
        # `queue` and the report also show the heatmaps of unassigned items.
        state = read_label_state(context)
        items = state.list_pending_items(round_.number)[:max_queue_length]
        list(heatmaps.draw_missing(_load_clips(context, state, items)))
    result.heatmaps = heatmaps.drawn_count
    return result


def sync_queues(context: Context, *, expect_more: bool, max_queue_length: int | None = None) -> SyncResult:
    """Pull annotations, then update every annotator's queue from every open round.

    With `expect_more`, an empty queue shows a notice that reloads until the next task arrives.
    """
    with context.lock_job(SENDING_LOCK):
        return _QueueUpdater(context, HeatmapStore(context), expect_more).update_queues(None, max_queue_length)


def _load_clips(context: Context, state: LabelState, items: Sequence[QueueItem]) -> list[Clip]:
    with context.db.read() as tx:
        trials = context.catalog.get_by_id(tx, [item.trial_id for item in items])
    models = [item.model if state.rounds[item.round].settings["heatmaps"] else None for item in items]
    gold_rounds = {item.round for item in items if item.kind == "known"}
    references = [item.trial_id for item in state.items if item.round in gold_rounds and item.kind != "known"]
    return load_clips(context, trials, models, references)


def _batch_indices(indices: Iterator[int]) -> Iterator[list[int]]:
    """Yield batches. The first has one index, so that annotation can start immediately."""
    yield list(islice(indices, 1))
    yield from batch_by_size_or_timeout(indices, size=_SEND_ITEMS, seconds=_SEND_SECONDS)


class _QueueUpdater:
    def __init__(self, context: Context, heatmaps: HeatmapStore, expect_more: bool = False) -> None:
        self._context, self._heatmaps, self._expect_more = context, heatmaps, expect_more
        self._projects, _ = pull_projects(context)
        self._state, self._media = read_label_state(context), self._projects.ensure_media_project()
        annotators = list_annotators(context, self._projects, self._state)
        is_explicit = bool(context.config.studio.annotators)
        self._roster = Roster(annotators, self._projects, self._media, self._state, is_explicit=is_explicit)
        self._pushed: Counter[int] = Counter()

    def update_queues(self, round_number: int | None, max_queue_length: int | None) -> SyncResult:
        """Plan and apply the queue changes. If `round_number` is set, unsent items of other rounds are ignored."""
        projects, roster = self._projects, self._roster
        items = [item for item in self._state.list_pending_items() if item.sent or round_number in (None, item.round)]
        plan = roster.plan_queues(items, max_queue_length)
        for queue, tasks in plan.removals:  # before the slow drawing, while the list of open tasks is still valid
            projects.remove_tasks(queue, tasks)
        clips = _load_clips(self._context, self._state, [item for item, _ in plan.additions])
        for batch in _batch_indices(self._heatmaps.draw_missing(clips)):
            self._send_batch([(*plan.additions[index], self._heatmaps.get_media(clips[index])) for index in batch])
        self._finalize_queues()
        save_roster(self._context, self._state, list(roster.queues))
        if plan.is_understaffed:
            log_info(
                f"Some clips need more votes than {format_count(len(roster.queues), 'annotator')} can give. Invite "
                "others (`curator studio invite`) and push again, or end the round with `curator round close`."
            )
        lengths = [(queue, plan.queue_lengths[name]) for name, queue in roster.queues.items()]
        lengths += [(queue, len(queue.pending_tasks)) for queue in projects.round_queues if queue.pending_tasks]
        queues = [AnnotatorQueue(queue.owner or "anyone", queue.url, size) for queue, size in lengths]
        return SyncResult(
            pushed=self._pushed,
            url=queues[0].url if len(queues) == 1 else f"{projects.url}/projects/",
            queues=queues,
            missing_task_count=roster.count_missing_tasks(plan.queue_lengths),
            unassignable_tokens=plan.unassignable_tokens,
        )

    def _send_batch(self, batch: Sequence[tuple[QueueItem, list[str], ClipMedia]]) -> None:
        self._media.upload_missing([media for _, _, media in batch])
        tasks_by_annotator, sent_tokens = defaultdict(list), []
        for item, annotators, media in batch:
            if self._media.has_files(media):
                sent_tokens.append(item.token)
                self._pushed[item.round] += len(annotators)
                for name in annotators:
                    tasks_by_annotator[name].append(self._media.build_task(media, clip_id=item.token))
        with self._context.db.write() as tx:  # before the import, which the server may apply even if the request fails
            rounds.mark_items_sent(tx, sent_tokens)
        notice = pages.WAITING_NOTICE if self._expect_more else ""
        for name, tasks in tasks_by_annotator.items():
            self._projects.append_tasks(self._roster.queues[name], tasks, notice=notice)

    def _finalize_queues(self) -> None:
        """Set the trailing notice of each persistent queue, and mark its answered tasks as finished."""
        assigned_ids = {queue.project_id for queue in self._roster.queues.values()}
        moved_notice = pages.format_link_notice("Everyone now has a separate queue.", self._projects.url)
        for queue in self._projects.queues:
            if queue.is_persistent:
                unassigned_notice = "" if queue.owner else moved_notice
                notice = pages.WAITING_NOTICE if queue.project_id in assigned_ids else unassigned_notice
                self._projects.append_tasks(queue, [], notice=notice if self._expect_more else "")
                self._projects.finish_answered_tasks(queue)
