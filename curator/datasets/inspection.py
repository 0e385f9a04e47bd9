"""Decoding the files that `add` registers, on this machine or on a Ray cluster."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain

from curator.audio import locations
from curator.audio.inspection import RecordingInfo, inspect_recordings
from curator.config import ComputeConfig
from curator.errors import AudioError, CuratorError
from curator.inference.engines import ENGINES
from curator.parallel.decoding import map_decoding
from curator.store.database import iter_chunks

Inspection = tuple[str, RecordingInfo | AudioError]

_FILES_PER_TASK = 16  # files per worker task, to amortize the dispatch overhead; a heuristic


def inspect_files(files: Collection[str], compute: ComputeConfig) -> Iterator[Inspection]:
    """Yield, in order, each file's stamp with its `RecordingInfo` or the error that reading it raised."""
    batches = iter_chunks(files, _FILES_PER_TASK)
    if compute.engine != "ray" or not files:
        yield from chain.from_iterable(map_decoding(inspect_recordings, batches, compute.workers))
        return
    engine = ENGINES["ray"](compute.model_copy(update={"device": "cpu"}))  # decoding must not reserve a GPU
    inspections = chain.from_iterable(engine.map(_inspect_on_worker, None, batches))
    for location, (stamp, info) in zip(files, inspections, strict=True):
        # Otherwise a node without the right mount would set aside files that are intact.
        if not stamp and locations.read_stamp(location):
            raise CuratorError(
                f"A Ray node cannot find {location}. Every node needs the audio at this path; or pass --engine local."
            )
        yield stamp, info


def _inspect_on_worker(_model: None, files: Sequence[str]) -> list[Inspection]:
    return inspect_recordings(files)
