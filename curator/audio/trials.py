"""Reading the audio of registered trials, and verifying that it has not changed since registration."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

from curator.audio import locations
from curator.audio.decode import open_audio
from curator.errors import AudioError
from curator.types import Floats, Span, Trial

T = TypeVar("T")
_MAX_TRIALS_PER_READ = 64  # waveforms of one recording that are in memory at once


def verify_file(location: str, stamp: str, digest: str) -> str:
    """Return the file's current stamp. Raise `AudioError` if it is missing or its bytes no longer match `digest`."""
    current_stamp = locations.read_stamp(location)
    if current_stamp is None:
        raise AudioError("missing", "no such file; if it has moved, run `curator relink DIRECTORY`")
    if digest and current_stamp != stamp:
        with locations.open_location(location) as file:
            if locations.compute_digest(file) != digest:
                raise AudioError("changed", "the file differs from the one that was added; add it again")
    return current_stamp


def iter_waveforms(trials: Sequence[Trial]) -> Iterator[Floats | AudioError]:
    """Yield each trial's waveform or error. Consecutive trials of one recording are decoded together."""
    for _, group in groupby(trials, key=lambda trial: trial.span.location):
        recording = list(group)
        for start in range(0, len(recording), _MAX_TRIALS_PER_READ):
            yield from _read_recording(recording[start : start + _MAX_TRIALS_PER_READ])


def _read_recording(trials: Sequence[Trial]) -> list[Floats | AudioError]:
    """After an error, the trials that were decoded before it keep their waveforms."""
    waves: dict[Span, Floats] = {}
    try:
        verify_file(trials[0].span.location, trials[0].stamp, trials[0].digest)
        with open_audio(trials[0].span.location) as decoder:
            waves.update(decoder.iter_spans(trial.span for trial in trials))
    except AudioError as error:
        return [waves.get(trial.span, error) for trial in trials]
    return [waves[trial.span] for trial in trials]


def read_batch(trials: Sequence[Trial]) -> list[tuple[Trial, Floats | AudioError]]:
    return list(zip(trials, iter_waveforms(trials), strict=True))


def measure_readable(measure: Callable[[Floats], T], trials: Sequence[Trial]) -> list[tuple[Trial, T]]:
    return [(trial, measure(wave)) for trial, wave in read_batch(trials) if not isinstance(wave, AudioError)]


def read_trial(trial: Trial) -> Floats:
    (wave,) = iter_waveforms([trial])
    if isinstance(wave, AudioError):
        raise AudioError(wave.kind, f"{trial.name} ({trial.span.location}): {wave.detail}")
    return wave
