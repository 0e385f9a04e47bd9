"""Wide features are cached in half precision. Code that must reproduce `curator score` applies the same rounding."""

import math

from torch import Tensor

_MAX_FULL_PRECISION_WIDTH = 512  # a heuristic: narrower arrays, such as logits, take little space
_MAX_HALF_PRECISION_VALUE = 6e4  # just within half precision's range


def compact_features(rows: Tensor) -> Tensor:
    if math.prod(rows.shape[1:]) <= _MAX_FULL_PRECISION_WIDTH:
        return rows
    return rows.clamp(-_MAX_HALF_PRECISION_VALUE, _MAX_HALF_PRECISION_VALUE).half()
