"""The clips that the report embeds, with their audio and heatmaps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from curator.annotation import heatmaps
from curator.audio.encode import encode_excerpt
from curator.context import Context
from curator.inference.stored_models import load_stored_model
from curator.report.page import convert_to_webp
from curator.trials.audio_map import map_over_audio
from curator.types import Trial

MAX_CLIP_SECONDS = 30  # Resource limit on the audio of one clip.
_BIT_RATE = 32_000  # Of the MP3 audio. Resource limit.


@dataclass
class Clip:
    name: str
    trials: list[Trial]
    """The audio, played in this order up to `MAX_CLIP_SECONDS`. Heatmaps explain the first."""
    tag: str
    summary: str
    note: str
    heatmap_models: Sequence[str] = ()
    audio: bytes | None = None
    """None if it is unreadable."""
    heatmaps: dict[str, bytes] = field(default_factory=dict)
    """WebP images, by model name."""

    def __post_init__(self) -> None:
        start_times = accumulate((trial.seconds for trial in self.trials), initial=0.0)
        self.trials = [
            trial for trial, start in zip(self.trials, start_times, strict=False) if start < MAX_CLIP_SECONDS
        ]


def format_span(trial: Trial) -> str:
    channel = "" if trial.span.channel is None else f" of channel {trial.span.channel}"
    return f"{trial.span.start:.1f} to {trial.end:.1f} s{channel}"


def load_audio(context: Context, clips: Sequence[Clip]) -> None:
    """Set `audio` in each of `clips`."""
    trials = {trial.id: trial for clip in clips for trial in clip.trials if not trial.problem}
    waves = {trial.id: wave for trial, wave in map_over_audio(context, "Reading audio", np.asarray, trials.values())}
    for clip in clips:
        if parts := [waves[trial.id] for trial in clip.trials if trial.id in waves]:
            wave = np.concatenate(parts)
            clip.audio = encode_excerpt(wave, seconds=MAX_CLIP_SECONDS, container="mp3", bit_rate=_BIT_RATE)


def load_heatmaps(context: Context, clips: Sequence[Clip]) -> None:
    """Set `heatmaps` in those of `clips` that have audio. A heatmap is drawn once, and then cached."""
    store = heatmaps.HeatmapStore(context)
    for model_name in dict.fromkeys(name for clip in clips for name in clip.heatmap_models):
        members = [clip for clip in clips if model_name in clip.heatmap_models]
        drawable = {clip.trials[0].content_key: clip.trials[0] for clip in members if clip.audio}
        if load_stored_model(context, model_name)[1].takes_audio:
            list(store.draw_missing([heatmaps.Clip(trial, model_name) for trial in drawable.values()]))
        for clip in members:
            if (path := context.get_heatmap_path(model_name, clip.trials[0].content_key)).exists():
                clip.heatmaps[model_name] = convert_to_webp(path)
