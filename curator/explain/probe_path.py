"""Integrated gradients for a head on frozen features, with a separate step count for each source.

The head is cheap, and causes most of the score's curvature. The sources are costly, and vary smoothly along the
path. So each source runs at a few Gauss-Legendre nodes, its features and their gradients are interpolated by
polynomials, and the head is integrated finely.
"""

import math

import numpy as np
import torch
from numpy.polynomial.legendre import legvander
from torch import Tensor

from curator.explain.path import compute_calibrated_sum
from curator.models.base import Countermeasure, Outputs, SpectralView, compute_score
from curator.models.hardware import use_mixed_precision
from curator.types import Floats

_HEAD_NODE_COUNT = 24  # quadrature nodes for the head; a heuristic
_MAX_FRAMES_IN_MEMORY = 4400  # such as 4 steps on 11 s; a limit of about 700 MB


def _compute_gauss_legendre_rule(count: int) -> tuple[Floats, Floats]:
    """Return the nodes and weights on the interval from 0 to 1."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def _interpolate_rows(nodes: Floats, rows: Tensor, positions: Floats) -> Tensor:
    """Evaluate at `positions` the polynomial that passes through `rows` at `nodes`."""
    at_nodes, at_positions = (legvander(2 * points - 1, len(nodes) - 1) for points in (nodes, positions))
    basis = np.linalg.solve(at_nodes.T, at_positions.T).T
    return torch.from_numpy(basis).to(rows) @ rows


def can_integrate_in_one_pass(view: SpectralView, steps: int) -> bool:
    """Each step's gradient needs the features of all the others, so all steps must fit in memory at once."""
    return steps * (len(view.log_power) - 1) <= _MAX_FRAMES_IN_MEMORY


def compute_probe_integrated_gradients(
    probe: Countermeasure, view: SpectralView, background: Tensor, steps: int
) -> tuple[Tensor, list[float]]:
    """Return the values, and the scores of the background and the clip."""
    assert view.resynthesize is not None
    with torch.no_grad():
        waves = view.resynthesize(torch.stack([background, view.log_power]))
        endpoint_outputs = [source(waves) for source in probe.sources]
        start, end = compute_score(probe.forward_source_outputs(endpoint_outputs)).tolist()
    difference, (positions, weights) = view.log_power - background, _compute_gauss_legendre_rule(_HEAD_NODE_COUNT)
    points, path_outputs = [], []
    for source, source_endpoints in zip(probe.sources, endpoint_outputs, strict=True):
        nodes = _compute_gauss_legendre_rule(math.ceil(steps * source.integration_step_factor))[0]
        points.append(background + torch.from_numpy(nodes).to(background)[:, None, None] * difference)
        waves = view.resynthesize(points[-1].requires_grad_())
        with use_mixed_precision(probe.device, enabled=source.supports_bfloat16):
            node_outputs = source(waves)
        path_outputs.append(_interpolate_outputs(node_outputs, source_endpoints, nodes, positions))
    scores = compute_score(probe.forward_source_outputs(path_outputs))
    terms = torch.cat(torch.autograd.grad(scores @ torch.from_numpy(weights).to(scores), points)) * difference
    return compute_calibrated_sum(terms, end - start), [start, end]


def _interpolate_outputs(node_outputs: Outputs, endpoint_outputs: Outputs, nodes: Floats, positions: Floats) -> Outputs:
    """Return a source's outputs at `positions`. Values are also known at the endpoints; gradients are not."""
    interpolated = {}
    for name, rows in node_outputs.items():
        detached = rows.detach().float()
        values = _interpolate_rows(np.r_[nodes, 0, 1], torch.cat([detached, endpoint_outputs[name]]), positions)
        interpolated[name] = values + _interpolate_rows(nodes, rows - detached, positions)
    return interpolated
