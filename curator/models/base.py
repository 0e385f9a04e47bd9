"""The interfaces that every model implements, and operations on their outputs."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from curator.errors import CuratorError
from curator.types import BONAFIDE, SAMPLE_RATE, SPOOF, Floats, OutputKind

Outputs = dict[str, Tensor]
"""(batch, ...) tensors by name. A CM returns `logits` (batch, 2), and may return `embedding` (batch, d), `layers`
(pooled inner activations), `branch` (a confidence logit) and `score` (where that is not the logits' difference)."""

_STFT_SIZE = 512  # frame length when a waveform model is explained: 32 ms, usual for speech
_STFT_HOP = 160  # 10 ms, the LCNN's hop
_POWER_FLOOR = 1e-20  # keeps the log of digital silence finite
VARIANCE_FLOOR = 1e-12  # keeps the gradient of a standard deviation finite
_MAX_BATCH_SAMPLES = 384 * SAMPLE_RATE  # a resource limit: bounds the GPU memory of a batch, padding included


def compute_score(outputs: Mapping[str, Tensor]) -> Tensor:
    return outputs["score"] if "score" in outputs else outputs["logits"][:, BONAFIDE] - outputs["logits"][:, SPOOF]


def convert_score_to_logits(score: Tensor) -> Tensor:
    return torch.stack([-score, score], 1) / 2


def average_frames(frames: Tensor, mask: Tensor | None) -> Tensor:
    """Map (batch, time, d) to (batch, d). `mask` is False on padding."""
    return frames.mean(1) if mask is None else (frames * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def pool_statistics(frames: Tensor, mask: Tensor | None = None) -> Tensor:
    """Map (batch, time, d) to (batch, 2d): mean, then standard deviation, over time. `mask` is False on padding."""
    frames = frames.float()
    mean = average_frames(frames, mask)
    return torch.cat([mean, (average_frames((frames - mean[:, None]).square(), mask) + VARIANCE_FLOOR).sqrt()], 1)


def standardize_waveform(wave: Tensor, epsilon: float = 1e-7) -> Tensor:
    """Scale each clip to zero mean and unit variance. The default `epsilon` is that of `transformers`."""
    return (wave - wave.mean(1, keepdim=True)) / (wave.var(1, keepdim=True, correction=0) + epsilon).sqrt()


def concatenate_outputs(batches: Sequence[Outputs]) -> Outputs:
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def run_in_equal_length_batches(forward: Callable[[Tensor], Outputs], clips: Sequence[Tensor]) -> Outputs:
    """Call `forward` on batches of equally long clips, which need no padding. Rows keep the order of `clips`."""
    order = sorted(range(len(clips)), key=lambda row: len(clips[row]))
    batches = [forward(torch.stack(list(group))) for _, group in groupby((clips[row] for row in order), len)]
    return {name: rows[np.argsort(order).tolist()] for name, rows in concatenate_outputs(batches).items()}


def compute_weights_digest(state: Mapping[str, Tensor], salt: str = "") -> str:
    hasher = hashlib.sha256(salt.encode())
    for name, tensor in sorted(state.items()):
        hasher.update(name.encode())
        hasher.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:24]


def select_by_prefix(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the entries of `state` whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class SpectralView:
    """One clip's spectrogram, with the model's score as a function of it. Explanations are computed in this domain."""

    log_power: Tensor
    """(frames, bins), natural log, 0 Hz to Nyquist."""
    frame_seconds: float
    compute_score: Callable[[Tensor], Tensor]
    """Maps (batch, frames, bins) of log power to (batch,)."""
    resynthesize: Callable[[Tensor], Tensor] | None = None
    """Maps the same input to (batch, samples), for a model that takes the waveform."""


class Extractor(nn.Module):
    """Maps waveforms to named arrays. `forward` takes (batch, samples) of equal length, never padded."""

    is_user_declared: bool = False
    """The user declared which output is bona fide. Such a model's outputs may have any scale."""
    integration_step_factor: ClassVar[float] = 1.0
    """Times `explain.steps`, this is the number of steps that it runs as a probe's source."""

    def get_spec(self) -> dict[str, Any]:
        """Return the constructor's arguments, which rebuild this extractor together with its weights."""
        return {}

    @cached_property
    def identity(self) -> str:
        """A digest of the class name, spec and weights. Read it only once the weights are final."""
        salt = json.dumps([type(self).__name__, self.get_spec()], sort_keys=True)
        return compute_weights_digest(self.state_dict(), salt)

    def get_cache_conditions(self) -> str:
        """Return whatever else the outputs depend on, such as a digest of code outside the model file."""
        return ""

    @property
    def fingerprint(self) -> str:
        """The name of this extractor's cache. It starts with `identity`."""
        conditions = "".join(child.get_cache_conditions() for child in self.modules() if isinstance(child, Extractor))
        return f"{self.identity}-{compute_weights_digest({}, conditions)[:8]}" if conditions else self.identity

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in chain(self.parameters(), self.buffers())), torch.device("cpu"))

    @property
    def supports_bfloat16(self) -> bool:
        """For gradients, never for scores. Built-in networks keep their front ends in float32; a user's may not."""
        return not any(isinstance(child, Extractor) and child.is_user_declared for child in self.modules())

    def prepare(self, scratch: Path) -> None:
        """Do any slow set-up once the weights are final, before workers start. `scratch` persists between runs."""

    def make_exportable(self) -> Self:
        """Return this extractor with all its weights loaded as float32 parameters, for `torch.export`."""
        return self

    def infer(self, waves: Sequence[Floats]) -> dict[str, Floats]:
        """Return arrays with one row for each mono 16 kHz clip. No clip's result depends on the others."""
        device = self.device
        with torch.inference_mode():
            clips = list(map(_convert_to_clip, waves))
            outputs = self.infer_sequentially(clips) if device.type == "cpu" else self._infer_sorted_by_length(clips)
            return {name: rows.float().cpu().numpy() for name, rows in outputs.items()}

    def _infer_sorted_by_length(self, clips: Sequence[Tensor]) -> Outputs:
        """Batch clips of similar length, which need little padding. Rows keep the order of `clips`."""
        order = np.argsort([-len(clip) for clip in clips], kind="stable")
        remaining, batches = [clips[row] for row in order], []
        while remaining:
            max_size = max(1, _MAX_BATCH_SAMPLES // max(1, len(remaining[0])))
            batch_size = 2 ** int(math.log2(max_size))  # few distinct shapes, since cuDNN and cuFFT plan each one
            batches.append(self._infer_within_memory(remaining[:batch_size]))
            remaining = remaining[batch_size:]
        return {name: rows[np.argsort(order).tolist()] for name, rows in concatenate_outputs(batches).items()}

    def _infer_within_memory(self, clips: Sequence[Tensor]) -> Outputs:
        """Copy `clips` to the GPU and call `infer_batch`. Halve the batch each time that memory is exhausted."""
        with suppress(torch.OutOfMemoryError):  # leaving the block frees the failed attempt's tensors
            samples = torch.cat(list(clips)).to(self.device, non_blocking=True)
            return self.infer_batch(samples.split(list(map(len, clips))))
        if len(clips) == 1:
            raise CuratorError(
                f"Device '{self.device}' has too little free memory for one clip of "
                f"{len(clips[0]) / SAMPLE_RATE:.1f} s. Free some, or use --device cpu."
            )
        halves = clips[: len(clips) // 2], clips[len(clips) // 2 :]
        return concatenate_outputs(list(map(self._infer_within_memory, halves)))

    def infer_sequentially(self, clips: Sequence[Tensor]) -> Outputs:
        """Run one clip at a time, so that its activations stay in the CPU cache."""
        return concatenate_outputs([self(clip[None]) for clip in clips])

    def infer_batch(self, clips: Sequence[Tensor]) -> Outputs:
        """Return the same outputs as `infer_sequentially`, computed in batches for a GPU."""
        return run_in_equal_length_batches(self, clips)


def _convert_to_clip(wave: Floats) -> Tensor:
    wave = np.asarray(wave)
    if wave.ndim != 1 or wave.dtype.kind != "f":
        raise CuratorError(
            f"`waves` holds a {wave.dtype} array of shape {wave.shape}; expected mono clips of floats from -1 to 1. "
            "`curator.read_audio` reads a file into that form."
        )
    return torch.from_numpy(np.require(wave, np.float32, ["C_CONTIGUOUS", "WRITEABLE"]))


class Countermeasure(Extractor):
    """Maps audio to logits and features."""

    integration_step_factor = 1.5  # a heuristic: maxima and rectifiers make a CM's gradients vary abruptly
    kind: ClassVar[str]
    """The name in `curator.models.NETWORKS` and in saved files."""
    has_frozen_features: ClassVar[bool] = False
    """The model is a head on the cached outputs of its `sources`, so it refits and rescores without audio."""
    output: OutputKind = "logits"
    has_gradients: bool = True
    is_trainable: bool = True
    takes_audio: bool = True
    """False if the outputs were precomputed, for certain trials only."""
    margin: float = 0.0
    """Subtracted from the true class's logit in training."""
    training_progress: float = 0.0
    """From 0 to 1, for regularizers that follow a schedule."""
    threshold: float = 0.0
    """Scores above this are accepted as bona fide. It changes no output, so the fingerprint excludes it."""
    has_changed_outputs: bool = False
    """Code outside the model file now gives other outputs than when the file was saved."""

    @property
    def base_network(self) -> "Countermeasure | None":
        """The model itself or, with `has_frozen_features`, the CM among its sources."""
        return self

    @property
    def sources(self) -> list[Extractor]:
        """The extractors that run on audio to score a clip, `base_network` first."""
        return [self]

    def forward_source_outputs(self, source_outputs: Sequence[Outputs]) -> Outputs:
        """Return the model's outputs, given those of each of its `sources`."""
        return source_outputs[0]

    def forward_features(self, features: Tensor, base_scores: Tensor | None) -> Outputs:
        """With `has_frozen_features`: return the outputs for the sources' concatenated features."""
        raise NotImplementedError

    def get_external_source_files(self) -> dict[str, str]:
        """Return the text of each required Python file that is not installed, by path below an import root."""
        return {}

    def get_saved_spec(self) -> dict[str, Any]:
        """Return `get_spec()`, plus anything that `from_saved` verifies."""
        return self.get_spec()

    @classmethod
    def from_saved(cls, spec: dict[str, Any], state: dict[str, Tensor]) -> Self:
        model = cls(**spec)
        model.load_state_dict(state)
        return model

    def make_trainable_copy(self) -> Self:
        state = {name: tensor.detach().cpu().clone() for name, tensor in self.state_dict().items()}
        return self.from_saved(self.get_saved_spec(), state)

    def create_spectral_view(self, wave: Tensor) -> SpectralView:
        """Return a view that resynthesizes the waveform from modified STFT magnitudes and the original phases."""
        window = torch.hann_window(_STFT_SIZE, device=wave.device)
        spectrum = torch.stft(wave, _STFT_SIZE, _STFT_HOP, window=window, return_complex=True)
        phase = torch.polar(torch.ones_like(spectrum.real), spectrum.angle())

        def resynthesize(log_power: Tensor) -> Tensor:
            modified_spectrum = (log_power.transpose(1, 2) / 2).exp() * phase
            return torch.istft(modified_spectrum, _STFT_SIZE, _STFT_HOP, window=window, length=len(wave))

        log_power, seconds = (spectrum.abs().square().T + _POWER_FLOOR).log(), _STFT_HOP / SAMPLE_RATE
        return SpectralView(log_power, seconds, lambda batch: compute_score(self(resynthesize(batch))), resynthesize)


class SpectrogramCountermeasure(Countermeasure):
    """A CM whose first layer is a power spectrogram, so that explanations need no resynthesis."""

    spectrogram: nn.Module

    def forward_power(self, power: Tensor) -> Outputs:
        raise NotImplementedError

    def forward(self, wave: Tensor) -> Outputs:
        return self.forward_power(self.spectrogram(wave))

    def create_spectral_view(self, wave: Tensor) -> SpectralView:
        log_power = (self.spectrogram(wave[None])[0] + _POWER_FLOOR).log()
        hop: Any = self.spectrogram.hop
        return SpectralView(log_power, hop / SAMPLE_RATE, lambda batch: compute_score(self.forward_power(batch.exp())))
