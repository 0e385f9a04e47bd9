import numpy as np
import pytest
from scipy import fft

from curator.models.channel_adaptation import adapt_to_channel, measure_channel
from curator.types import SAMPLE_RATE


def test_an_adapted_clip_has_the_bandwidth_levels_and_pauses_of_the_target():
    rng = np.random.default_rng(0)
    envelope = np.repeat([0.001, 0.05, 0.001], [SAMPLE_RATE, 2 * SAMPLE_RATE, SAMPLE_RATE // 2])
    spectrum = fft.rfft(envelope * rng.standard_normal(len(envelope)))
    target = measure_channel(fft.irfft(spectrum * (fft.rfftfreq(len(envelope), 1 / SAMPLE_RATE) < 3500)))
    adapted = measure_channel(adapt_to_channel(0.3 * rng.standard_normal(3 * SAMPLE_RATE), target, rng))
    assert adapted[2:] == pytest.approx(target[2:], abs=1024)
    assert adapted.speech_power.sum() == pytest.approx(target.speech_power.sum(), rel=0.3)
    assert adapted.background_power.sum() == pytest.approx(target.background_power.sum(), rel=0.4)
    assert adapted.speech_power[160:].sum() < 1e-4 * adapted.speech_power.sum()  # above 5 kHz


@pytest.mark.parametrize("wave", [np.zeros(8000), np.ones(10)])
def test_silent_and_very_short_audio_stays_finite(wave):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(8000)
    assert np.isfinite(adapt_to_channel(wave, measure_channel(noise), rng)).all()
    assert np.isfinite(adapt_to_channel(noise, measure_channel(wave), rng)).all()
