"""Selects a large round, before any probe exists, on the features that the probe will use.

The CM's activations lack much of what distinguishes generators, and `retrain` would encode most of these clips anyway.
"""

import numpy as np
import torch

from curator import learners
from curator.context import Context
from curator.errors import CuratorError
from curator.inference.outputs import CachedFeatures, TrialKeys, require_scored_trials
from curator.models.base import Countermeasure, Extractor
from curator.models.networks.probe import LinearHead
from curator.progress import log_info
from curator.types import Floats

MAX_DESIGN_TRIALS = 10_000  # memory limit: shortlisted trials whose embeddings are computed
# Heuristic: a smaller round does not justify delaying its first task, and a larger one covers the pool anyway.
_DESIGN_BUDGETS = range(200, 2001)
_GEOMETRIC_STRATEGIES = ("frontier", "herding", "badge")
_MAX_SCALING_ROWS = 1500  # memory limit: trials from which the feature scaling is estimated
_BLOCK_ROWS = 512  # memory limit: trials embedded at once


def is_design_budget(strategy: str, budget: int) -> bool:
    return strategy in _GEOMETRIC_STRATEGIES and budget in _DESIGN_BUDGETS


def get_design_extractors(context: Context, model: Countermeasure, *, strategy: str, budget: int) -> list[Extractor]:
    """Return the future probe's feature sources, or an empty list to select on the features of `model`."""
    if not is_design_budget(strategy, budget):
        return []
    try:
        extractors = learners.create_learner(context.config).get_feature_sources(context, model)
    except CuratorError as error:  # annotators need not wait for a download that only `retrain` requires
        log_info(f"Picking on your CM's features alone. {error}")
        return []
    return [] if extractors == model.sources else extractors


def compute_design_embeddings(context: Context, extractors: list[Extractor], keys: TrialKeys) -> Floats:
    """Return the embeddings that the probe would compute. A trial that cannot be encoded gets the zero vector."""
    features = CachedFeatures(context, extractors, keys)
    rows = np.flatnonzero(features.available)
    require_scored_trials(len(rows), "the pool's trials")
    head = LinearHead.from_feature_groups(features.read_groups(rows[:_MAX_SCALING_ROWS]))
    blocks = np.split(rows, range(_BLOCK_ROWS, len(rows), _BLOCK_ROWS))
    encoded = torch.cat([head(features.read_matrix(block), None)["embedding"] for block in blocks]).numpy()
    embeddings = np.zeros((len(keys), encoded.shape[1]), np.float32)
    embeddings[rows] = encoded
    return embeddings
