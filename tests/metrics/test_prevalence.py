from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import beta

from benchmarks.prevalence import Scenario, measure_scenario, simulate_pool
from curator.metrics.prevalence import BY_OUTCOME, RANDOM, ChannelLabels, estimate_prevalence
from curator.metrics.sampling import sample_posterior


def build_clips(scores, trusted, design=RANDOM):
    count = len(scores)
    ones, no_bags = np.ones(count, int), np.zeros(count, bool)
    return ChannelLabels(scores, np.arange(count), ones, trusted, np.zeros((count, 2)), no_bags, design * ones)


def test_the_sampler_matches_a_conjugate_posterior():
    def compute_log_likelihood(particles):
        return -50 * np.square(particles - 2).sum(1)

    particles = sample_posterior(compute_log_likelihood, dimension=3, rng=np.random.default_rng(0))
    assert particles.mean(0) == pytest.approx(200 / 101, abs=0.02)
    assert particles.std(0) == pytest.approx(101**-0.5, rel=0.15)


def test_picks_give_a_narrower_interval_than_a_random_sample_and_cover_the_truth():
    coverage, widths = measure_scenario(Scenario("rare", 0.02), range(8))
    assert coverage[0] >= 7 / 8
    assert widths[0] < 0.6 * widths[1]


def test_listeners_errors_are_not_taken_for_spoofs():
    pool = simulate_pool(Scenario("noisy", 0.02, listener_error=0.35), np.random.default_rng(0))
    result = estimate_prevalence(pool.labels)
    assert result.low <= pool.is_spoof.mean() <= result.high
    assert result.max_error_rate > 0.3


def test_a_random_sample_and_a_model_at_chance_give_the_binomial_interval():
    rng, trusted = np.random.default_rng(0), np.zeros((5000, 2), int)
    trusted[:40, 0] = trusted[40:200, 1] = 1
    result = estimate_prevalence(build_clips(rng.standard_normal(5000), trusted))
    assert (result.low, result.high) == pytest.approx(beta(40.5, 160.5).ppf([0.025, 0.975]), abs=0.015)


def test_labels_chosen_by_their_class_count_but_are_no_sample():
    rng, trusted = np.random.default_rng(0), np.zeros((1000, 2), int)
    trusted[:100, 0] = trusted[100:400, 1] = 1
    labels = build_clips(rng.standard_normal(1000), trusted)
    result = estimate_prevalence(replace(labels, design=np.where(np.arange(1000) < 100, BY_OUTCOME, RANDOM)))
    assert 0.1 <= result.low <= result.high < 0.115
