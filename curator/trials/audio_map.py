"""Parallel application of an inexpensive function to the waveforms of many trials."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from curator.audio.trials import measure_readable
from curator.context import Context
from curator.parallel.decoding import map_decoding
from curator.progress import create_progress_bar
from curator.store.database import iter_chunks
from curator.types import Floats, Trial

T = TypeVar("T")
_CLIPS_PER_TASK = 16  # amortizes the cost of sending a task to a worker; a heuristic


def map_over_audio(
    context: Context, description: str, measure: Callable[[Floats], T], trials: Iterable[Trial]
) -> Iterator[tuple[Trial, T]]:
    """Yield (trial, `measure(waveform)`) for each readable trial, in order of id."""
    ordered = sorted(trials, key=lambda trial: trial.id)  # a recording's segments then share one open file
    batches = iter_chunks(ordered, _CLIPS_PER_TASK)
    with create_progress_bar(description, len(ordered)) as progress:
        for results in map_decoding(partial(measure_readable, measure), batches, context.config.compute.workers):
            progress.update(len(results))
            yield from results
