"""The features by which `similar` and `drift` compare clips."""

from collections.abc import Sequence

import numpy as np

from curator.analysis.similarity import FeatureGroups
from curator.context import Context
from curator.errors import CuratorError
from curator.inference.outputs import CachedFeatures, TrialKeys, is_cached
from curator.learners import create_learner
from curator.models.base import Countermeasure, Extractor
from curator.models.networks.probe import select_feature_names
from curator.types import Bools, Floats, Ints

_MIN_FEATURE_COUNT = 3  # Two logits are not an embedding.


def get_feature_extractors(context: Context, model: Countermeasure) -> list[Extractor]:
    """Return the extractors that `model` uses, or will use after `retrain`. The cheapest is first."""
    return create_learner(context.config).get_feature_sources(context, model)


def compute_cached_mask(context: Context, extractors: Sequence[Extractor], keys: TrialKeys) -> Bools:
    """Return which of `keys` have cached outputs from all `extractors`."""
    return np.logical_and.reduce([is_cached(context, extractor, keys) for extractor in extractors])


def load_feature_groups(features: CachedFeatures, rows: Ints) -> FeatureGroups:
    groups = [group.numpy() for _, group in features.read_groups(rows)]
    if sum(group.shape[1] for group in groups) < _MIN_FEATURE_COUNT:
        raise CuratorError(
            "The active model outputs no embeddings to compare clips by. "
            "Import it with its embeddings, or set probe.encoder in curator.toml."
        )
    return groups


def compute_feature_groups(extractors: Sequence[Extractor], waves: Sequence[Floats]) -> FeatureGroups:
    """Extract features without caching them, for audio that is not in the workspace."""
    outputs = [extractor.infer(waves) for extractor in extractors]
    return [output[name] for output in outputs for name in select_feature_names(output)]
