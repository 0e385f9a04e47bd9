"""Floating-point audio that holds integer sample values, because its writer did not divide by the full scale."""

from curator.errors import AudioError

_FULL_SCALES = (1.0, 2.0**15, 2.0**23, 2.0**31)  # normalized, and 16-, 24- and 32-bit integers
_HEADROOM = 32.0  # heuristic: mixing and gain take a peak at most 30 dB over its full scale


def get_full_scale(peak: float) -> float:
    """Return the divisor that normalizes audio whose largest absolute sample is `peak`."""
    for full_scale in _FULL_SCALES:
        if peak <= _HEADROOM * full_scale:
            return full_scale
    raise AudioError("out of range", f"the peak amplitude of {peak:.3g} exceeds the scale of every sample format")
