"""The audio that annotators hear for a trial: the clip itself and, for a segment of a call, its context."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from curator.annotation.matching import apply_fades, match_conditions
from curator.audio.trials import iter_waveforms, read_trial
from curator.context import Context
from curator.errors import AudioError
from curator.labels.splits import deduplicate_trials
from curator.store import catalog
from curator.trials.audio_files import verify_files
from curator.types import SAMPLE_RATE, Floats, Trial

MAX_REFERENCES = 64  # pool trials to which train clips may be matched; limits the files that are verified
_NEIGHBOUR_COUNT = 2  # segments played before, and after, a clip; a heuristic
_MAX_SIDE_SECONDS = 300  # a longer side is split into parts of this duration; limits the size of an upload
_PAUSE_SAMPLES = SAMPLE_RATE * 3 // 10  # silence after each joined segment; a heuristic
_BEEP = 0.05 * np.sin(2 * np.pi * 880 * np.arange(SAMPLE_RATE // 10) / SAMPLE_RATE)


@dataclass(frozen=True)
class Clip:
    trial: Trial
    model: str | None  # the model that its heatmap explains; None for no heatmap
    reference: Trial | None = None  # for a train trial, the pool trial whose acoustic conditions it is given
    turns: Sequence[Trial] = ()  # `trial` and its neighbours on any channel, in time order; empty unless in a call
    side: Sequence[Trial] = ()  # the segments of its channel, in time order; empty unless in a call


def load_clips(
    context: Context, trials: Sequence[Trial], models: Sequence[str | None], reference_ids: Sequence[int]
) -> list[Clip]:
    """Return a clip for each of `trials`. Each train trial is matched to one of the pool trials in `reference_ids`."""
    with context.db.read() as tx:
        train_sets = {info.name for info in catalog.list_sets(tx) if info.role == "train"}
        has_train_trials = any(trial.set in train_sets for trial in trials)
        references = context.catalog.get_by_id(tx, reference_ids[:MAX_REFERENCES] if has_train_trials else [])
        siblings = context.catalog.find_by_column(tx, "digest", {t.digest for t in (*trials, *references)} - {""})
    references, _ = verify_files(context, references)
    # The context consists of registered segments only, so it has no channel or span that the user left out.
    segments_by_recording = defaultdict(list)
    for sibling in siblings:
        if not (sibling.problem or sibling.excerpt):
            segments_by_recording[sibling.set, sibling.digest].append(sibling)

    def build_clip(trial: Trial, model: str | None) -> Clip:
        if trial.set not in train_sets:
            return Clip(trial, model, None, *_select_context(trial, segments_by_recording[trial.set, trial.digest]))
        if not references:
            return Clip(trial, model)
        reference = references[zlib.crc32(trial.content_key.encode()) % len(references)]
        # Missing context players would reveal a gold item, so they play the clip alone.
        turns, _ = _select_context(reference, segments_by_recording[reference.set, reference.digest])
        return Clip(trial, model, reference, *([[trial]] * 2 if turns else []))

    return [build_clip(trial, model) for trial, model in zip(trials, models, strict=True)]


def _select_context(trial: Trial, recording: Sequence[Trial]) -> tuple[list[Trial], list[Trial]]:
    """Return `Clip.turns` and `Clip.side`. `recording` is the segments of the trial's file."""
    segments = sorted(deduplicate_trials(recording), key=lambda segment: segment.span.start)
    keys = [segment.content_key for segment in segments]
    if len(keys) < 2 or trial.content_key not in keys:
        return [], []
    index = keys.index(trial.content_key)
    side = [segment for segment in segments if segment.span.channel == trial.span.channel]
    parts = [end // _MAX_SIDE_SECONDS for end in accumulate(segment.seconds for segment in side)]
    own_part = parts[side.index(segments[index])]
    return (
        segments[max(0, index - _NEIGHBOUR_COUNT) : index + _NEIGHBOUR_COUNT + 1],
        [segment for segment, part in zip(side, parts, strict=True) if part == own_part],
    )


def join_segments(segments: Iterable[Floats]) -> Floats:
    """Concatenate `segments`, each faded and followed by a pause."""
    return np.concatenate([np.pad(apply_fades(segment), (0, _PAUSE_SAMPLES)) for segment in segments])


def read_clip(clip: Clip) -> Floats:
    """Return the waveform that annotators judge. Raise `AudioError` if it is unreadable."""
    wave = read_trial(clip.trial)
    return match_conditions(wave, read_trial(clip.reference)) if clip.reference else wave


def read_turns(clip: Clip) -> Floats:
    """Return `clip.turns`, with a beep before and after the clip."""
    waves = _read_context(clip, clip.turns)
    index = [segment.content_key for segment in clip.turns].index(clip.trial.content_key)
    return join_segments([*waves[:index], _BEEP, waves[index], _BEEP, *waves[index + 1 :]])


def read_side(clip: Clip) -> Floats:
    return join_segments(_read_context(clip, clip.side))


def _read_context(clip: Clip, segments: Sequence[Trial]) -> list[Floats]:
    if clip.reference:
        return [read_clip(clip)]
    return [np.zeros(0) if isinstance(wave, AudioError) else wave for wave in iter_waveforms(segments)]
