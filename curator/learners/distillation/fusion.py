"""Fitting the score fusion of a student and the user's CM."""

import numpy as np
import torch

from curator.metrics.calibration import Calibration
from curator.metrics.scaling import compute_damped_std
from curator.models.networks.student import ScoreFusion
from curator.ridge import fit_linear_ridge
from curator.types import Floats

# Familiarity is the CM's weight in the fused score. The first three were chosen so that an attack left out of the base
# set still counts as familiar. The ramp is measured as a fraction of the distance from the pool to the base set.
_PENALTY_PER_FEATURE = 0.03  # the ridge penalty
_RAMP_START = 0.3  # where familiarity rises above 0
_RAMP_WIDTH = 0.1  # how much further it reaches its maximum
_MAX_FAMILIAR_POOL_FRACTION = 0.03  # held-out pool clips that may lie above the start of the ramp; a heuristic


def fit_fusion(base_layers: Floats, pool_layers: Floats, calibration: Calibration) -> ScoreFusion:
    """Separate the base set from the pool by ridge regression, which discounts the variation between generators.

    The CM fails on the pool, so its weight is 0 for nearly all held-out pool clips. If the two sets are not
    separable, it is therefore almost always 0.
    """
    features = np.concatenate([base_layers, pool_layers[::2]]).astype(np.float64)
    scale, is_base = compute_damped_std(pool_layers), np.arange(len(features)) < len(base_layers)
    weight = fit_linear_ridge(features / scale, is_base.astype(float), _PENALTY_PER_FEATURE * len(scale)) / scale
    held_out = pool_layers[1::2] @ weight
    pool_median, pool_quantile = np.median(held_out), np.quantile(held_out, 1 - _MAX_FAMILIAR_POOL_FRACTION)
    distance = max(np.median(base_layers @ weight) - pool_median, 1e-6)
    start, width = max(pool_median + _RAMP_START * distance, pool_quantile), _RAMP_WIDTH * distance
    fusion = ScoreFusion(len(weight))
    fusion.load_state_dict(
        {
            "familiarity.weight": torch.tensor(weight[None] / width),
            "familiarity.bias": torch.tensor([-start / width]),
            "calibration.weight": torch.tensor([[calibration.scale]]),
            "calibration.bias": torch.tensor([calibration.offset]),
        }
    )
    return fusion
