"""A model's features for the windows of a segment. The last feature is the window's score."""

from collections.abc import Sequence

import torch
from torch import Tensor

from curator.audio.windows import cut_windows
from curator.models.base import Countermeasure, Extractor, Outputs, compute_score
from curator.models.networks.probe import concatenate_features
from curator.models.networks.student import Student
from curator.types import Floats, Ints


def join_window_features(model: Countermeasure, source_outputs: Sequence[Outputs]) -> Tensor:
    """Return (batch, d): the features of each of the model's sources, and then its score."""
    score = compute_score(model.forward_source_outputs(source_outputs))
    return torch.cat([concatenate_features(source_outputs), score[:, None]], 1)


def _infer_tensors(extractor: Extractor, waves: list[Floats], device: torch.device) -> Outputs:
    return {name: torch.from_numpy(array).to(device) for name, array in extractor.infer(waves).items()}


@torch.inference_mode()
def compute_window_features(model: Countermeasure, wave: Floats, indices: Ints) -> Floats:
    """Return one row for each window in `indices`. A `Student` needs one pass for all windows, others one for each."""
    if isinstance(model, Student):
        outputs = model.network.pool_windows(model.network.encode(torch.tensor(wave[None], device=model.device)))
        return join_window_features(model, [outputs]).cpu().numpy()[indices]
    windows = cut_windows(wave, indices)
    source_outputs = [_infer_tensors(source, windows, model.device) for source in model.sources]
    return join_window_features(model, source_outputs).cpu().numpy()


def score_segment(model: Countermeasure, wave: Floats, indices: Ints | None) -> tuple[float, Floats | None]:
    """Return the score of `wave`, and the features of its windows unless `indices` is None."""
    score = compute_score(_infer_tensors(model, [wave], model.device)).item()
    return score, None if indices is None else compute_window_features(model, wave, indices)
