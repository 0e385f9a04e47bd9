"""The full heatmap, with each class's attribution and the model's prediction. Annotators get one without either."""

import math
from functools import cache

import numpy as np
from PIL import ImageColor

from curator.explain.evidence import ClassAttribution, compute_class_attribution
from curator.explain.raster import Box, Canvas, Palette, convert_to_pixels, look_up_pairs
from curator.explain.values import Explanation
from curator.types import BONAFIDE, SAMPLE_RATE, Floats, Ints

# Okabe and Ito's vermilion and blue, which differ under every common colour blindness. The lines differ too.
CLASS_COLORS = ("#D55E00", "#0072B2")
CLASS_TITLES = ("spoof", "bona fide")
NYQUIST_KHZ = SAMPLE_RATE / 2000
_TEXT_COLOR, _NOTE_COLOR, _FRAME_COLOR = "#111111", "#555555", "#999999"
_TITLE_SIZE, _TEXT_SIZE = 20, 14
_RANGE_DB = 70  # the spectrogram's displayed dynamic range, usual for speech
_MAX_TIME_TICKS = 9
_TICK_LENGTH = 5
# The layout in pixels.
_WIDTH, _HEIGHT = 1100, 700
_LEFT, _PLOT_WIDTH, _SIDE_LEFT, _SIDE_WIDTH, _MAP_HEIGHT = 56, 850, 922, 160, 127
_WAVE_BOX, _TEMPORAL_BOX = (_LEFT, 59, _PLOT_WIDTH, 51), (_LEFT, 583, _PLOT_WIDTH, 71)
_SPECTROGRAM_BOX, *_CLASS_BOXES = ((_LEFT, top, _PLOT_WIDTH, _MAP_HEIGHT) for top in (133, 283, 433))
_SPECTRAL_BOXES = [(_SIDE_LEFT, box[1], _SIDE_WIDTH, _MAP_HEIGHT) for box in _CLASS_BOXES]


def normalize_spectrogram(explanation: Explanation) -> Floats:
    """Return the log power, scaled so that the top `_RANGE_DB` span 0 to 1."""
    decibels = explanation.log_power * (10 / math.log(10))
    return ((decibels - decibels.max()) / _RANGE_DB + 1).clip(0, 1)


def compute_color_scale(attribution: ClassAttribution) -> float:
    """Return the attribution at which color saturates. Both classes share it, so that they can be compared."""
    return float(np.quantile(attribution.maps[:, ::2, ::2], 0.998)) or float(attribution.maps.max()) or 1.0


def _blend_colors(color: str, strengths: Floats, levels: Floats) -> Floats:
    """Return (strengths, levels, 3): `color`, darker with attribution, over a faint spectrogram."""
    strength, background = strengths[:, None, None], 255 * (1 - 0.22 * levels[None, :, None])
    opacity = (1.35 * strength).clip(0, 1)
    rgb = np.array(ImageColor.getrgb(color)) * (1 - 1.2 * (strength - 0.7).clip(0))
    return background * (1 - opacity) + rgb * opacity


@cache
def _build_palette() -> tuple[Palette, list[Ints]]:
    """Return the palette, and each class's table from (attribution, level) to an index into it."""
    colors: list[Floats] = [np.linspace((0, 0, 0), (255, 255, 255), 52)]
    for color in CLASS_COLORS:  # 102 entries each: the spectrogram shows only through weak attribution
        colors.append(_blend_colors(color, np.linspace(0.03, 0.3, 9), np.linspace(0, 1, 6)))
        colors.append(_blend_colors(color, np.linspace(0.34, 0.66, 9), np.linspace(0, 1, 4)))
        colors.append(_blend_colors(color, np.linspace(0.7, 1, 12), np.zeros(1)))
    palette = Palette(np.concatenate([entries.reshape(-1, 3) for entries in colors]), "white")
    blends = (_blend_colors(color, np.linspace(0, 1, 256), np.linspace(0, 1, 32)) for color in CLASS_COLORS)
    return palette, [palette.find_nearest(blend).repeat(256 // 32, 1) for blend in blends]


def _draw_frame(canvas: Canvas, box: Box, title: str, color: str = _TEXT_COLOR) -> None:
    left, top, width, height = box
    canvas.fill_box((left - 1, top - 1, width + 2, height + 2), _FRAME_COLOR)
    canvas.fill_box(box, "white")
    canvas.draw_text((left, top - 5), title, color, _TEXT_SIZE, "ls")


def _draw_frequency_axis(canvas: Canvas, box: Box, *, has_labels: bool) -> None:
    left, top, _, height = box
    for kilohertz in range(0, int(NYQUIST_KHZ) + 1, 2):
        y = top + round((height + 1) * (1 - kilohertz / NYQUIST_KHZ)) - 1
        canvas.fill_box((left - 1 - _TICK_LENGTH, y, _TICK_LENGTH, 1), _TEXT_COLOR)
        if has_labels:
            label = f"{kilohertz} kHz" if kilohertz else "0"
            canvas.draw_text((left - 2 * _TICK_LENGTH, y), label, _TEXT_COLOR, _TEXT_SIZE - 1, "rm")


@cache
def _draw_template() -> Ints:
    """Return the pixels of the frames and labels, which are the same for every clip."""
    canvas = Canvas(np.zeros((_HEIGHT, _WIDTH), np.uint8), _build_palette()[0])
    canvas.fill_box((0, 0, _WIDTH, _HEIGHT), "white")
    _draw_frame(canvas, _WAVE_BOX, "Waveform")
    _draw_frame(canvas, _SPECTROGRAM_BOX, "Spectrogram")
    _draw_frequency_axis(canvas, _SPECTROGRAM_BOX, has_labels=True)
    _draw_frame(canvas, _TEMPORAL_BOX, "Average evidence over time")
    for index, (title, color) in enumerate(zip(CLASS_TITLES, CLASS_COLORS, strict=True)):
        _draw_frame(canvas, _CLASS_BOXES[index], f"Evidence for {title} (darker is stronger)", color)
        _draw_frame(canvas, _SPECTRAL_BOXES[index], "Average by frequency")
        _draw_frequency_axis(canvas, _CLASS_BOXES[index], has_labels=True)
        _draw_frequency_axis(canvas, _SPECTRAL_BOXES[index], has_labels=False)
        y = _TEMPORAL_BOX[1] + 20 * (index + 1)
        canvas.draw_curve(
            (_SIDE_LEFT, y - 3, 33, 6), np.array([0.0, 1.0]), np.full(2, 0.5), color, is_dashed=index == BONAFIDE
        )
        canvas.draw_text((_SIDE_LEFT + 42, y), f"for {title}", _TEXT_COLOR, _TEXT_SIZE)
    canvas.draw_text((_LEFT + _PLOT_WIDTH / 2, _HEIGHT - 9), "Time (s)", _TEXT_COLOR, _TEXT_SIZE, "ms")
    return canvas.pixels


def _draw_waveform(canvas: Canvas, wave: Floats) -> None:
    region = canvas.get_region(_WAVE_BOX)
    starts = np.linspace(0, len(wave), _PLOT_WIDTH, endpoint=False).astype(int)
    scale, offsets = len(region) / (2.1 * np.abs(wave).max() + 1e-9), len(region) // 2 - np.arange(len(region))[:, None]
    low, high = ((scale * extreme.reduceat(wave, starts)).round() for extreme in (np.minimum, np.maximum))
    region[(low <= offsets) & (offsets <= high)] = canvas.palette.get_ramp(_NOTE_COLOR)[-1]


def _draw_maps(canvas: Canvas, explanation: Explanation, attribution: ClassAttribution) -> None:
    levels = convert_to_pixels(normalize_spectrogram(explanation), _PLOT_WIDTH, _MAP_HEIGHT)
    canvas.get_region(_SPECTROGRAM_BOX)[:] = canvas.palette.get_ramp("black").take(levels)
    maps = attribution.maps / compute_color_scale(attribution)
    for box, table, class_map in zip(_CLASS_BOXES, _build_palette()[1], maps, strict=True):
        canvas.get_region(box)[:] = look_up_pairs(table, convert_to_pixels(class_map, _PLOT_WIDTH, _MAP_HEIGHT), levels)


def _draw_profiles(canvas: Canvas, attribution: ClassAttribution) -> None:
    temporal, spectral = (
        profile / (1.05 * profile.max() + 1e-20)
        for profile in (attribution.temporal_profile, attribution.spectral_profile)
    )
    times, frequencies = np.linspace(0, 1, temporal.shape[1]), np.linspace(0, 1, spectral.shape[1])
    for index, color in enumerate(CLASS_COLORS):
        canvas.draw_curve(_TEMPORAL_BOX, times, temporal[index], color, is_dashed=index == BONAFIDE)
        canvas.draw_curve(_SPECTRAL_BOXES[index], spectral[index], frequencies, color, is_dashed=index == BONAFIDE)


def _draw_time_axis(canvas: Canvas, seconds: float) -> None:
    decade = 10.0 ** math.floor(math.log10(seconds / _MAX_TIME_TICKS))
    step = next(factor * decade for factor in (1, 2, 5, 10) if factor * decade * _MAX_TIME_TICKS >= seconds)
    top = _TEMPORAL_BOX[1] + _TEMPORAL_BOX[3] + 1
    for tick in step * np.arange(int(seconds / step) + 1):
        x = _LEFT - 1 + round((_PLOT_WIDTH + 1) * tick / seconds)
        canvas.fill_box((x, top, 1, _TICK_LENGTH), _TEXT_COLOR)
        canvas.draw_text((x, top + 18), f"{tick:g}", _TEXT_COLOR, _TEXT_SIZE, "ms")


def format_prediction(score: float, threshold: float = 0.0) -> str:
    threshold_text = f", threshold {threshold:+.2f}" if threshold else ""
    return f"The model leans {CLASS_TITLES[score > threshold]} (score {score:+.2f}{threshold_text})"


def draw_heatmap(explanation: Explanation, attribution: ClassAttribution | None = None, note: str = "") -> bytes:
    """Return a PNG of the waveform, the spectrogram, each class's attribution, and its averages."""
    attribution = attribution or compute_class_attribution(explanation)
    canvas = Canvas(_draw_template().copy(), _build_palette()[0])
    _draw_waveform(canvas, explanation.wave)
    _draw_maps(canvas, explanation, attribution)
    _draw_profiles(canvas, attribution)
    _draw_time_axis(canvas, len(explanation.wave) / SAMPLE_RATE)
    title = format_prediction(explanation.score, explanation.threshold) + note
    canvas.draw_text((_LEFT, 25), title, _TEXT_COLOR, _TITLE_SIZE, "ls")
    baseline = f"Evidence is relative to a flat hiss, which scores {explanation.background_score:+.1f}"
    canvas.draw_text((_SIDE_LEFT + _SIDE_WIDTH, 25), baseline, _NOTE_COLOR, _TEXT_SIZE - 1, "rs")
    return canvas.encode_png()
