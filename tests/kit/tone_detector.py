"""A toy CM whose score is the fraction of a clip without a tone, so that a short spoof is averaged away."""

import torch
from torch import nn

SPOOF_HERTZ, UNKNOWN_HERTZ = 6500, 3500


class ToneDetector(nn.Module):
    """Scores about 5 without the tone at `SPOOF_HERTZ`, and -5 with it. Only its embedding shows `UNKNOWN_HERTZ`."""

    def forward(self, wave):
        power = torch.stft(wave, 256, 128, window=torch.hann_window(256), return_complex=True).abs().square()
        bins = [SPOOF_HERTZ * 256 // 16_000, UNKNOWN_HERTZ * 256 // 16_000]
        tone_fractions, level = (power[:, bins] > 80).float().mean(2), wave.std(1, keepdim=True)
        score = 5 - 10 * tone_fractions[:, :1] + level
        return torch.cat([-score, score], 1) / 2, torch.cat([tone_fractions, level], 1)
