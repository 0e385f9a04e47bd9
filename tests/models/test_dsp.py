"""Filter banks and resampling, against SciPy, `transformers` and closed forms."""

import numpy as np
import pytest
import torch
from scipy import fft
from transformers.audio_utils import mel_filter_bank

from curator.models import dsp


@pytest.mark.parametrize(
    ("build_filters", "options"),
    [(dsp.build_htk_mel_filters, {}), (dsp.build_slaney_mel_filters, {"norm": "slaney", "mel_scale": "slaney"})],
)
def test_mel_filters_equal_those_of_transformers(build_filters, options):
    expected = mel_filter_bank(201, 40, 0, 8000, 16_000, **options)
    np.testing.assert_allclose(build_filters(201, 40), expected, atol=1e-4 * expected.max())


def test_linear_filters_sum_to_one_between_the_outer_centers():
    filters = dsp.build_linear_filters(257, 15)
    assert filters.argmax(0).tolist() == list(range(16, 256, 16))
    np.testing.assert_allclose(filters[16:241].sum(1), 1, atol=1e-6)


def test_the_dct_matrix_equals_scipys():
    np.testing.assert_allclose(dsp.build_dct_matrix(30, 20), fft.dct(np.eye(30), norm="ortho")[:, :20], atol=1e-5)


def generate_tone(frequency, sample_rate):
    return torch.sin(2 * torch.pi * frequency * torch.arange(sample_rate, dtype=torch.float64) / sample_rate).float()


@pytest.mark.parametrize(("sample_rate", "frequency"), [(8000, 3700), (22_050, 7400), (48_000, 440)])
def test_resampling_preserves_a_tone_in_the_passband(sample_rate, frequency):
    actual, expected = (
        dsp.resample_wave(generate_tone(frequency, 16_000)[None], sample_rate)[0],
        generate_tone(frequency, sample_rate),
    )
    assert len(actual) == sample_rate
    np.testing.assert_allclose(actual[500:-500], expected[500:-500], atol=2e-3)


def test_downsampling_removes_a_tone_above_the_nyquist_frequency():
    assert dsp.resample_wave(generate_tone(4400, 16_000)[None], 8000)[0, 500:-500].abs().max() < 1e-3
