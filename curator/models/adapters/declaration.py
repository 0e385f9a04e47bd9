"""A user's declaration of a model's input and outputs, and the conversion of those outputs to logits and a score."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor

from curator.errors import CuratorError
from curator.models.base import Outputs
from curator.types import BONAFIDE, SAMPLE_RATE, OutputKind

ScoreRule = Literal["difference", "bonafide"]

SINGLE_SCORE_DECLARATION = {"output": "score", "bonafide_is": 1}
_TINY = torch.finfo(torch.float32).tiny
_ALWAYS_STORED = ("output", "bonafide_is", "sample_rate", "window")


@dataclass(frozen=True, kw_only=True)
class Declaration:
    output: OutputKind
    bonafide_is: int
    """The bona fide column of two outputs. For one output: 1 if higher means bona fide, else 0."""
    sample_rate: int = SAMPLE_RATE
    window: int = 0
    """The input length in samples, if it is fixed."""
    pads_itself: bool = False
    """The model pads a clip that is shorter than its window, and truncates a longer one."""
    first_window: bool = False
    score_by: ScoreRule = "difference"
    standardise: bool = False
    """The model expects each clip at zero mean and unit variance."""
    time_axis: int = 0
    """The embedding's axis that grows with the clip, if one does. It is averaged over."""

    def __post_init__(self) -> None:
        if self.output not in get_args(OutputKind) or self.bonafide_is not in (0, 1):
            raise CuratorError(
                f"Declare the model's outputs: --gives {'|'.join(get_args(OutputKind))}, and --bonafide-is 0|1 "
                "(the bona fide column; for a single output, 1 if higher means bona fide)."
            )
        if self.window < 0 or self.sample_rate <= 0:
            raise CuratorError(
                f"--window is {self.window} and --sample-rate is {self.sample_rate}; expected positive sample counts."
            )
        if self.score_by not in get_args(ScoreRule):
            raise CuratorError(f"--score-by is '{self.score_by}'; expected {' or '.join(get_args(ScoreRule))}.")

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        required: dict[str, Any] = {"output": None, "bonafide_is": None}  # so that an omission fails validation
        return cls(**required | options)

    def to_dict(self) -> dict[str, Any]:
        """Omit options that have their defaults, so that adding an option changes no stored model's identity."""
        defaults = {field.name: field.default for field in fields(self) if field.name not in _ALWAYS_STORED}
        return {name: value for name, value in asdict(self).items() if (name, value) not in defaults.items()}

    def convert_outputs(self, raw: Tensor) -> Outputs:
        """Convert the model's (clips, 1 or 2) `raw` outputs to logits and, for `score_by="bonafide"`, a score."""
        logits = self._convert_to_logits(raw.float())
        uses_one_column = self.score_by == "bonafide" and raw.shape[1] == 2
        return {"logits": logits, "score": logits[:, BONAFIDE]} if uses_one_column else {"logits": logits}

    def _convert_to_logits(self, raw: Tensor) -> Tensor:
        if raw.shape[1] not in ((1,) if self.output == "score" else (1, 2)):
            raise CuratorError(f"The model gives {raw.shape[1]} values for a clip. Expected two classes, or one score.")
        if self.output == "log-probabilities" and raw.shape[1] == 1:
            raw = torch.cat([(-raw.expm1()).clamp_min(_TINY).log(), raw], 1)
        elif self.output == "probabilities":
            raw = (torch.cat([1 - raw, raw], 1) if raw.shape[1] == 1 else raw).clamp_min(_TINY).log()
        elif raw.shape[1] == 1:
            raw = torch.cat([-raw, raw], 1) / 2
        return raw if self.bonafide_is else raw.flip(1)

    def convert_threshold(self, threshold: float, column_count: int) -> float:
        """Convert `threshold`, on the model's single output or its bona fide probability, to a score."""
        if self.output == "probabilities" and not 0 < threshold < 1:
            raise CuratorError(f"The model gives probabilities, so its threshold is between 0 and 1, not {threshold}.")
        if column_count == 1:
            spoof, bonafide = self._convert_to_logits(torch.tensor([[threshold]], dtype=torch.float64))[0].tolist()
            return bonafide - spoof
        if self.output != "probabilities":
            return threshold
        probability = torch.tensor(threshold, dtype=torch.float64)
        return float(probability.log() if self.score_by == "bonafide" else probability.logit())

    def validate_outputs(self, raw: Tensor) -> None:
        """Raise if `raw` contradicts the declared output kind."""
        raw = raw.float()
        self._convert_to_logits(raw)
        matches_kind = {
            "probabilities": bool(((raw >= 0) & (raw <= 1)).all()) and _is_normalized(raw),
            "log-probabilities": bool((raw <= 0).all()) and _is_normalized(raw.exp()),
        }
        if not matches_kind.get(self.output, True):
            raise CuratorError(f"The model's outputs are not {self.output}. If they are raw, use --gives logits.")
        actual_kind = next((kind for kind, is_match in matches_kind.items() if is_match), None)
        if actual_kind and self.output == "logits" and raw.shape[1] == 2:
            raise CuratorError(f"The model's outputs are {actual_kind}, not logits. Use --gives {actual_kind}.")


def _is_normalized(probabilities: Tensor) -> bool:
    return probabilities.shape[1] == 1 or bool(((probabilities.sum(1) - 1).abs() < 1e-3).all())
