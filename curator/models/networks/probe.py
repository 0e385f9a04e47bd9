"""A CM made of frozen features and a light head, so that it retrains in seconds."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from curator.config import ProbeConfig
from curator.errors import CuratorError
from curator.models import NETWORKS
from curator.models.base import (
    Countermeasure,
    Extractor,
    Outputs,
    compute_score,
    convert_score_to_logits,
    select_by_prefix,
)
from curator.models.extractors import EXTRACTORS
from curator.models.extractors.base import FeatureExtractor

_SKETCH_WIDTH = 1024  # a resource limit on the width of the cached embedding
_MAX_Z_SCORE = 5.0  # standardized features are clipped to this; a heuristic against outliers
# Each feature group's weight in the total variance, in the order in which a source's groups are concatenated. They were
# chosen on held-out pool clips; halving or doubling any one moves the EER by a few tenths of a point.
_GROUP_WEIGHTS = {"conv": 1.5, "transformer": 1.5, "timing": 2.5, "pulses": 1.0, "harmonics": 1.0}
_DEFAULT_GROUP_WEIGHT = 1.0  # for the base CM and for an extractor's `embedding`
_RBF_GAMMA = 1.5  # the kernel's inverse squared width, for features of unit length on average


def select_feature_names(output_names: Collection[str]) -> list[str]:
    """Return the names of those outputs of a source that the head reads."""
    if group_names := [name for name in _GROUP_WEIGHTS if name in output_names]:
        return group_names
    for name in ("layers", "embedding", "logits"):
        if name in output_names:
            return [name]
    raise CuratorError(f"A feature extractor returns {sorted(output_names)}; expected an output named 'embedding'.")


def concatenate_features(source_outputs: Sequence[Outputs]) -> Tensor:
    return torch.cat([outputs[name] for outputs in source_outputs for name in select_feature_names(outputs)], 1)


def compute_rbf_kernel(first: Tensor, second: Tensor) -> Tensor:
    """Return the Gaussian kernel between each row of `first` and each row of `second`."""
    squared_norms = first.square().sum(1, keepdim=True) + second.square().sum(1)
    return torch.addmm(squared_norms, first, second.T, beta=-_RBF_GAMMA, alpha=2 * _RBF_GAMMA).exp()


def _compute_feature_weights(group_name: str, width: int) -> Tensor:
    return torch.full((width,), _GROUP_WEIGHTS.get(group_name, _DEFAULT_GROUP_WEIGHT) / width)


class LinearHead(nn.Module):
    """Standardizes the concatenated features, and returns a linear score and a count sketch as the embedding.

    Score fusion: the base CM's score is blended in by familiarity, which is high for audio that resembles the base
    set and not the pool. The buffers' names are stored in model files.
    """

    centre: Tensor
    spread: Tensor
    emphasis: Tensor
    signs: Tensor
    weight: Tensor
    bias: Tensor
    familiar_weight: Tensor
    familiar_bias: Tensor
    base_scale: Tensor
    base_bias: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        for name in ("centre", "spread", "emphasis", "weight", "familiar_weight"):
            self.register_buffer(name, torch.zeros(width))
        for name in ("bias", "familiar_bias", "base_scale", "base_bias"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("signs", torch.randint(2, (width,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1)

    @classmethod
    def from_feature_groups(cls, groups: Sequence[tuple[str, Tensor]]) -> Self:
        """Return an unfitted head that scales the rows of `groups` to unit length on average."""
        sample = torch.cat([rows for _, rows in groups], 1)
        head = cls(sample.shape[1])
        head.centre = sample.mean(0)
        deviations = sample.std(0, correction=0).split([rows.shape[1] for _, rows in groups])
        head.spread = torch.cat([deviation + 1e-4 * deviation.mean() + 1e-12 for deviation in deviations])
        weights = torch.cat([_compute_feature_weights(name, rows.shape[1]) for name, rows in groups])
        head.emphasis = (weights / weights.sum()).sqrt()
        return head

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        """Return a copy of this head with `tensors` replacing the buffers of the same names."""
        head = type(self)(len(self.centre))
        for name, tensor in (self.state_dict() | dict(tensors)).items():
            setattr(head, name, tensor)
        return head

    def standardize(self, raw_features: Tensor) -> Tensor:
        return ((raw_features - self.centre) / self.spread).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE) * self.emphasis

    def _compute_linear_outputs(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the score and the familiarity."""
        score = (features * self.weight).sum(1) + self.bias
        return score, (features * self.familiar_weight).sum(1) + self.familiar_bias

    def _compute_score_and_base_weight(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the head's own score, and the base CM's weight in the fused score."""
        score, familiarity = self._compute_linear_outputs(features)
        return score, familiarity.clamp(0, 1) / 2

    def forward(self, raw_features: Tensor, base_score: Tensor | None) -> Outputs:
        features = self.standardize(raw_features)
        score, base_weight = self._compute_score_and_base_weight(features)
        if base_score is not None:
            rescaled = self.base_scale * base_score.to(score.device) + self.base_bias
            score = score + base_weight * (rescaled - score)
        sketch = features * self.signs
        if sketch.shape[1] > _SKETCH_WIDTH:  # a count sketch preserves inner products in expectation
            padded = nn.functional.pad(sketch, (0, -sketch.shape[1] % _SKETCH_WIDTH))
            sketch = padded.unflatten(1, (-1, _SKETCH_WIDTH)).sum(1)
        return {"logits": convert_score_to_logits(score), "embedding": sketch}


class KernelHead(LinearHead):
    """Adds a Gaussian kernel, on the features' leading principal axes, to the linear head."""

    axes: Tensor
    """(d, k)."""
    landmarks: Tensor
    """(n, k): the training clips on those axes."""
    landmark_weight: Tensor
    """(n, 2): for the score and for the familiarity."""
    base_share: Tensor
    """(2,): the base CM's weight in the score on unfamiliar audio, and on familiar audio."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        shapes = {"axes": (width, 1), "landmarks": (1, 1), "landmark_weight": (1, 2), "base_share": (2,)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))

    def _compute_score_and_base_weight(self, features: Tensor) -> tuple[Tensor, Tensor]:
        score, familiarity = self._compute_linear_outputs(features)
        kernel_terms = compute_rbf_kernel(features @ self.axes, self.landmarks) @ self.landmark_weight
        min_weight, max_weight = self.base_share[0], self.base_share[1]
        familiarity = (familiarity + kernel_terms[:, 1]).clamp(0, 1)
        return score + kernel_terms[:, 0], min_weight + (max_weight - min_weight) * familiarity


class Probe(Countermeasure):
    """A head on the outputs of a base CM and of `extractors`, which are keyed by their names in `EXTRACTORS`."""

    kind = "probe"
    has_frozen_features = True
    is_trainable = False

    def __init__(
        self, base: Countermeasure | None, extractors: Mapping[str, FeatureExtractor], head: LinearHead
    ) -> None:
        super().__init__()
        self.base = base
        self.extractors: Any = nn.ModuleDict(extractors)
        self.head = head
        self.has_gradients = base is None or base.has_gradients
        self.takes_audio = base is None or base.takes_audio

    @classmethod
    def from_config(
        cls,
        parent: Countermeasure | None,
        settings: ProbeConfig,
        workspace_root: Path,
        get_or_compute: Callable[..., Any],
    ) -> Self:
        """Return an unfitted probe on `parent.base_network` and the extractors that `settings` selects.

        Extractors are reused from `parent` if their options match, or else memoized by `Context.get_or_compute`.
        """
        base = None if parent is None else parent.base_network
        names = [name for name in ("encoder", "excitation") if getattr(settings, name)] + settings.extractors
        if base is not None and not base.takes_audio:  # a precomputed table cannot be combined with audio features
            base, names = (None, names) if settings.encoder or settings.extractors else (base, [])
        if base is None and not names:
            raise CuratorError("probe.encoder is empty, and this probe has no other source of features. Set it again.")
        inherited, extractors = dict(parent.extractors) if isinstance(parent, Probe) else {}, {}
        for name in names:
            options = EXTRACTORS[name].get_options(settings, workspace_root)
            if name in inherited and options.items() <= inherited[name].get_spec().items():
                extractors[name] = inherited[name]
            else:
                extractor = get_or_compute(f"extractor {name}", options, partial(EXTRACTORS[name], **options))
                extractors[name] = extractor.eval().requires_grad_(False)
        return cls(base, extractors, KernelHead(0))

    @property
    def base_network(self) -> Countermeasure | None:
        return self.base

    @property
    def sources(self) -> list[Extractor]:
        return [source for source in (self.base, *self.extractors.values()) if source is not None]

    def describe_sources(self) -> str:
        phrases = [] if self.base is None else [f"the {self.base.kind} model's activations"]
        return " and ".join(phrases + [extractor.describe_features() for extractor in self.extractors.values()])

    def get_spec(self) -> dict[str, Any]:
        """Fingerprints depend on this format: `encoder` is always present, and an empty spec is stored as True."""
        base = None if self.base is None else {"kind": self.base.kind, "spec": self.base.get_spec()}
        specs = {name: extractor.get_spec() or True for name, extractor in self.extractors.items()}
        return {"base": base} | specs | {"encoder": specs.get("encoder")}

    def get_saved_spec(self) -> dict[str, Any]:
        spec = self.get_spec()
        if self.base is not None:
            spec["base"]["spec"] = self.base.get_saved_spec()
        return spec

    @classmethod
    def from_saved(cls, spec: dict[str, Any], state: dict[str, Tensor]) -> Self:
        head_type = KernelHead if "head.axes" in state else LinearHead
        head = head_type(len(state["head.weight"])).with_tensors(select_by_prefix(state, "head."))
        if base := spec["base"]:
            base = NETWORKS[base["kind"]].from_saved(base["spec"], select_by_prefix(state, "base."))
        if base and base.has_changed_outputs:
            raise CuratorError(
                "The code of this probe's base has changed since the probe was fitted. "
                "Restore it, or go back to the base with `curator model use` and retrain."
            )
        extractors = {}
        for name, options in spec.items():
            if name != "base" and options:
                extractors[name] = EXTRACTORS[name](**({} if options is True else options))
                extractors[name].load_state_dict(select_by_prefix(state, f"extractors.{name}."))
        return cls(base, extractors, head)

    def forward_features(self, features: Tensor, base_scores: Tensor | None) -> Outputs:
        return self.head(features.to(self.device), base_scores)

    def forward_source_outputs(self, source_outputs: Sequence[Outputs]) -> Outputs:
        base_scores = None if self.base is None else compute_score(source_outputs[0])
        return self.head(concatenate_features(source_outputs), base_scores)

    def forward(self, wave: Tensor) -> Outputs:
        return self.forward_source_outputs([source(wave) for source in self.sources])

    def infer_sequentially(self, clips: Sequence[Tensor]) -> Outputs:
        return self.forward_source_outputs([source.infer_sequentially(clips) for source in self.sources])

    def infer_batch(self, clips: Sequence[Tensor]) -> Outputs:
        return self.forward_source_outputs([source.infer_batch(clips) for source in self.sources])
