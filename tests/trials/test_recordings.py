import numpy as np
import pytest

from curator.trials.recordings import aggregate_by_recording, compute_recording_score


def test_a_call_scores_the_lower_half_of_its_most_suspect_side():
    scores, channels = np.array([4, 5, 6, *np.linspace(0, -2.5, 6), 7]), [0] * 3 + [1] * 6 + [0]
    assert compute_recording_score(scores, channels) == pytest.approx(-2)
    rows, aggregates = aggregate_by_recording("a" * 9 + "b", scores, channels)
    assert (rows.tolist(), aggregates.tolist()) == ([8, 9], pytest.approx([-2, 7]))


def test_one_spoofed_sentence_is_caught_on_a_short_side_with_a_wide_spread():
    assert compute_recording_score(np.array([23.73, 21.57, 10.22, -13.9])) < 0


@pytest.mark.parametrize("segment_count", [6, 200])
def test_one_spoofed_sentence_is_not_diluted(segment_count):
    scores = np.random.default_rng(0).normal(15, 3, segment_count)
    assert compute_recording_score(scores) > 10
    assert compute_recording_score(np.append(scores, -15)) < 0


def test_a_wholly_spoofed_side_scores_below_a_bonafide_one_with_one_weak_segment():
    bonafide = np.array([4.2, 3.6, 4.5, 3.9, 4.8, 3.3, 2.6])
    assert compute_recording_score(np.linspace(2.7, 3.3, 7)) < compute_recording_score(bonafide)
