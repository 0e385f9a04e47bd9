"""Acoustic duplicate detection: fingerprints find candidate pairs, and a waveform comparison confirms them.

A fingerprint describes the spectrogram around each onset, so it does not depend on where a clip was cut. Matches
vote for a time offset, as in Wang 2003, "An industrial-strength audio search algorithm". That also matches a vocoded
copy or a similar reading of the same sentence, but their phase differs, whereas a codec preserves the original's.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from curator.types import SAMPLE_RATE, Floats, Ints

VERSION = 1
"""Part of the cache keys. Increment it when a fingerprint or the result of `is_same_recording` changes."""

_FRAME_SAMPLES = 512  # 32 ms analysis window, conventional for speech
_HOP_SAMPLES = SAMPLE_RATE // 100  # 10 ms, conventional for speech
_WINDOW = np.hanning(_FRAME_SAMPLES).astype(np.float32)
_MIN_HZ = 150  # lower edge of the telephone band, so that a band-limited copy still matches
_MAX_HZ = 3400  # upper edge of the telephone band
_BINS = slice(_MIN_HZ * _FRAME_SAMPLES // SAMPLE_RATE + 1, _MAX_HZ * _FRAME_SAMPLES // SAMPLE_RATE + 1)
_BAND_STARTS_HZ = np.geomspace(700, 3800, 25)[:-1] - 400  # approximately mel-spaced, from 300 Hz
_BAND_STARTS = ((_BAND_STARTS_HZ - _MIN_HZ) * _FRAME_SAMPLES // SAMPLE_RATE).astype(int)
_EPSILON = 1e-9

# Heuristics that define a fingerprint.
_MAX_ONSETS = 64  # per clip; fixes the size of a fingerprint
_FRAMES_BEFORE = 16  # frames described before an onset
_FRAMES_AFTER = 32  # frames described after an onset
_MIN_ONSET_GAP = 8  # frames between two onsets
_RISE_FRAMES = 4  # an onset compares the mean levels of two consecutive 40 ms windows
_MIN_RISE = 0.25  # log-power difference between those windows, about 1 dB
_POWER_FLOOR = 0.1  # fraction of a band's mean power; low-rate codecs discard what lies below
_DCT_TERMS = 8  # along each of time and frequency

# Tuned on dev clips through 15 codecs and 5 vocoders; benchmarks/exploring.py measures them on other clips.
_MIN_SIMILARITY = 0.6  # cosine similarity above which two onsets match
_OFFSET_FRAMES = 4  # width of a time-offset bin
_ONSET_PENALTY = 0.03  # subtracted from a pair's score for each onset in the overlap
_MIN_MATCH_SCORE = 0.2  # score above which a pair is a candidate
_COHERENCE_BIN_COUNT = 32  # number of highest-power frequency bins whose phase is compared
_SATURATION = 0.3  # fraction of a bin's mean power above which frames weigh equally, so that no vowel dominates
_MIN_COHERENCE = 0.45  # phase coherence required of a duplicate
_CHANCE_DEVIATIONS = 3.0  # standard deviations by which coherence must also exceed chance
_MAX_COHERENCE_DEFICIT = 0.2  # phase coherence further below the level correlation indicates estimated phase
_INTACT_PHASE_COHERENCE = 0.92  # coherence above which the phase counts as copied
_MIN_SHARPNESS_RATIO = 0.83  # a lower ratio of temporal sharpness indicates blurring by a vocoder


class Fingerprint(NamedTuple):
    """The fingerprint of one clip, or several stacked. Clips with few onsets are padded with zeros."""

    frames: Ints
    """(onsets,): the frame index of each onset."""
    patches: Ints
    """(onsets, terms): DCT coefficients as int8."""


def _compute_spectrogram(wave: Floats) -> NDArray[np.complexfloating]:
    padded = np.pad(wave.astype(np.float32), _FRAME_SAMPLES // 2)
    return np.fft.rfft(sliding_window_view(padded, _FRAME_SAMPLES)[::_HOP_SAMPLES] * _WINDOW, norm="ortho")[:, _BINS]


def _build_dct_basis(length: int, first_order: int) -> Floats:
    """Return DCT basis rows, with higher orders scaled up to equalize their variance in speech."""
    orders = np.arange(first_order, first_order + _DCT_TERMS)[:, None]
    rows = np.cos(np.pi * orders * (np.arange(length) + 0.5) / length)
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True) * (1 + orders) ** 0.8).astype(np.float32)


_BAND_BASIS = _build_dct_basis(len(_BAND_STARTS), first_order=0)
# The DC term is omitted, which makes a fingerprint invariant to any fixed gain or filter.
_TIME_BASIS = _build_dct_basis(_FRAMES_BEFORE + _FRAMES_AFTER, first_order=1)


def compute_fingerprint(wave: Floats) -> Fingerprint:
    bands = np.add.reduceat(np.abs(_compute_spectrogram(wave)) ** 2, _BAND_STARTS, axis=1)
    bands = np.pad(bands / (bands.max() or 1), ((_FRAMES_BEFORE, _FRAMES_AFTER), (0, 0)))
    onsets = _detect_onsets(bands)
    windows = sliding_window_view(bands, _FRAMES_BEFORE + _FRAMES_AFTER, axis=0)[onsets]
    levels = np.log(windows + _POWER_FLOOR * windows.mean(2, keepdims=True) + _EPSILON)
    patches = (_BAND_BASIS @ levels @ _TIME_BASIS.T).reshape(len(onsets), _DCT_TERMS**2)
    fingerprint = Fingerprint(np.zeros(_MAX_ONSETS, np.int16), np.zeros((_MAX_ONSETS, _DCT_TERMS**2), np.int8))
    fingerprint.frames[: len(onsets)] = onsets
    fingerprint.patches[: len(onsets)] = np.round(127 * patches / (np.abs(patches).max(1, keepdims=True) + _EPSILON))
    return fingerprint


def _detect_onsets(padded_bands: Floats) -> Ints:
    level = np.log(padded_bands + _POWER_FLOOR * padded_bands.mean(0) + _EPSILON).mean(1)
    kernel = np.repeat([1, -1], _RISE_FRAMES) / _RISE_FRAMES
    rise = np.convolve(level, kernel, "same")[_FRAMES_BEFORE:-_FRAMES_AFTER]
    local_max = sliding_window_view(np.pad(rise, _MIN_ONSET_GAP), 2 * _MIN_ONSET_GAP + 1).max(1)
    peaks = np.flatnonzero((rise == local_max) & (rise > _MIN_RISE))
    return peaks[np.argsort(-rise[peaks], kind="stable")[:_MAX_ONSETS]]


class OnsetIndex:
    """The onsets of stacked fingerprints, normalized for similarity search."""

    def __init__(self, fingerprints: Fingerprint) -> None:
        is_present = fingerprints.patches.any(2)
        patches = fingerprints.patches[is_present].astype(np.float32)
        self.directions = patches / np.linalg.norm(patches, axis=1, keepdims=True)
        self.clip_indices = np.nonzero(is_present)[0]
        self.onset_frames = fingerprints.frames[is_present].astype(int)
        self.frames_by_clip = np.where(is_present, fingerprints.frames, np.nan)
        self.last_frame_by_clip = fingerprints.frames.max(1)

    def find_matches(self, other: "OnsetIndex") -> list[tuple[int, int, float]]:
        """Return (clip index, index in `other`, score) for each time offset at which the onsets of two clips match."""
        similarity = self.directions @ other.directions.T
        rows, columns = np.divmod(np.flatnonzero(similarity > _MIN_SIMILARITY), similarity.shape[1])
        # Each match votes for two adjacent offset bins, since coding moves an onset by a frame or two.
        offsets = (self.onset_frames[rows] - other.onset_frames[columns]) // _OFFSET_FRAMES
        min_offset = offsets.min(initial=0)
        shape = len(self.last_frame_by_clip), len(other.last_frame_by_clip), offsets.max(initial=0) + 2 - min_offset
        keys = np.ravel_multi_index((self.clip_indices[rows], other.clip_indices[columns], offsets - min_offset), shape)
        candidates, inverse = np.unique(np.concatenate([keys, keys + 1]), return_inverse=True)
        votes = np.bincount(inverse, np.tile(similarity[rows, columns] - _MIN_SIMILARITY, 2))
        has_votes = votes > _MIN_MATCH_SCORE
        clips, other_clips, offset_bins = np.unravel_index(candidates[has_votes], shape)
        # In a copy most onsets in the overlap match; by chance, only one or two do.
        shifted = self.frames_by_clip[clips] - _OFFSET_FRAMES * (offset_bins + min_offset)[:, None]
        overlap_counts = ((shifted >= 0) & (shifted <= other.last_frame_by_clip[other_clips, None])).sum(1)
        scores = votes[has_votes] - _ONSET_PENALTY * overlap_counts
        mask = scores > _MIN_MATCH_SCORE
        return list(zip(clips[mask].tolist(), other_clips[mask].tolist(), scores[mask].tolist(), strict=True))


def _align_waveforms(first: Floats, second: Floats) -> tuple[Floats, Floats]:
    """Return the overlapping parts, aligned by generalised cross-correlation (Knapp and Carter 1976)."""
    size = 1 << (len(first) + len(second)).bit_length()
    cross = np.fft.rfft(first, size, norm="ortho") * np.fft.rfft(second, size, norm="ortho").conj()
    cross = cross[: size * _MAX_HZ // SAMPLE_RATE]
    cross[: size * _MIN_HZ // SAMPLE_RATE] = 0
    half_whitened = cross / np.sqrt(np.abs(cross) + _EPSILON**2)
    lag = int(np.abs(np.fft.irfft(half_whitened, size, norm="ortho")).argmax())
    first, second = (first[lag:], second) if lag < len(first) else (first, second[size - lag :])
    return first[: len(second)], second[: len(first)]


def is_same_recording(clip: Floats, original: Floats) -> bool:
    """Return whether the clips are the same recording where they overlap, regardless of gain, filtering and coding."""
    waves = _align_waveforms(clip, original)
    spectra = np.stack([_compute_spectrogram(wave / (np.abs(wave).max(initial=0) or 1)) for wave in waves])
    power = (np.abs(spectra) ** 2).mean(1, keepdims=True)
    top_bins = np.argsort(-power[0, 0] * power[1, 0])[:_COHERENCE_BIN_COUNT]
    spectra = spectra[..., top_bins] / np.sqrt(power[..., top_bins] + _EPSILON**2)
    floored = np.abs(spectra) ** 2 + _SATURATION
    phases = spectra / np.sqrt(floored)
    active_frames = np.sqrt((np.abs(phases) ** 2).sum(1).prod(0)) + _EPSILON
    coherence = (np.abs((phases[0] * phases[1].conj()).sum(0)) / active_frames).mean()
    chance_level = _CHANCE_DEVIATIONS / np.sqrt(active_frames.mean())
    return bool(coherence > max(_MIN_COHERENCE, chance_level)) and not _is_resynthesis(np.log(floored), coherence)


def _is_resynthesis(levels: Floats, coherence: float) -> bool:
    """Detect a vocoder: it degrades either the phase or the levels, whereas a codec degrades both equally."""
    changes = np.diff(levels[:, ::2], 2, axis=1).reshape(2, -1)
    clip_sharpness, original_sharpness = np.linalg.norm(changes, axis=1) + _EPSILON
    level_correlation = changes[0] @ changes[1] / (clip_sharpness * original_sharpness)
    has_estimated_phase = coherence < level_correlation - _MAX_COHERENCE_DEFICIT  # as in Griffin-Lim
    # A vocoder that copies the phase blurs the levels. A sharper clip is more often just clipped or compressed.
    is_blurred = clip_sharpness < _MIN_SHARPNESS_RATIO * original_sharpness
    is_sharper = original_sharpness < _MIN_SHARPNESS_RATIO * clip_sharpness
    return bool(has_estimated_phase or is_blurred or (is_sharper and coherence > _INTACT_PHASE_COHERENCE))
