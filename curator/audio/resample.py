"""FFT resampling that preserves the whole band.

Common resamplers attenuate the last few hundred hertz below Nyquist. CMs are sensitive there: a round trip through
such a filter moves the released LCNN's scores by 10 to 20. Spans are short, so a brick-wall filter is affordable.
"""

import math

import numpy as np

from curator.types import SAMPLE_RATE, Floats

_GUARD_SECONDS = 0.1  # heuristic zero padding, so that the span's end does not wrap around to its start


def resample_waveform(wave: Floats, rate: int) -> Floats:
    if rate == SAMPLE_RATE:
        return wave
    rate_gcd = math.gcd(rate, SAMPLE_RATE)
    periods = _round_up_for_fft(math.ceil((len(wave) / rate + _GUARD_SECONDS) * rate_gcd))
    spectrum = np.fft.rfft(wave, periods * rate // rate_gcd, norm="forward")
    resampled = np.fft.irfft(spectrum, periods * SAMPLE_RATE // rate_gcd, norm="forward")
    return resampled[: round(len(wave) * SAMPLE_RATE / rate)].astype(np.float32)


def _round_up_for_fft(count: int) -> int:
    """Round `count` up to a power of two times an integer of at most 16."""
    step = 1 << max(0, count.bit_length() - 4)
    return -(-count // step) * step
