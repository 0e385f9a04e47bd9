"""An order-preserving threaded map, for work that releases the GIL, such as inference."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from curator.parallel.pipeline import PENDING_BATCHES_PER_WORKER, Batch, Result, map_pipelined
from curator.parallel.resources import get_core_count


def map_in_threads(
    function: Callable[[Batch], Result],
    batches: Iterable[Batch],
    workers: int,
    initializer: Callable[[], None] | None = None,
) -> Iterator[Result]:
    """Yield `function(batch)` in order. `workers=0` starts one thread for each core available to this process."""
    workers = workers or get_core_count()
    pool = ThreadPoolExecutor(workers, initializer=initializer)
    try:
        yield from map_pipelined(
            lambda batch: pool.submit(function, batch), Future.result, batches, PENDING_BATCHES_PER_WORKER * workers
        )
    finally:
        pool.shutdown(cancel_futures=True)
