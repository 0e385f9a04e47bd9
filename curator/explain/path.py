"""Integrated gradients (Sundararajan et al., 2017): what `shap.GradientExplainer` estimates by random draws."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from curator.explain.view import compute_batch_size
from curator.models.base import SpectralView
from curator.types import Floats

_TOLERANCE = 0.04  # refinement stops when the values sum to within this fraction of the score difference; a heuristic
_MAX_EXTRA_STEPS = 16  # a resource limit on refinement
_MAX_REWEIGHTING = 0.2  # the largest relative change of a step's weight, so that a poor integral shows in the sum


class _Step(NamedTuple):
    position: float
    """From 0 at the background to 1 at the clip."""
    score: float
    slope: float
    contributions: Tensor
    """(frames, bins): each point's contribution to `slope`."""


def compute_calibrated_sum(terms: Tensor, total: float) -> Tensor:
    """Sum `terms` with the smallest change of weights that gives the known `total` (Deville & Sarndal, 1992)."""
    sums = terms.sum((1, 2))
    shifts = (total - sums.sum()) * sums / sums.square().sum().clamp(min=torch.finfo().tiny)
    return ((1 + shifts.clamp(-_MAX_REWEIGHTING, _MAX_REWEIGHTING))[:, None, None] * terms).sum(0)


def _evaluate_path(view: SpectralView, background: Tensor, positions: Floats) -> Iterator[_Step]:
    difference = view.log_power - background
    for batch in torch.from_numpy(positions).split(compute_batch_size(view)):
        points = (background + batch.to(background)[:, None, None] * difference).requires_grad_()
        scores = view.compute_score(points)
        contributions = torch.autograd.grad(scores.sum(), points)[0] * difference
        yield from map(_Step, batch.tolist(), scores.tolist(), contributions.sum((1, 2)).tolist(), contributions)


def compute_integrated_gradients(
    view: SpectralView, background: Tensor, *, steps: int, start: float, end: float
) -> Tensor:
    """Integrate by the midpoint rule, from the background's score `start` to the clip's score `end`.

    A CM's score often changes within a short interval of the path. If calibrated weights do not make the values sum
    to `end - start`, extra steps go to the interval where the slopes predict the score's change worst.
    """
    path_steps, total = list(_evaluate_path(view, background, (np.arange(steps) + 0.5) / steps)), end - start
    while True:
        positions, scores, slopes = np.array([step[:3] for step in path_steps]).T
        widths = np.diff(np.r_[0, (positions[1:] + positions[:-1]) / 2, 1]).tolist()
        terms = torch.stack([width * step.contributions for width, step in zip(widths, path_steps, strict=True)])
        values = compute_calibrated_sum(terms, total)
        needs_refinement = abs(float(values.sum()) - total) > _TOLERANCE * abs(total)
        if not needs_refinement or len(path_steps) == steps + _MAX_EXTRA_STEPS:
            return values
        knots = np.r_[0, positions, 1]
        mean_slopes = (np.r_[slopes[0], slopes] + np.r_[slopes, slopes[-1]]) / 2
        errors = np.diff(knots) * mean_slopes - np.diff(np.r_[start, scores, end])
        index = int((errors * np.sign(errors.sum())).argmax())
        path_steps[index:index] = _evaluate_path(view, background, knots[index : index + 2].mean(keepdims=True))
