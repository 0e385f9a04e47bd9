"""Batching of a stream, so that results are saved or sent often but not one at a time."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batch_by_size_or_timeout(
    items: Iterable[T], *, size: int, seconds: float, get_size: Callable[[T], int] = lambda _: 1
) -> Iterator[list[T]]:
    """Yield lists of items whose sizes sum to `size`, or the items that arrived within `seconds`.

    If the stream fails or is interrupted, the incomplete batch is yielded before the exception propagates.
    """
    remaining = iter(items)
    while True:
        batch, batch_size, deadline = [], 0, time.monotonic() + seconds
        try:
            for item in remaining:
                batch.append(item)
                batch_size += get_size(item)
                if batch_size >= size or time.monotonic() >= deadline:
                    break
        except BaseException:
            if batch:
                yield batch
            raise
        if not batch:
            return
        yield batch
