"""A clip's spectral view, the background that it is compared with, and the memory limits of its gradients.

The background is a flat spectrum at the clip's mean log power. Silence is unsuitable: scaling power towards
zero changes only the gain until the log's floor is reached, and the values then fail to sum to the score.
"""

import math

import torch
from torch import Tensor

from curator.models.base import Countermeasure, SpectralView
from curator.types import SAMPLE_RATE, Floats

_CPU_FRAMES_PER_PASS = 1400  # frames in a batch: as many as stay in the cache
_GPU_FRAMES_PER_PASS = 5600  # a resource limit on the memory of a batch
_SILENCE_LOG_POWER = -30  # points below this are digital silence
_MAX_UNSPLIT_SECONDS = 8  # a shorter clip is explained whole, without measuring its memory; a heuristic
_MIN_PART_SECONDS = 4  # a heuristic: about the length of a training clip
_GRADIENT_BYTES = 768 * 1024**2  # a resource limit on the activations of each worker


def compute_background(view: SpectralView) -> Tensor:
    # Digital silence has no meaningful log power, and would bias the mean.
    audible = view.log_power[view.log_power > _SILENCE_LOG_POWER]
    return torch.full_like(view.log_power, float(audible.mean() if len(audible) else view.log_power.mean()))


def compute_batch_size(view: SpectralView) -> int:
    return max(1, (_CPU_FRAMES_PER_PASS if view.log_power.is_cpu else _GPU_FRAMES_PER_PASS) // len(view.log_power))


def create_view(model: Countermeasure, wave: Floats) -> SpectralView:
    if model.device.type == "cuda":
        for layer in model.modules():
            if isinstance(layer, torch.nn.RNNBase):  # cuDNN refuses a backward pass in eval mode
                layer.dropout, layer.training = 0.0, True
    return model.create_spectral_view(torch.from_numpy(wave).to(model.device))


def compute_part_count(model: Countermeasure, wave: Floats) -> int:
    """Return the number of parts to split `wave` into, so that each part's activations fit in `_GRADIENT_BYTES`."""
    seconds = len(wave) / SAMPLE_RATE
    if seconds <= _MAX_UNSPLIT_SECONDS:
        return 1
    sample = create_view(model, wave[: _MIN_PART_SECONDS * SAMPLE_RATE])
    part_count = math.ceil(_measure_activation_bytes(sample) * seconds / _MIN_PART_SECONDS / _GRADIENT_BYTES)
    return max(1, min(part_count, math.ceil(seconds / _MIN_PART_SECONDS)))


def _measure_activation_bytes(view: SpectralView) -> int:
    """Return the size of the activations that one forward pass saves for the backward pass."""
    storages: dict[int, torch.UntypedStorage] = {}

    def record_storage(tensor: Tensor) -> None:
        if tensor.requires_grad:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda packed: packed):
        view.compute_score(view.log_power[None].requires_grad_())
    return sum(storage.nbytes() for storage in storages.values())
