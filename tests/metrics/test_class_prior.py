import numpy as np
import pytest

from curator.metrics.class_prior import estimate_class_prior
from curator.metrics.rejection import find_rejection_threshold, sample_bonafide_rows


def draw_pool(spoof_fraction, rng):
    is_spoof = rng.random(4000) < spoof_fraction
    return 10 * (rng.standard_normal(4000) - 3.5 * is_spoof) + 7, is_spoof


@pytest.mark.parametrize("spoof_fraction", [0, 0.02, 0.1, 0.5])
@pytest.mark.parametrize("error_rate", [0, 0.3])
def test_the_prior_is_estimated_from_labels_that_favour_low_scores(spoof_fraction, error_rate):
    rng = np.random.default_rng(0)
    scores, is_spoof = draw_pool(spoof_fraction, rng)
    rows = np.union1d(np.argsort(scores)[:200], np.arange(400))
    labels = is_spoof[rows] ^ (rng.random(len(rows)) < error_rate)
    prior = estimate_class_prior(scores, scores[rows], labels)
    assert prior.spoof_fraction == pytest.approx(spoof_fraction, rel=0.35, abs=0.005)
    assert prior.error_rate == pytest.approx(error_rate, abs=0.05)


def test_without_labels_the_pool_counts_as_bonafide_but_uncertain():
    scores, is_spoof = draw_pool(0.5, np.random.default_rng(0))
    prior = estimate_class_prior(scores, scores[:0], is_spoof[:0])
    assert prior.spoof_fraction < 0.02 < 0.2 < prior.max_spoof_fraction


def test_the_threshold_rejects_the_requested_fraction_of_new_recordings():
    rng = np.random.default_rng(0)
    thresholds = [find_rejection_threshold(rng.random(149), 0.02) for _ in range(500)]
    assert np.mean(thresholds) == pytest.approx(0.02, abs=0.002)  # a uniform score is its own quantile


def test_the_bonafide_sample_follows_the_probabilities():
    probabilities = np.repeat([0.0, 0.25, 1.0], 20)
    rows = sample_bonafide_rows(np.arange(60.0), probabilities)
    assert np.bincount(rows // 20).tolist() == [0, 5, 20]
