"""The default engine: one single-threaded worker for each core, sharing one model."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from curator.config import ComputeConfig
from curator.inference.engines import Batch, Result
from curator.parallel.threads import map_in_threads

_GPU_THREADS = 1  # launching a kernel holds the GIL, so more threads would only contend for it


def _use_one_thread() -> None:
    torch.get_num_threads()  # PyTorch's lazy per-thread initialisation would otherwise undo the next line
    torch.set_num_threads(1)


class LocalEngine:
    def __init__(self, settings: ComputeConfig) -> None:
        self._workers = settings.workers

    def map(self, function: Callable[[Any, Batch], Result], model: Any, batches: Iterable[Batch]) -> Iterator[Result]:
        # Small networks scale far better across clips than within one, and results stay independent of core count.
        thread_count = torch.get_num_threads()
        workers = self._workers if model.device.type == "cpu" else _GPU_THREADS
        try:
            yield from map_in_threads(partial(function, model), batches, workers, _use_one_thread)
        finally:
            torch.set_num_threads(thread_count)
