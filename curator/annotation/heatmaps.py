"""The media files of a clip: its audio, excerpt and call context, and its heatmaps, which are cached on disk."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

from curator.annotation.blind_heatmap import build_excerpt, draw_blind_heatmap
from curator.annotation.clips import Clip, read_clip, read_side, read_turns
from curator.annotation.connection import compute_media_stem
from curator.annotation.media import ClipMedia
from curator.audio.encode import encode_audio
from curator.config import ExplainConfig
from curator.context import Context
from curator.errors import AudioError
from curator.explain.evidence import compute_class_attribution
from curator.explain.heatmap import draw_heatmap
from curator.explain.values import Explanation, explain_wave
from curator.files import write_file
from curator.inference import stored_models
from curator.inference.engines import ENGINES, Engine
from curator.models.base import Countermeasure
from curator.parallel.resources import get_available_memory, get_core_count
from curator.parallel.threads import map_in_threads
from curator.progress import create_progress_bar
from curator.trials.audio_files import report_failures

_BYTES_PER_WORKER = 1500 * 2**20  # memory budget of one worker: a probe's gradients plus a safety margin
_SIDE_BIT_RATE = 64_000  # MP3, because a side lasts minutes; high for 16 kHz speech, to limit coding artefacts
_DRAWING_THREADS = 4  # beside a GPU, which explains a clip faster than one core draws it; more contend for the GIL

_Job = tuple[Clip, ExplainConfig]
_Images = tuple[bytes, bytes] | None
"""The full and the blind heatmap, or None if the audio is unreadable."""


def _explain_clip(model: Countermeasure, job: _Job) -> Explanation | None:
    clip, settings = job
    try:
        wave = read_clip(clip)
    except AudioError:
        return None
    return explain_wave(model, wave, settings)


def _draw_images(explanation: Explanation | None) -> _Images:
    if explanation is None:
        return None
    attribution = compute_class_attribution(explanation)
    return draw_heatmap(explanation, attribution), draw_blind_heatmap(explanation, attribution)


def _render_heatmaps(model: Countermeasure, job: _Job) -> _Images:
    return _draw_images(_explain_clip(model, job))


def _map_heatmap_jobs(engine: Engine, model: Countermeasure, jobs: Sequence[_Job]) -> Iterator[_Images]:
    if model.device.type == "cpu":
        return engine.map(_render_heatmaps, model, jobs)
    return map_in_threads(_draw_images, engine.map(_explain_clip, model, jobs), _DRAWING_THREADS)


def create_heatmap_engine(context: Context) -> Engine:
    """Return an engine whose worker count is limited by memory: gradients need much more of it than scores."""
    compute, max_workers = context.config.compute, max(1, get_available_memory() // _BYTES_PER_WORKER)
    workers = compute.workers or min(get_core_count(), max_workers)
    return ENGINES[compute.engine](compute.model_copy(update={"workers": workers}))


class HeatmapStore:
    def __init__(self, context: Context) -> None:
        self._context, self._workspace_key = context, context.workspace_key
        self.drawn_count = 0

    def _get_blind_path(self, model: str, clip: Clip) -> Path:
        variant = f".{self._hash_keys(clip.reference.content_key)}" if clip.reference else ""
        return self._context.get_heatmap_path(model, clip.trial.content_key).with_suffix(f"{variant}.blind.png")

    def _hash_keys(self, *keys: str) -> str:
        return compute_media_stem(self._workspace_key, "".join(keys))[:8]

    def draw_missing(self, clips: Sequence[Clip]) -> Iterator[int]:
        """Yield each clip's index, in order, as soon as its heatmaps are on disk."""
        context = self._context
        is_missing = [bool(clip.model and not self._get_blind_path(clip.model, clip).exists()) for clip in clips]
        with create_progress_bar("Drawing heatmaps", sum(is_missing)) as progress:
            for model, group in groupby(range(len(clips)), key=lambda index: clips[index].model):
                indices = list(group)
                missing = [clips[index] for index in indices if is_missing[index]]
                if not (model and missing):
                    yield from indices
                    continue
                jobs = [(replace(clip, turns=(), side=()), context.config.explain) for clip in missing]
                loaded_model = stored_models.load_stored_model(context, model)[1]
                images = _map_heatmap_jobs(create_heatmap_engine(context), loaded_model, jobs)
                for index in indices:
                    if is_missing[index]:
                        self._save_images(model, clips[index], next(images))
                        progress.update()
                    yield index
                next(images, None)  # exhaust the generator, so that the engine shuts down

    def _save_images(self, model: str, clip: Clip, images: _Images) -> None:
        if images:
            write_file(self._context.get_heatmap_path(model, clip.trial.content_key), images[0])
            write_file(self._get_blind_path(model, clip), images[1])
            self.drawn_count += 1

    def get_media(self, clip: Clip) -> ClipMedia:
        """Name the clip's files. A name's stem is a segment of its recording, by which `forget` finds the file."""
        stem, variant = compute_media_stem(self._workspace_key, clip.trial.content_key), [clip.trial.content_key]
        variant += [clip.reference.content_key] if clip.reference else []
        file_names = {"audio": f"{stem}.{self._hash_keys('audio', *variant)}.flac"}
        if clip.model:
            model_stem = f"{stem}.{self._hash_keys('model', clip.model, *variant)}"
            file_names |= {"heatmap": f"{model_stem}.png", "excerpt": f"{model_stem}.flac"}
        if clip.side:  # the segments of a side share its file
            side_keys = [segment.content_key for segment in clip.side]
            side_stem = compute_media_stem(self._workspace_key, side_keys[0])
            file_names["side"] = f"{side_stem}.{self._hash_keys(*side_keys, *variant[1:])}.mp3"
            file_names["turns"] = f"{stem}.{self._hash_keys('turns', *variant)}.flac"
        return ClipMedia(file_names, partial(self._read_media, clip))

    def _read_media(self, clip: Clip, keys: Sequence[str]) -> dict[str, bytes] | None:
        try:
            wave = read_clip(clip)
        except AudioError as error:
            report_failures([(clip.trial, error)])
            return None
        readers = {
            "audio": lambda: encode_audio(wave),
            "turns": lambda: encode_audio(read_turns(clip)),
            "side": lambda: encode_audio(read_side(clip), "mp3", _SIDE_BIT_RATE),
        }
        if clip.model:
            if not (path := self._get_blind_path(clip.model, clip)).exists():  # it was unreadable during drawing
                return None
            readers |= {"heatmap": path.read_bytes, "excerpt": lambda: encode_audio(build_excerpt(wave, path))}
        return {key: readers[key]() for key in keys}
