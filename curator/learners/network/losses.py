"""The training objectives of the confidence poster (Wang & Yamagishi, ICASSP 2022)."""

import torch
from torch import Tensor, nn

from curator.learners.network.batches import UNKNOWN_TARGET
from curator.models.base import Outputs, compute_score

_KNOWN_MARGIN = 25.0  # the logsumexp of known trials is pushed above this; from Liu et al., 2020
_UNKNOWN_MARGIN = 7.0  # that of unknown trials is pushed below this; from the same paper
_HINT_BUDGET = 0.5  # the confidence loss that `hint_price`, its weight, is adjusted to reach; a heuristic
_EPSILON = 1e-12


def _compute_mean(values: Tensor) -> Tensor:
    """Return 0, not NaN, for an empty tensor."""
    return values.sum() / max(1, len(values))


def compute_energy_margin_loss(logits: Tensor, is_known: Tensor) -> Tensor:
    confidence = logits.logsumexp(1)
    known_loss = _compute_mean((_KNOWN_MARGIN - confidence[is_known]).relu().square())
    return known_loss + _compute_mean((confidence[~is_known] - _UNKNOWN_MARGIN).relu().square())


def compute_branch_losses(logits: Tensor, branch: Tensor, targets: Tensor, is_hinted: Tensor) -> tuple[Tensor, Tensor]:
    """Return the task and confidence losses. Hinted predictions move towards `targets` as confidence falls."""
    confidence = torch.where(is_hinted, branch.sigmoid(), 1.0).clamp(_EPSILON, 1.0)[:, None]
    interpolated = confidence * logits.softmax(1).clamp(_EPSILON, 1.0) + (1 - confidence) * targets
    return _compute_mean(-(targets * interpolated.log()).sum(1)), _compute_mean(-confidence[:, 0].log())


def compute_drift_loss(outputs: Outputs, origin: Outputs) -> Tensor:
    """Return the relative squared error of the leading rows' scores and embeddings against `origin`."""
    pairs = [(compute_score(outputs), compute_score(origin))]
    pairs += [(outputs["embedding"], origin["embedding"])] if "embedding" in origin else []
    errors = ((new[: len(old)].float() - old).square().mean() / (old.square().mean() + 1e-3) for new, old in pairs)
    return torch.stack(list(errors)).sum()


def _compute_balanced_mask(is_bonafide: Tensor) -> Tensor:
    """Return a mask of the first n rows of each class, where n is the size of the smaller class."""
    rank_in_class = torch.where(is_bonafide, is_bonafide.cumsum(0), (~is_bonafide).cumsum(0))
    return rank_in_class <= torch.minimum(is_bonafide.sum(), (~is_bonafide).sum())


class Objective(nn.Module):
    """Weighted cross-entropy, with an optional additive margin, confidence branch and energy margin."""

    hint_price: Tensor

    def __init__(self, margin: float, energy_weight: float) -> None:
        super().__init__()
        self.margin, self.energy_weight = margin, energy_weight
        self.register_buffer("hint_price", torch.tensor(0.1))

    def forward(self, outputs: Outputs, targets: Tensor, weights: Tensor) -> Tensor:
        is_known, raw_logits = targets != UNKNOWN_TARGET, outputs["logits"].float()
        class_targets = torch.stack([1 - targets, targets], 1)[is_known]
        logits = raw_logits[is_known] - self.margin * class_targets.round()
        if "branch" in outputs and self.training:
            mask = _compute_balanced_mask(class_targets[:, 1] > 0.5)
            is_hinted = torch.rand(int(mask.sum()), device=logits.device) < 0.5
            branch = outputs["branch"][is_known][mask].float()
            task_loss, confidence_loss = compute_branch_losses(logits[mask], branch, class_targets[mask], is_hinted)
            loss = task_loss + self.hint_price * confidence_loss
            self.hint_price = self.hint_price / (1.01 if confidence_loss < _HINT_BUDGET else 0.99)
        else:
            row_losses = nn.functional.cross_entropy(logits, class_targets, reduction="none")
            loss = _compute_mean(weights[is_known] * row_losses)
        if self.energy_weight:
            loss = loss + self.energy_weight * compute_energy_margin_loss(raw_logits, is_known)
        return loss
