"""Assignment of queue items to annotators. No function here performs I/O."""

import random
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

SHORT_QUEUE_LENGTH = 10  # a shorter queue is refilled; about one minute of work for a fast annotator


@dataclass(frozen=True)
class VoteRequest:
    token: str
    missing_votes: int
    excluded_annotators: Collection[str] = ()  # they have voted on the item or skipped it


@dataclass(frozen=True)
class Workload:
    annotator: str
    tokens: Sequence[str] = ()  # pending items, in serving order
    is_ready: bool = True  # the annotator is active or new
    is_absent: bool = False  # the annotator has pending items and has exceeded the idle timeout


def assign_items(
    requests: Sequence[VoteRequest], workloads: Sequence[Workload], *, max_queue_length: int | None = None
) -> dict[str, list[str]]:
    """Return the tokens that each annotator's queue should contain.

    An item gets at most `missing_votes` annotators, none of them excluded. Valid existing assignments are kept. Other
    items go, in the order of `requests`, to the shortest queues that are below `max_queue_length`.
    """
    assignment = _Assignment(requests, workloads)
    queues = assignment.queues
    # Of an item's duplicates, keep those with the lowest queue index: they are the most likely to be open.
    existing = [(index, load.annotator, token) for load in workloads for index, token in enumerate(load.tokens)]
    for _, annotator, token in sorted(existing):
        if assignment.is_eligible(annotator, token) and assignment.count_unassigned_votes(token):
            assignment.add_item(annotator, token)
    rng = random.Random(0)  # random tie-breaking makes every pair of annotators overlap, so they can be compared
    for request in requests:
        available = [name for name in queues if max_queue_length is None or len(queues[name]) < max_queue_length]
        candidates = [name for name in available if assignment.is_eligible(name, request.token)]
        candidates.sort(key=lambda name: (len(queues[name]), rng.random()))
        for name in candidates[: assignment.count_unassigned_votes(request.token)]:
            assignment.add_item(name, request.token)
    for target in workloads:
        if len(queues[target.annotator]) < SHORT_QUEUE_LENGTH:
            _steal_work(assignment, target, workloads)
    return {name: list(tokens) for name, tokens in queues.items()}


class _Assignment:
    def __init__(self, requests: Sequence[VoteRequest], workloads: Sequence[Workload]) -> None:
        self._requests = {request.token: request for request in requests}
        self._assignees: dict[str, set[str]] = defaultdict(set)
        self.queues: dict[str, dict[str, None]] = {load.annotator: {} for load in workloads}  # ordered sets of tokens

    def count_unassigned_votes(self, token: str) -> int:
        return max(0, self._requests[token].missing_votes - len(self._assignees[token]))

    def is_eligible(self, annotator: str, token: str) -> bool:
        if token not in self._requests or annotator in self._assignees[token]:
            return False
        return annotator not in self._requests[token].excluded_annotators

    def add_item(self, annotator: str, token: str) -> None:
        self.queues[annotator][token] = None
        self._assignees[token].add(annotator)

    def remove_item(self, annotator: str, token: str) -> None:
        del self.queues[annotator][token]
        self._assignees[token].remove(annotator)


def _steal_work(assignment: _Assignment, target: Workload, workloads: Sequence[Workload]) -> None:
    """Refill the queue of `target` from the tails of the longest queues (Blumofe and Leiserson, 1999)."""
    queues, target_queue = assignment.queues, assignment.queues[target.annotator]

    def has_surplus(source: Workload) -> bool:
        surplus = len(queues[source.annotator]) - len(target_queue)
        if not target.is_ready:
            return surplus > SHORT_QUEUE_LENGTH
        return surplus > 1 or (source.is_absent and len(target_queue) < SHORT_QUEUE_LENGTH)

    movable = {}
    for source in workloads:
        tokens = list(queues[source.annotator])[0 if source.is_absent else 1 :]  # the first task may be open
        movable[source.annotator] = [token for token in tokens if assignment.is_eligible(target.annotator, token)]
    while sources := [source.annotator for source in workloads if movable[source.annotator] and has_surplus(source)]:
        longest = max(sources, key=lambda name: len(queues[name]))
        token = movable[longest].pop()
        if assignment.is_eligible(target.annotator, token):  # it may already have been moved from another queue
            assignment.remove_item(longest, token)
            assignment.add_item(target.annotator, token)
