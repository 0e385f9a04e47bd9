"""`Detector`: an exported model's verdicts on audio, with no workspace."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from curator.audio.inspection import read_segments
from curator.audio.windows import select_windows
from curator.config import ComputeConfig, Config
from curator.detection import sources
from curator.detection.onnx_model import ExportedOnnxModel
from curator.detection.settings import DetectorSettings
from curator.detection.verdicts import Region, SegmentVerdict, decide_class, judge_recording
from curator.detection.windows import MAX_WINDOW_COUNT
from curator.errors import AudioError, CuratorError
from curator.inference.engines import ENGINES
from curator.parallel.decoding import map_decoding
from curator.parallel.resources import get_core_count
from curator.progress import create_progress_bar
from curator.types import Floats, Ints

UNREADABLE, NO_SPEECH = "unreadable", "no-speech"
_MAX_FILES_PER_BATCH = 4  # in one task of a worker; a heuristic that amortizes the dispatch
_MIN_BATCH_COUNT = 64  # a small job uses smaller batches, so that no worker is idle; a heuristic

Audio: TypeAlias = str | os.PathLike[str] | NDArray[Any]
_SegmentScorer: TypeAlias = Callable[[Floats, Ints | None], tuple[float, Floats | None]]


@dataclass(frozen=True)
class Prediction:
    """The verdict on one file or array. Times are in seconds from its start."""

    path: str | None
    """None for an array."""
    score: float | None
    """Higher is more bona fide. It is None, as is the region, if there is a `problem`."""
    decision: str
    """`bonafide`, `spoof`, `no-speech` or `unreadable`."""
    audio_channel: int | None = None
    """With `start` and `end`, the most suspect region."""
    start: float | None = None
    end: float | None = None
    problem: str | None = None
    regions: list[Region] = field(default_factory=list)
    """All spoofed regions, by channel and time. Only a `spoof` has any."""
    segments: list[SegmentVerdict] = field(default_factory=list, repr=False)


class Detector:
    """A file from `curator model export`, which gives the verdicts of `curator score --by-recording`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        windows: bool = True,
        device: str | None = None,
        engine: str | None = None,
        workers: int | None = None,
        ray_address: str | None = None,
        trust_code: bool = False,
    ) -> None:
        """Load a model.

        Args:
            path: A `.onnx` file, which needs no torch, or a `.safetensors` file.
            windows: Also score windows within segments, to find partial spoofs, if the file has a window head.
            device: For a `.safetensors` file: auto, cpu, cuda, cuda:N or mps. An ONNX file runs on the CPU.
            engine: local, or ray for a cluster whose nodes can read the audio at the same paths.
            workers: The number of local workers. By default, one for each core.
            ray_address: The cluster to join.
            trust_code: Let a `.safetensors` file run the Python factory that it names.
        """
        overrides = {"device": device, "engine": engine, "workers": workers, "ray_address": ray_address}
        self._compute = Config().with_overrides("the options", compute=overrides).compute
        self.path = path = Path(path).expanduser()
        if not path.is_file():
            raise CuratorError(f"There is no model file {path}. Write one with `curator model export NAME -o cm.onnx`.")
        if path.suffix.lower() == ".onnx":
            self._model, metadata = _load_onnx_model(path, self._compute)
        else:
            self._model, metadata = _load_torch_model(path, self._compute, trust_code)
        settings = DetectorSettings.from_metadata(metadata, str(path))
        self.settings = settings if windows else replace(settings, window_head=None)

    @property
    def threshold(self) -> float:
        """A score above this is `bonafide`."""
        return self.settings.threshold

    def predict(
        self, *audio: Audio | Sequence[Audio], sample_rate: int | None = None, channel: int | None = None
    ) -> list[Prediction]:
        """Return one prediction for each file or array, in order. Unusable audio gets one too, and raises no error.

        Args:
            audio: Paths or URLs of files, directories and archives; arrays; or lists of those. An array is
                (samples,), (samples, channels) or (channels, samples), of floats from -1 to 1 or of PCM integers.
            sample_rate: The rate of the arrays, in Hz.
            channel: Score only this channel. By default, each distinct channel that has speech.
        """
        return list(self.iter_predictions(*audio, sample_rate=sample_rate, channel=channel))

    def iter_predictions(
        self, *audio: Audio | Sequence[Audio], sample_rate: int | None = None, channel: int | None = None
    ) -> Iterator[Prediction]:
        """Yield the results of `predict` as they are computed, in constant memory."""
        if channel is not None and channel < 0:
            raise CuratorError(f"channel={channel} is out of range: channels are numbered from 0.")
        items = chain.from_iterable(item if isinstance(item, list | tuple) else [item] for item in audio)
        with tempfile.TemporaryDirectory(prefix="curator-") as directory:
            paths: list[str | None] = []
            locations = []
            for item in items:
                if isinstance(item, str | os.PathLike):
                    locations += (listed := sources.list_audio_locations(item))
                    paths += listed
                else:
                    locations.append(f"{directory}/{len(locations)}.wav")
                    sources.write_array_as_wav(np.asarray(item), sample_rate, Path(locations[-1]))
                    paths.append(None)
            if None in paths and self._compute.engine != "local":
                raise CuratorError(f"engine='{self._compute.engine}' takes files only. Use engine='local' for arrays.")
            predictions = chain.from_iterable(self._map_batches(locations, channel))
            with create_progress_bar("Predicting", len(locations), "file") as progress:
                for path, prediction in zip(paths, predictions, strict=True):
                    progress.update()
                    yield replace(prediction, path=path)

    def _map_batches(self, locations: list[str], channel: int | None) -> Iterator[list[Prediction]]:
        size = min(_MAX_FILES_PER_BATCH, 1 + len(locations) // _MIN_BATCH_COUNT)
        batches = (locations[start : start + size] for start in range(0, len(locations), size))
        function, compute = partial(_predict_batch, self.settings, channel), self._compute
        if compute.engine != "local":  # a worker has another working directory
            batches = (list(map(sources.to_absolute_location, batch)) for batch in batches)
        elif isinstance(self._model, ExportedOnnxModel):
            return map_decoding(partial(function, self._model), batches, compute.workers or get_core_count())
        return ENGINES[compute.engine](compute).map(function, self._model, batches)


def _load_onnx_model(path: Path, compute: ComputeConfig) -> tuple[Any, dict[str, Any]]:
    if compute.device not in ("auto", "cpu"):
        raise CuratorError(f"An ONNX file runs on the CPU. For device='{compute.device}', export a .safetensors file.")
    graph = path.read_bytes()
    try:
        model = ExportedOnnxModel(graph)
    except Exception as error:  # the runtime's errors share no base class
        raise CuratorError(f"{path} is not a usable ONNX model: {str(error).splitlines()[0]}") from error
    if (metadata := model.read_metadata()) is None:
        raise CuratorError(
            f"{path} has no threshold, since `curator model export` did not write it. Import it into a workspace with "
            "`curator model import`, and export it from there."
        )
    return model, metadata


def _load_torch_model(path: Path, compute: ComputeConfig, trust_code: bool) -> tuple[Any, dict[str, Any]]:
    try:
        from curator.models.hardware import select_device  # these import torch
        from curator.models.serialization import load_model, read_header
    except ImportError as error:
        raise CuratorError(f"{path} needs the package '{error.name}'. Install it, or use an .onnx export.") from error
    model = load_model(path, trust_code=trust_code)
    if not model.takes_audio:
        raise CuratorError(f"{path} holds precomputed scores, so it cannot score new audio.")
    model.to(select_device("cpu" if compute.engine == "ray" else compute.device))
    with tempfile.TemporaryDirectory(prefix="curator-") as directory:
        for index, source in enumerate(model.sources):
            source.prepare(Path(directory, str(index)))
    return model, (read_header(path) or {}).get("notes", {}) | {"threshold": model.threshold}


def _predict_batch(
    settings: DetectorSettings, channel: int | None, model: Any, locations: Sequence[str]
) -> list[Prediction]:
    scorer: _SegmentScorer
    if isinstance(model, ExportedOnnxModel):
        scorer = model.score_segment
    else:
        from curator.models.windows import score_segment  # imports torch

        scorer = partial(score_segment, model)
    predictions = []
    for location in locations:
        try:
            predictions.append(_predict_file(settings, channel, scorer, location))
        except AudioError as error:
            decision = NO_SPEECH if error.kind in ("no speech", "too short") else UNREADABLE
            predictions.append(Prediction(location, None, decision, problem=str(error)))
    return predictions


def _predict_file(settings: DetectorSettings, channel: int | None, scorer: _SegmentScorer, location: str) -> Prediction:
    head, has_speech = settings.window_head, False
    segments, window_outputs = [], []
    for segment, wave in read_segments(location, channel=channel):
        has_speech = has_speech or segment.speech_fraction > 0
        indices = select_windows(wave) if head and segment.speech_fraction else None
        score, features = scorer(wave, indices)
        if not math.isfinite(score) or (features is not None and not np.isfinite(features).all()):
            raise AudioError("not finite", "the model's output is NaN or infinite")
        end = segment.end or segment.start + segment.seconds
        segments.append(Region(segment.channel or 0, segment.start, end, score))
        if head and features is not None and indices is not None:
            window_outputs.append(head.compute_outputs(features, indices))
        else:
            window_outputs.append(np.full(MAX_WINDOW_COUNT, np.inf))
    if not has_speech:
        raise AudioError("no speech", "the audio is silence, noise or a tone")
    verdict = judge_recording(segments, np.array(window_outputs), head, settings.threshold)
    decision, region = decide_class(verdict.score, settings.threshold), verdict.most_suspect
    return Prediction(location, verdict.score, decision, *region[:3], None, verdict.spoofed, verdict.segments)
