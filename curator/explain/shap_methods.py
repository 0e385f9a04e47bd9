"""The `shap` package's own explainers (Lundberg & Lee, 2017), applied to a spectral view."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from curator.explain.view import compute_batch_size
from curator.extras import require_extra
from curator.models.base import SpectralView
from curator.types import Floats

with require_extra("shap", "Explaining sub-bands, a model without gradients, or with a method other than `path`"):
    import shap

BAND_COUNT = 8  # sub-bands of 1 kHz, few enough to evaluate all 256 coalitions
_MAX_INTERVALS = 12  # time cells of the masking grid; a resource limit
_MIN_INTERVAL_SECONDS = 0.25  # the shortest time cell: about a syllable
_PERMUTATION_COUNT = 2  # for masking; a resource limit
_DRAWS_PER_STEP = 25  # random positions converge far more slowly than evenly spaced ones
_global_rng_lock = threading.Lock()


@contextmanager
def _isolate_global_rng() -> Iterator[None]:
    """Lock NumPy's global generator, which shap draws from, and restore its state afterwards."""
    with _global_rng_lock:
        state = np.random.get_state()
        try:
            yield
        finally:
            np.random.set_state(state)


class _ScoreModule(nn.Module):
    def __init__(self, view: SpectralView) -> None:
        super().__init__()
        self.view = view

    def forward(self, log_power: Tensor) -> Tensor:
        return self.view.compute_score(log_power)[:, None]


def compute_expected_gradients(view: SpectralView, background: Tensor, steps: int) -> Floats:
    """Return expected gradients (Erion et al., 2021), drawn in groups: the explainer keeps all draws in memory."""
    explainer = shap.GradientExplainer(_ScoreModule(view), background[None], batch_size=compute_batch_size(view))
    total = np.zeros(view.log_power.shape)
    for seed in range(steps):
        with _isolate_global_rng():
            values = explainer.shap_values(view.log_power[None], nsamples=_DRAWS_PER_STEP, rseed=seed)
        total += np.reshape(values, total.shape)
    return total / steps


def _compute_cell_indices(view: SpectralView, interval_count: int) -> Tensor:
    """Return (frames, bins): the index of each point's cell."""
    frames, bins = view.log_power.shape
    intervals, bands = torch.arange(frames) * interval_count // frames, torch.arange(bins) * BAND_COUNT // bins
    return intervals[:, None] * BAND_COUNT + bands


def _make_masked_scorer(view: SpectralView, background: Tensor, cells: Tensor) -> Callable[[Floats], Floats]:
    """Return a function that scores coalitions of `cells`, with `background` in the absent cells."""

    @torch.no_grad()
    def score_coalitions(coalitions: Floats) -> Floats:
        masks = torch.from_numpy(coalitions > 0.5).split(compute_batch_size(view))
        batches = (torch.where(mask[:, cells].to(background.device), view.log_power, background) for mask in masks)
        return torch.cat([view.compute_score(batch) for batch in batches]).double().cpu().numpy()

    return score_coalitions


def compute_masking_values(view: SpectralView, background: Tensor) -> Floats:
    """Return Shapley values of a coarse grid of cells, spread evenly within each. Needs no gradients."""
    seconds = len(view.log_power) * view.frame_seconds
    cells = _compute_cell_indices(view, min(_MAX_INTERVALS, max(1, int(seconds / _MIN_INTERVAL_SECONDS))))
    cell_count, scorer = int(cells.max()) + 1, _make_masked_scorer(view, background, cells)
    evaluation_count = _PERMUTATION_COUNT * (2 * cell_count + 1)
    with _isolate_global_rng():
        explainer = shap.PermutationExplainer(scorer, np.zeros((1, cell_count)), seed=0)
        values = explainer(np.ones((1, cell_count)), max_evals=evaluation_count, silent=True).values[0]
    return (values / np.bincount(cells.flatten()))[cells]


def compute_band_values(view: SpectralView, background: Tensor) -> Floats:
    """Return exact Shapley values of `BAND_COUNT` equal sub-bands, from all their coalitions."""
    scorer = _make_masked_scorer(view, background, _compute_cell_indices(view, 1))
    explainer = shap.KernelExplainer(scorer, np.zeros((1, BAND_COUNT)))
    return explainer.shap_values(np.ones(BAND_COUNT), nsamples=2**BAND_COUNT, l1_reg=False, silent=True)
