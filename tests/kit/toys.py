"""Tiny countermeasures with known expected outputs, importable as `kit.toys:NAME`."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn


def compute_band_levels(wave):
    """Return (batch, frames, 8): the log power in each 1 kHz band."""
    window = torch.hann_window(256, device=wave.device)
    power = torch.stft(wave, 256, 128, window=window, return_complex=True).abs().square()
    return (power[:, :128].unflatten(1, (8, 16)).mean(2) + 1e-8).log().transpose(1, 2)


class Tilt(nn.Module):
    """Scores audio with little high-frequency energy as bona fide. Its columns are (spoof, bona fide)."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 2)
        with torch.no_grad():
            self.head.weight.zero_()
            self.head.bias.zero_()
            self.head.weight[1, 0], self.head.weight[0, 6] = 0.3, 0.3

    def forward(self, wave):
        embedding = compute_band_levels(wave).mean(1)
        return self.head(embedding), embedding


class SwappedTilt(Tilt):
    def forward(self, wave):
        logits, embedding = super().forward(wave)
        return logits.flip(1), embedding


class LogProbabilities(Tilt):
    def forward(self, wave):
        return super().forward(wave)[0].log_softmax(1)


class EmbeddingFirst(Tilt):
    def forward(self, wave):
        return super().forward(wave)[::-1]


class EmbedsEachFrame(Tilt):
    def forward(self, wave):
        return super().forward(wave)[0], compute_band_levels(wave).mT


class FirstTwoSeconds(Tilt):
    def forward(self, wave):
        return super().forward(wave[:, :32_000])


class NanOnSilence(Tilt):
    def forward(self, wave):
        return super().forward(wave / wave.abs().max())


class DiesOnce(Tilt):
    """Kills the first Ray worker that finds the file named by TOY_FUSE, after 20 forward passes."""

    calls = 0

    def forward(self, wave):
        self.calls += 1
        if "RAY_JOB_ID" in os.environ and self.calls > 20:
            with suppress(FileNotFoundError):
                Path(os.environ["TOY_FUSE"]).unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(wave)


class OneSpot(nn.Module):
    """An LSTM with attention that reads only 3 to 4 kHz, from 0.8 to 1.2 s."""

    def __init__(self):
        super().__init__()
        self.lstm, self.attention, self.head = nn.LSTM(1, 8, batch_first=True), nn.Linear(8, 1), nn.Linear(8, 2)

    def forward(self, wave):
        states = self.lstm(compute_band_levels(wave)[:, 100:150, 3:4] / 4)[0]
        return 10 * self.head((self.attention(states).softmax(1) * states).sum(1))
