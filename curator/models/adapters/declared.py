"""The adapters' base class: windowing of clips, conversion of outputs, and a smoke test at import."""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from curator.errors import CuratorError
from curator.models.adapters.declaration import Declaration
from curator.models.adapters.user_code import describe_error
from curator.models.base import Countermeasure, Outputs, run_in_equal_length_batches, standardize_waveform
from curator.models.dsp import resample_wave
from curator.progress import log_info
from curator.types import SAMPLE_RATE, Floats

_TEST_PITCHES_HZ = (110.0, 170.0, 240.0)  # typical voices; saved models depend on these values
_MAX_DETECTED_WINDOW_SECONDS = 11  # published CMs crop to between 4 and 10.24 s
_WINDOW_STEPS_PER_SECOND = 100  # a model's native window is detected to 10 ms, the usual frame hop


def generate_test_signal() -> Tensor:
    """Return three fixed, speech-like clips of 1 s. Saved models hold their outputs for these."""
    time = torch.arange(SAMPLE_RATE) / SAMPLE_RATE
    pitches = torch.tensor(_TEST_PITCHES_HZ)[:, None]
    voiced = sum(torch.sin(2 * torch.pi * harmonic * pitches * time) / harmonic for harmonic in range(1, 20))
    noise = torch.randn(len(pitches), SAMPLE_RATE, generator=torch.Generator().manual_seed(0))
    return 0.1 * voiced * torch.sin(3 * torch.pi * time).abs() + 0.003 * noise


def split_classes_and_embedding(outputs: Sequence[Any], clip_count: int) -> tuple[Tensor, Tensor | None]:
    """Accept either order: AASIST returns (embedding, logits). The classes are the first tensor of width 1 or 2."""
    tensors = [tensor for tensor in outputs if isinstance(tensor, Tensor) and tensor.is_floating_point()]
    classes = next((tensor for tensor in tensors if tensor.numel() in (clip_count, 2 * clip_count)), tensors[0])
    embedding = next((tensor for tensor in tensors if tensor is not classes), None)
    return classes.reshape(clip_count, -1), None if embedding is None else torch.atleast_2d(embedding)


@contextmanager
def _translate_model_errors(device: torch.device) -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except (CuratorError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the user's code can raise anything
        hint = "If its input length is fixed or limited, import it with --window."
        if device.type != "cpu":
            hint += " If it was not written for a GPU, use --device cpu."
        raise CuratorError(f"The model failed on a (1, samples) waveform: {describe_error(error)}. {hint}") from error


class ModelAdapter(Countermeasure):
    """A user's model. Subclasses implement `run_model`, on waveforms at the model's own rate and length."""

    is_user_declared = True
    is_trainable = False

    def __init__(self, declaration: dict[str, Any]) -> None:
        super().__init__()
        self.declaration = Declaration.from_options(declaration)
        self.output = self.declaration.output

    def get_spec(self) -> dict[str, Any]:
        return {"declaration": self.declaration.to_dict()}

    def run_model(self, wave: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the raw outputs as (batch, 1 or 2), and the embedding if there is one."""
        raise NotImplementedError

    def forward(self, wave: Tensor) -> Outputs:
        windows = self._split_into_windows(wave)
        outputs = self._forward_windows(windows.flatten(0, 1))
        return {name: rows.unflatten(0, windows.shape[:2]).mean(1) for name, rows in outputs.items()}

    def infer(self, waves: Sequence[Floats]) -> dict[str, Floats]:
        with _translate_model_errors(self.device):
            return super().infer(waves)

    def infer_batch(self, clips: Sequence[Tensor]) -> Outputs:
        """Batch the clips' windows, which are equally long whatever the clips' lengths."""
        windows = [self._split_into_windows(clip[None])[0] for clip in clips]
        outputs = run_in_equal_length_batches(self._forward_windows, list(chain(*windows)))
        window_counts = list(map(len, windows))
        return {
            name: torch.stack([clip_rows.mean(0) for clip_rows in rows.split(window_counts)])
            for name, rows in outputs.items()
        }

    def _split_into_windows(self, wave: Tensor) -> Tensor:
        """Return (batch, windows, samples). For a fixed-length model, repeat short clips and split long ones."""
        declaration = self.declaration
        wave = resample_wave(wave, declaration.sample_rate)
        wave = standardize_waveform(wave) if declaration.standardise else wave
        length, window = wave.shape[1], declaration.window
        if not window or (declaration.pads_itself and length <= window):
            return wave[:, None]
        window_count = 1 if declaration.first_window else -(-length // window)
        starts = torch.linspace(0, max(0, length - window), window_count, device=wave.device).long()
        return wave[:, (starts[:, None] + torch.arange(window, device=wave.device)) % length]

    def _forward_windows(self, windows: Tensor) -> Outputs:
        raw, embedding = self.run_model(windows)
        outputs = self.declaration.convert_outputs(raw)
        if embedding is not None:
            axis = self.declaration.time_axis
            outputs["embedding"] = (embedding.mean(axis) if axis else embedding).float().flatten(1)
        return outputs

    def generate_test_windows(self) -> Tensor:
        return self._split_into_windows(generate_test_signal().to(self.device))[:, 0]

    def run_smoke_test(self) -> list[float]:
        """Return the raw outputs for the test signal. Raise if the model fails or contradicts its declaration."""
        self.eval()
        with _translate_model_errors(self.device):
            raw = torch.cat([self.run_model(window[None])[0] for window in self.generate_test_windows()])
        self.declaration.validate_outputs(raw)
        return raw.flatten().tolist()

    def convert_threshold(self, native_threshold: float) -> float:
        """Convert `native_threshold`, on the model's own output, to a score."""
        return self.declaration.convert_threshold(native_threshold, len(self.run_smoke_test()) // len(_TEST_PITCHES_HZ))

    def complete_declaration(self) -> None:
        """Detect at import what users seldom know: whether the model truncates long clips, or embeds each frame."""
        self.run_smoke_test()
        if self.declaration.window:
            return
        rate = self.declaration.sample_rate
        max_length = _MAX_DETECTED_WINDOW_SECONDS * rate
        # The level rises, so that extra samples change even the output of a model that max-pools over time.
        ramp = torch.linspace(0, 0.3, max_length + rate)
        noise = (ramp * torch.randn(len(ramp), generator=torch.Generator().manual_seed(0)))[None]
        with torch.no_grad(), suppress(Exception):  # a model that takes only short clips raises on a long one
            long_output, long_embedding = self.run_model(noise)
            short_output, short_embedding = self.run_model(noise[:, :rate])

            def is_truncated_at(length: int) -> bool:
                return torch.equal(self.run_model(noise[:, :length])[0], long_output)

            if long_embedding is not None and short_embedding is not None:
                axis = int(np.argmax(np.not_equal(long_embedding.shape, short_embedding.shape)))  # 0 if none differs
                self.declaration = replace(self.declaration, time_axis=axis)
            if not torch.equal(short_output, long_output) and is_truncated_at(max_length):
                lengths = range(rate, max_length + 1, rate // _WINDOW_STEPS_PER_SECOND)
                self.set_native_window(lengths[bisect.bisect_left(lengths, True, key=is_truncated_at)])

    def set_native_window(self, sample_count: int) -> None:
        self.declaration = replace(self.declaration, window=sample_count, pads_itself=True)
        if not self.declaration.first_window:
            seconds = sample_count / self.declaration.sample_rate
            log_info(f"The model reads {seconds:.2f} s at most, so a longer clip gets the mean score of its windows.")
