"""The list of annotators, and the plan of changes to their queues."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from curator.annotation.assignment import VoteRequest, Workload, assign_items
from curator.annotation.media import MediaProject
from curator.annotation.tasks import Task
from curator.annotation.team import list_excluded_annotators
from curator.context import Context
from curator.errors import StudioError
from curator.labels.state import LabelState
from curator.types import QueueItem

if TYPE_CHECKING:
    from curator.annotation.projects import StudioProjects, TaskQueue

_IDLE_TIMEOUT = timedelta(minutes=2)  # inactivity before tasks are reassigned: several clips' time; late answers count
_MIN_READY_TASKS = 3  # the open task, plus work for one polling interval and a refit; a heuristic
_MAX_IMPLICIT_ANNOTATORS = 25  # a server with more members is assumed to host several teams; a heuristic


def list_annotators(context: Context, projects: "StudioProjects", state: LabelState) -> list[str]:
    """Return `studio.annotators`, or else all members. The lead is included only if alone or after a first vote."""
    if configured := context.config.studio.annotators:
        return list(dict.fromkeys(email.strip().lower() for email in configured))
    voters = {annotation.annotator for annotation in state.latest.values()}
    members = [email for email in projects.last_activity if email != projects.lead_email or email in voters]
    if len(members) > _MAX_IMPLICIT_ANNOTATORS:
        raise StudioError(
            f"Label Studio at {projects.url} has {len(members):,} members; above {_MAX_IMPLICIT_ANNOTATORS}, "
            'studio.annotators is required. In curator.toml, set annotators = ["...", "..."] under [studio].'
        )
    return members or [projects.lead_email]


@dataclass(frozen=True)
class QueuePlan:
    additions: list[tuple[QueueItem, list[str]]]  # items in rank order, each with its new annotators
    removals: list[tuple["TaskQueue", list[Task]]]
    queue_lengths: dict[str, int]  # by annotator, after the changes
    unassignable_tokens: set[str]  # pending items that every annotator has answered or skipped
    is_understaffed: bool  # an item needs more votes than there are eligible annotators


class Roster:
    """A snapshot of the annotators and their queues."""

    def __init__(
        self,
        emails: list[str],
        projects: "StudioProjects",
        media: MediaProject,
        state: LabelState,
        *,
        is_explicit: bool,
    ) -> None:
        """`is_explicit` is whether `emails` came from `studio.annotators`."""
        # Until another user joins, the lead's queue is shared, so that the first to sign up can start immediately.
        is_shared = emails == [projects.lead_email] and not is_explicit
        self._lead = None if is_explicit else projects.lead_email
        self._lead_rounds = {vote.round for vote in state.latest.values() if vote.annotator == self._lead}
        self._projects, self._media, self._state, self._now = projects, media, state, datetime.now(UTC)
        self._last_vote = {annotation.annotator: annotation.said_at for annotation in state.history}
        self.queues = {
            email: projects.ensure_queue("" if is_shared else email, show_guide=email not in self._last_vote)
            for email in emails
        }

    def is_active(self, annotator: str) -> bool:
        last_activity = self._projects.last_activity.get(annotator) or self._last_vote.get(annotator)
        return last_activity is not None and self._now - last_activity < _IDLE_TIMEOUT

    def count_missing_tasks(self, queue_lengths: dict[str, int]) -> int:
        """Return how many more tasks the active annotators need to have `_MIN_READY_TASKS` each."""
        is_lead_labelling = len(self.queues) == 1 or max(self._state.rounds, default=0) in self._lead_rounds
        names = (name for name in self.queues if self.is_active(name) and (name != self._lead or is_lead_labelling))
        return sum(max(0, _MIN_READY_TASKS - queue_lengths[name]) for name in names)

    def _list_playable_tasks(self, queue: "TaskQueue") -> list[Task]:
        return [task for task in queue.pending_tasks if self._media.is_serving(task)]

    def _build_workload(self, annotator: str) -> Workload:
        queue, is_active = self.queues[annotator], self.is_active(annotator)
        tasks = self._list_playable_tasks(queue)
        return Workload(
            annotator,
            [task.token for task in tasks],
            is_ready=is_active or not any(task.token for task in queue.tasks.values()),
            is_absent=bool(tasks) and not is_active and self._now - tasks[0].created_at > _IDLE_TIMEOUT,
        )

    def _build_requests(self, items: list[QueueItem]) -> list[VoteRequest]:
        requested_votes: Counter[str] = Counter()
        for queue in self._projects.round_queues:
            requested_votes.update({task.token: task.remaining_answers for task in self._list_playable_tasks(queue)})
        requests = []
        for item, excluded in zip(items, list_excluded_annotators(self._state, items), strict=True):
            vote_count = len(self._state.get_votes(item.content_key))
            missing_votes = item.required_votes - vote_count - requested_votes[item.token]
            # The lead gets a share only of a round in which they vote, and otherwise only what the others cannot do.
            other_count = len(self.queues.keys() - excluded - {self._lead})
            if self._lead and item.round not in self._lead_rounds and other_count >= max(1, missing_votes):
                excluded.add(self._lead)
            requests.append(VoteRequest(item.token, missing_votes, excluded))
        return requests

    def plan_queues(self, items: list[QueueItem], max_queue_length: int | None) -> QueuePlan:
        """Return the changes after which the server requests exactly the missing votes of the pending `items`."""
        requests, workloads = self._build_requests(items), [self._build_workload(name) for name in self.queues]
        assignment = assign_items(requests, workloads, max_queue_length=max_queue_length)
        new_annotators = defaultdict(list)
        for workload in workloads:
            for token in set(assignment[workload.annotator]) - set(workload.tokens):
                new_annotators[token].append(workload.annotator)
        expected = {queue.project_id: set(assignment[name]) for name, queue in self.queues.items()}
        own_tokens = {item.token for item in self._state.items}  # a copy of the workspace may have sent other tasks
        removals = []
        for queue in self._projects.queues:
            tokens = expected.get(queue.project_id, set()) if queue.is_persistent else {item.token for item in items}
            removals.append((queue, [task for task in self._find_surplus(queue, tokens) if task.token in own_tokens]))
        eligible_counts = {request.token: len(self.queues.keys() - request.excluded_annotators) for request in requests}
        return QueuePlan(
            additions=[(item, new_annotators[item.token]) for item in items if item.token in new_annotators],
            removals=removals,
            queue_lengths={name: len(tokens) for name, tokens in assignment.items()},
            unassignable_tokens={token for token, count in eligible_counts.items() if not count},
            is_understaffed=any(request.missing_votes > eligible_counts[request.token] for request in requests),
        )

    def _find_surplus(self, queue: "TaskQueue", tokens: set[str]) -> list[Task]:
        """Return all pending tasks but one playable task per token. A timed-out import can leave duplicates."""
        kept_ids = {task.token: task.id for task in reversed(self._list_playable_tasks(queue)) if task.token in tokens}
        return [task for task in queue.pending_tasks if kept_ids.get(task.token) != task.id]
