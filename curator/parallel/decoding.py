"""An order-preserving parallel map for work that is mostly audio decoding.

PyAV acquires the GIL for every packet, so more than two threads only contend for it. With more workers than that, a
long job therefore moves to a process pool.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from itertools import count
from typing import TypeVar

import lazy_loader

from curator.errors import CuratorError
from curator.parallel.pipeline import PENDING_BATCHES_PER_WORKER, Result, map_pipelined
from curator.parallel.resources import get_core_count
from curator.types import Trial

loky, psutil = lazy_loader.load("loky"), lazy_loader.load("psutil")
Source = TypeVar("Source", Trial, str)

DECODING_THREADS = 2  # the number of threads beyond which GIL contention slows decoding
_MAX_AUTO_WORKERS = 8  # memory limit for workers=0: each process uses about 100 MB
_BATCHES_BEFORE_PROCESSES = 16  # batches that run in threads first; they take about as long as processes take to start


def _bind_to_parent(parent_pid: int) -> None:
    """Leave SIGINT to the parent process, and exit as soon as the parent has exited."""

    def exit_with_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent_pid).wait()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _is_plain_file(source: Trial | str) -> bool:
    """Archives and URLs stay in threads: each process would decompress the archive or need its own remote session."""
    return os.path.isfile(source if isinstance(source, str) else source.span.location)


def map_decoding(
    function: Callable[[Sequence[Source]], Result], batches: Iterable[Sequence[Source]], workers: int
) -> Iterator[Result]:
    """Yield `function(batch)` for each batch of trials or locations, in order. `workers=0` chooses automatically.

    Each worker process imports the module of `function`, so that module must import quickly.
    """
    workers, batch_counter = workers or min(get_core_count(), _MAX_AUTO_WORKERS), count()
    with ExitStack() as stack:
        thread_pool = ThreadPoolExecutor(workers)
        stack.callback(thread_pool.shutdown, cancel_futures=True)

        @cache
        def get_process_pool() -> Executor:
            env = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            pool = loky.ProcessPoolExecutor(workers, initializer=_bind_to_parent, initargs=(os.getpid(),), env=env)
            stack.callback(pool.shutdown, kill_workers=True)
            return pool

        def submit(batch: Sequence[Source]) -> Future[Result]:
            is_long_job = workers > DECODING_THREADS and next(batch_counter) >= _BATCHES_BEFORE_PROCESSES
            pool = get_process_pool() if is_long_job and all(map(_is_plain_file, batch)) else thread_pool
            return pool.submit(function, batch)

        try:
            yield from map_pipelined(submit, Future.result, batches, PENDING_BATCHES_PER_WORKER * workers)
        except BrokenExecutor as error:
            raise CuratorError(
                "A process that decodes audio was killed, perhaps for lack of memory. Finished work is kept; "
                "run the command again, with fewer compute.workers if it recurs."
            ) from error
