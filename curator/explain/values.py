"""SHAP values of a CM's score over a clip's log-power spectrogram."""

import importlib
import threading
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from curator import explain
from curator.config import ExplainConfig
from curator.explain.path import compute_integrated_gradients
from curator.explain.probe_path import can_integrate_in_one_pass, compute_probe_integrated_gradients
from curator.explain.view import compute_background, compute_batch_size, compute_part_count, create_view
from curator.models.base import Countermeasure, SpectralView
from curator.models.hardware import use_mixed_precision
from curator.types import SAMPLE_RATE, Floats

_gpu_lock = threading.Lock()  # a GPU computes one heatmap at a time, so only one thread should allocate its memory


@dataclass(frozen=True)
class Explanation:
    wave: Floats
    log_power: Floats
    """(frames, bins)."""
    values: Floats
    """(frames, bins). Positive is evidence for bona fide, negative for spoof."""
    frame_seconds: float
    score: float
    background_score: float
    threshold: float = 0.0
    """The model accepts scores above this as bona fide."""

    @property
    def score_difference(self) -> float:
        """The expected sum of `values`."""
        return self.score - self.background_score

    @property
    def sum_error(self) -> float:
        return abs(float(self.values.sum()) - self.score_difference) / max(abs(self.score_difference), 1e-9)


def check_explainer_installed(model: Countermeasure, settings: ExplainConfig) -> None:
    """Raise if `explain_wave` would need the `shap` extra and it is missing. Call it before any slow work."""
    if settings.method != "path" or not model.has_gradients:
        importlib.import_module("curator.explain.shap_methods")


def explain_wave(model: Countermeasure, wave: Floats, settings: ExplainConfig) -> Explanation:
    with nullcontext() if model.device.type == "cpu" else _gpu_lock, torch.enable_grad():
        view = create_view(model, wave)
        background = compute_background(view)
        part_count = compute_part_count(model, wave) if model.has_gradients and settings.method != "masking" else 1
        if part_count == 1:
            values, (start, end) = _compute_values(model, view, background, settings)
        else:
            hop = round(view.frame_seconds * SAMPLE_RATE)
            values = _compute_values_in_parts(model, wave, background, hop, part_count, settings)
            start, end = _compute_endpoint_scores(view, background)
        log_power = view.log_power.cpu().numpy()
    return Explanation(wave, log_power, values.astype(np.float32), view.frame_seconds, end, start, model.threshold)


@torch.no_grad()
def _compute_endpoint_scores(view: SpectralView, background: Tensor) -> list[float]:
    """Return the background's score, then the clip's."""
    batches = torch.stack([background, view.log_power]).split(compute_batch_size(view))
    return torch.cat([view.compute_score(batch) for batch in batches]).tolist()


def _compute_values(
    model: Countermeasure, view: SpectralView, background: Tensor, settings: ExplainConfig
) -> tuple[Floats, list[float]]:
    """Return the SHAP values, and the scores of the background and the clip."""
    if settings.method == "masking" or not model.has_gradients:
        values = explain.shap_methods.compute_masking_values(view, background)
    elif settings.method == "gradient":
        values = explain.shap_methods.compute_expected_gradients(view, background, settings.steps)
    else:
        return _integrate_gradients(model, view, background, settings.steps)
    return values, _compute_endpoint_scores(view, background)


def _integrate_gradients(
    model: Countermeasure, view: SpectralView, background: Tensor, steps: int
) -> tuple[Floats, list[float]]:
    if model.has_frozen_features and can_integrate_in_one_pass(view, steps):
        values, (start, end) = compute_probe_integrated_gradients(model, view, background, steps)
    else:
        start, end = _compute_endpoint_scores(view, background)
        with use_mixed_precision(model.device, enabled=model.supports_bfloat16):
            values = compute_integrated_gradients(view, background, steps=steps, start=start, end=end)
    return values.cpu().numpy(), [start, end]


def _compute_values_in_parts(
    model: Countermeasure, wave: Floats, background: Tensor, hop: int, part_count: int, settings: ExplainConfig
) -> Floats:
    """Explain each part as a clip, weighted by its length. This is exact for a CM that averages over time."""
    part_values = []
    for start_frame, end_frame in pairwise(np.linspace(0, len(background), part_count + 1).astype(int)):
        part_view = create_view(model, wave[start_frame * hop : end_frame * hop])
        values = _compute_values(model, part_view, background[:1].expand_as(part_view.log_power), settings)[0]
        part_values.append(values[: end_frame - start_frame] / part_count)
    return np.concatenate(part_values)
