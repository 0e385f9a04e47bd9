"""An order-preserving map over any executor, with a bounded number of pending batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Batch = TypeVar("Batch")
Result = TypeVar("Result")
Handle = TypeVar("Handle")

PENDING_BATCHES_PER_WORKER = 4  # heuristic queue depth: keeps workers busy while a slow batch blocks the output


def map_pipelined(
    submit: Callable[[Batch], Handle], collect: Callable[[Handle], Result], batches: Iterable[Batch], depth: int
) -> Iterator[Result]:
    """Yield each batch's result in order, with at most `depth` batches pending so that memory use is constant."""
    pending: deque[Handle] = deque()
    for batch in batches:
        pending.append(submit(batch))
        if len(pending) >= depth:
            yield collect(pending.popleft())
    while pending:
        yield collect(pending.popleft())
