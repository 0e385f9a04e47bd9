"""Statistics of the voice's excitation: the residual of speech after its spectral envelope is divided out.

Generators copy the envelope well. They copy less well the shape of each glottal pulse and its timing across
frequency, which depend little on the speaker or the words. The band statistics follow those of McDermott &
Simoncelli's sound textures (Neuron, 2011), on the time scale of one pitch period.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from curator.models.base import Outputs, average_frames, standardize_waveform
from curator.models.buffers import build_inverse_dft_matrix, register_constants
from curator.models.extractors.base import FeatureExtractor
from curator.models.hardware import use_full_precision
from curator.models.padding import PaddedBatch, create_mask
from curator.types import SAMPLE_RATE

# These heuristics define the features: changing one changes the scores of stored probes.
_FFT_SIZE = 512  # 32 ms frames
_HOP = _FFT_SIZE // 2  # overlap-add of Hann windows needs half overlap
_BIN_COUNT = _FFT_SIZE // 2 + 1
_END_PADDING = 3 * _HOP  # so that the shortest clip has frames to compare
_SMOOTHED_BINS = 9  # width of the moving average that removes harmonics from the envelope
_CEPSTRUM_LENGTH = 24  # gives an envelope that follows formants, and not harmonics
_PITCH_LAGS = slice(32, 256)  # 500 to 63 Hz
_BAND_EDGES_HZ = (0, 150, 350, 600, 900, 1300, 1800, 2400, 3000, 3700, 4600, 5700, 6900, 8000)
_VOICING_EDGES_HZ = (-400, 300, 1000, 2000, 3200)  # the bands in which periodicity is measured
_VOICING_BINS = _VOICING_EDGES_HZ[-1] * _FFT_SIZE // SAMPLE_RATE + 1  # higher bins have no weight in those bands
_VOICING_THRESHOLD = 0.3  # the periodicity at which a frame counts as half voiced
_VOICING_SLOPE = 20.0  # of the sigmoid from periodicity to a frame's voiced weight
_LOUDNESS_SLOPE = 1.5  # of the sigmoid from log power to a frame's loud weight
# Gabor filters, as center and standard deviation in Hz. They are wide, so that their outputs resolve single pulses.
_FILTERS = (
    (250, 150), (600, 200), (1000, 220), (1500, 260), (2100, 300),
    (2800, 330), (3500, 350), (4400, 450), (5500, 500), (6800, 550),
)  # fmt: skip
_TAP_COUNT = 64  # the Gabor filters' length: 4 ms
_STRIDE = 4  # decimation of their outputs
_OUTPUTS_PER_ROW = _TAP_COUNT // _STRIDE
_PHASE_BANDS = 2  # the lowest bands also keep their waveforms, which locate a pulse within its period
_LAGS = (0, 1, 2, 4, 7, 12)  # of the correlations, in strides: up to 3 ms
_FLOOR = 1e-6  # guards divisions and square roots
_LOG_FLOOR = 1e-3  # guards logarithms and weights
_RIPPLE_FLOOR = 0.3  # keeps spectral nulls from dominating the statistics and their gradients
_RIPPLE_CHANGE_FLOOR = 1.0  # the same for tiny frame-to-frame changes of the ripple
_DELTA_FLOOR = 0.7  # the same for the first difference of a band's level
_DELTA_DELTA_FLOOR = 1.2  # the same for its second difference


class Excitation(FeatureExtractor):
    """Returns `timing` (correlations between bands), `pulses` (their moments) and `harmonics` (spectral detail)."""

    integration_step_factor = 3 / 4  # a heuristic: its features vary smoothly along the integration path
    window: Tensor
    synthesis: Tensor
    smoothing: Tensor
    to_cepstra: Tensor
    from_cepstra: Tensor
    bands: Tensor
    voicing_bands: Tensor
    pitch_cosines: Tensor
    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        register_constants(self, **_build_tables())

    def describe_features(self) -> str:
        return "excitation statistics"

    def forward(self, wave: Tensor) -> Outputs:
        with use_full_precision(wave):
            return self._compute_statistics(standardize_waveform(wave, epsilon=1e-12))

    def infer_batch(self, clips: Sequence[Tensor]) -> Outputs:
        """Run one padded batch, in which the padding's frames have no weight."""
        batch = PaddedBatch.from_clips(clips)
        return self._compute_statistics(batch.standardize_waves(epsilon=1e-12), batch.lengths)

    def _compute_statistics(self, wave: Tensor, lengths: Tensor | None = None) -> Outputs:
        frames = functional.pad(wave, (_HOP, _END_PADDING)).unfold(1, _FFT_SIZE, _HOP)
        mask = None if lengths is None else create_mask((lengths + _END_PADDING) // _HOP, frames.shape[1])
        spectrum = torch.fft.rfft(frames * self.window)
        real, imaginary = spectrum.real, spectrum.imag
        power = real.square() + imaginary.square() + _FLOOR
        cepstra = (power @ self.smoothing).log() / 2 @ self.to_cepstra
        log_envelope, phase = (cepstra @ self.from_cepstra).chunk(2, 2)
        gain, cosine, sine = (-log_envelope).exp(), phase.cos(), phase.sin()
        real, imaginary = real * gain, imaginary * gain
        flat_power = real.square() + imaginary.square()
        periodicity = self._compute_periodicity(flat_power)
        weights = _compute_frame_weights(power, periodicity, mask)

        # The envelope is removed twice: as a zero-phase filter, and as the minimum-phase one that a vocal tract is.
        flattened = self._synthesize_blocks(real, imaginary)
        residual = self._synthesize_blocks(real * cosine + imaginary * sine, imaginary * cosine - real * sine)
        hop_weights = (weights[..., 1:] + weights[..., :-1]) / 2
        hop_mask = None if mask is None else mask[:, 1:]
        timing, pulses = zip(
            *(self._compute_texture(blocks, hop_weights, hop_mask) for blocks in (residual, flattened)), strict=True
        )
        detail = self._compute_detail(power, (flat_power + _RIPPLE_FLOOR).log())
        return {
            "timing": torch.cat(timing, 1),
            "pulses": torch.cat(pulses, 1),
            "harmonics": _pool_weighted(torch.cat([periodicity, detail], 2), weights, mask),
        }

    def _compute_periodicity(self, power: Tensor) -> Tensor:
        """Return (batch, frames, bands): the peak of each low band's normalized autocorrelation."""
        autocorrelation = power[..., :_VOICING_BINS] @ self.pitch_cosines
        peaks = autocorrelation.unflatten(2, (self.voicing_bands.shape[1], -1)).amax(3)
        return peaks / (power @ self.voicing_bands + _FLOOR)

    def _compute_detail(self, power: Tensor, ripple: Tensor) -> Tensor:
        """Return the depth of the harmonics, and the frame-to-frame change of it and of each band's level."""
        delta = _diff_frames((power @ self.bands).log())
        depth = [ripple @ self.bands, (ripple.square() @ self.bands + _LOG_FLOOR).log()]
        ripple_change = _smooth_abs(_diff_frames(ripple), _RIPPLE_CHANGE_FLOOR) @ self.bands
        dynamics = [
            _smooth_abs(delta, _DELTA_FLOOR).log(),
            _smooth_abs(_diff_frames(delta), _DELTA_DELTA_FLOOR).log(),
            2 * (delta / 2).tanh(),
        ]
        return torch.cat([*depth, ripple_change, *dynamics], 2)

    def _synthesize_blocks(self, real: Tensor, imaginary: Tensor) -> Tensor:
        """Return (batch, frames - 1, `_HOP`): the waveform of the spectra, by overlap-add."""
        if torch.compiler.is_exporting():
            frames = torch.cat([real, imaginary], 2) @ self.synthesis
        else:
            frames = torch.fft.irfft(torch.complex(real, imaginary), _FFT_SIZE)
        return frames[:, 1:, :_HOP] + frames[:, :-1, _HOP:]

    def _apply_filters(self, blocks: Tensor) -> Tensor:
        """Return (batch, 2 x bands, time). `conv1d` gives the same, but compiles a kernel for each clip length."""
        padding = (_TAP_COUNT - _STRIDE) // 2
        rows = functional.pad(blocks.flatten(1), (padding, _TAP_COUNT - padding)).unflatten(1, (-1, _TAP_COUNT))
        outputs = torch.cat([rows[:, :-1], rows[:, 1:]], 2) @ self.filters
        return outputs.unflatten(2, (-1, _OUTPUTS_PER_ROW)).transpose(1, 2).flatten(2)

    def _compute_texture(self, blocks: Tensor, weights: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the lagged correlations between the bands of voiced speech, and each band's moments."""
        in_phase, quadrature = self._apply_filters(blocks).chunk(2, 1)
        envelopes = (in_phase.square() + quadrature.square() + _FLOOR**2).sqrt()
        tracks = torch.cat([envelopes, in_phase[:, :_PHASE_BANDS], quadrature[:, :_PHASE_BANDS]], 1)
        tracks, mean, deviation = _standardize_blocks(tracks.unflatten(2, (-1, _HOP // _STRIDE)))
        if mask is not None:
            tracks, weights = tracks * mask[:, None, :, None], weights * mask[:, None]

        voiced = (tracks * (weights[:, :1, :, None] * (_STRIDE / _HOP))).flatten(2)
        padded, length = functional.pad(tracks.flatten(2), (0, max(_LAGS))), voiced.shape[2]
        lagged = torch.cat([padded[..., lag : lag + length] for lag in _LAGS], 1)
        timing = (voiced @ lagged.mT).unflatten(2, (len(_LAGS), -1)).transpose(1, 2).flatten(1)

        modulation = (deviation[:, : len(_FILTERS)] / mean[:, : len(_FILTERS)]).log()[..., 0]
        moments = [modulation, *_compute_moments(tracks), *_compute_moments(_standardize_blocks(blocks[:, None])[0])]
        return timing, _pool_weighted(torch.cat(moments, 1).mT, weights, mask)


def _compute_frame_weights(power: Tensor, periodicity: Tensor, mask: Tensor | None) -> Tensor:
    """Return (batch, 3, frames): weights of the voiced, the unvoiced and the quiet frames, each summing to 1."""
    level = power.sum(2).log()
    loud = torch.sigmoid(_LOUDNESS_SLOPE * (level - average_frames(level[..., None], mask)))
    voiced = torch.sigmoid(_VOICING_SLOPE * (periodicity[..., :2].mean(2) - _VOICING_THRESHOLD))
    weights = torch.stack([loud * voiced, loud * (1 - voiced), 1 - loud], 1) + _LOG_FLOOR
    weights = weights if mask is None else weights * mask[:, None]
    return weights / weights.sum(2, keepdim=True)


def _pool_weighted(frames: Tensor, weights: Tensor, mask: Tensor | None) -> Tensor:
    """Return the mean and standard deviation of (batch, frames, d) `frames` under each row of `weights`."""
    global_mean = average_frames(frames, mask)[:, None]
    centered = frames - global_mean
    mean = weights @ centered
    deviation = ((weights @ centered.square() - mean.square()).clamp(min=0) + _FLOOR).sqrt()
    return torch.cat([mean + global_mean, deviation], 1).flatten(1)


def _diff_frames(frames: Tensor) -> Tensor:
    return functional.pad(frames[:, 1:] - frames[:, :-1], (0, 0, 1, 0))


def _smooth_abs(values: Tensor, floor: float) -> Tensor:
    """Return the absolute value, smoothed near 0 so that it is at least `floor`."""
    return (values.square() + floor**2).sqrt()


def _standardize_blocks(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean = blocks.mean(-1, keepdim=True)
    centered = blocks - mean
    deviation = (centered.square().mean(-1, keepdim=True) + _FLOOR).sqrt()
    return centered / deviation, mean, deviation


def _compute_moments(z_scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return each block's skewness and log kurtosis."""
    squares = z_scores.square()
    return (squares * z_scores).mean(-1), (squares.square().mean(-1) + _LOG_FLOOR).log()


def _build_triangular_filters(edges: tuple[int, ...]) -> Tensor:
    """Return (bins, bands): each band peaks at one of `edges` and ends at the adjacent ones."""
    frequencies = torch.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE, dtype=torch.float64)
    ramps = torch.stack([((frequencies - low) / (high - low)).clamp(0, 1) for low, high in pairwise(edges)], 1)
    return ramps[:, :-1] - ramps[:, 1:]


def _build_gabor_filters() -> Tensor:
    """Return a Toeplitz matrix from 2 x taps samples to `_OUTPUTS_PER_ROW` outputs of each cosine and sine filter."""
    centers, widths = torch.tensor(_FILTERS, dtype=torch.float64).T[..., None]
    radians = 2 * torch.pi * (torch.arange(_TAP_COUNT) - (_TAP_COUNT - 1) / 2) / SAMPLE_RATE
    windows = functional.normalize((-(radians * widths).square() / 2).exp())
    filters = torch.cat([windows * (radians * centers).cos(), windows * (radians * centers).sin()])
    shifted = [functional.pad(filters, (shift, _TAP_COUNT - shift)) for shift in range(0, _TAP_COUNT, _STRIDE)]
    return torch.stack(shifted, 1).flatten(0, 1).T


def _build_tables() -> dict[str, Tensor]:
    angles = 2 * torch.pi * torch.outer(torch.arange(_FFT_SIZE).double(), torch.arange(_BIN_COUNT).double()) / _FFT_SIZE
    fourier = torch.cat([angles.cos(), -angles.sin()], 1)
    synthesis = build_inverse_dft_matrix(_FFT_SIZE)
    folding = functional.pad(torch.full((_CEPSTRUM_LENGTH - 1, 1), 2.0), (0, 0, 1, 0), value=1.0)
    bands, voicing_bands = _build_triangular_filters(_BAND_EDGES_HZ), _build_triangular_filters(_VOICING_EDGES_HZ)
    identity = torch.eye(_BIN_COUNT)[None]
    return {
        "window": torch.hann_window(_FFT_SIZE),
        "synthesis": synthesis,
        "smoothing": functional.avg_pool1d(identity, _SMOOTHED_BINS, 1, _SMOOTHED_BINS // 2, False, False)[0],
        "to_cepstra": synthesis[:_BIN_COUNT, :_CEPSTRUM_LENGTH],
        # Folding the cepstrum onto positive quefrencies gives the log magnitude and the minimum phase.
        "from_cepstra": fourier[:_CEPSTRUM_LENGTH] * folding,
        "bands": bands / bands.sum(0),
        "voicing_bands": voicing_bands,
        "pitch_cosines": (voicing_bands[..., None] * angles.cos()[_PITCH_LAGS].T[:, None]).flatten(1)[:_VOICING_BINS],
        "filters": _build_gabor_filters(),
    }
