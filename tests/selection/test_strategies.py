"""The contract that every strategy meets, then each strategy's own behaviour."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curator import CuratorError
from curator.selection import PENDING, STRATEGIES, Labelled, Selection, badge, herding, run_strategy
from kit.pools import NO_LABELS, make_pool, select_rows


@pytest.mark.parametrize("name", STRATEGIES.names())
class TestContract:
    @given(
        size=st.integers(1, 30), width=st.integers(0, 6), budget=st.integers(1, 40), scale=st.sampled_from([0, 1, 1e4])
    )
    def test_returns_distinct_trials_with_reasons(self, name, size, width, budget, scale):
        rng = np.random.default_rng(size)
        pool = make_pool(scale * rng.standard_normal((size, width)), scale * rng.standard_normal(size))
        labelled = Labelled(make_pool(rng.standard_normal((4, width))).scores, np.array([0, 1, -1, -2]))
        picks = run_strategy(name, pool, labelled, budget, rng).picks
        assert len({pick.id for pick in picks} & set(pool.scores.ids)) == len(picks) == min(size, budget)
        assert all(pick.reason for pick in picks)

    def test_is_deterministic_and_does_not_modify_pool(self, name):
        embeddings = np.random.default_rng(0).standard_normal((200, 8))
        pool = make_pool(embeddings)
        assert select_rows(name, pool, 20) == select_rows(name, pool, 20)
        np.testing.assert_array_equal(pool.scores.embeddings, embeddings.astype(np.float32))


def test_contract_violation_raises(monkeypatch):
    monkeypatch.setitem(STRATEGIES._parts, "lazy", lambda *_: Selection([], 0))
    with pytest.raises(CuratorError, match="did not return 2 distinct"):
        select_rows("lazy", make_pool(np.eye(3)), 2)


def test_lowest_confidence_is_sorted_and_remove_confident_excludes_most_confident():
    pool = make_pool(np.eye(6), [5, -1, 9, 2, -8, 0.5])
    assert select_rows("lowest-confidence", pool, 3) == [5, 1, 3]
    assert {row for seed in range(20) for row in select_rows("remove-confident", pool, 2, seed=seed)} == {0, 1, 3, 5}


def test_badge_draws_in_proportion_to_squared_distance():
    points = np.array([[10.0], [9], [8], [7]])
    second_seeds = [badge._sample_seeds(points, 2, np.random.default_rng(seed))[1] for seed in range(1500)]
    assert np.bincount(second_seeds) / 1500 == pytest.approx(np.array([0, 1, 4, 9]) / 14, abs=0.04)


def test_badge_starts_from_the_largest_gradient():
    assert select_rows("badge", make_pool([[1, 0], [0, 3], [100, 0]], [0, 0, 9]), 1) == [1]


def test_lazy_herding_equals_exhaustive_greedy():
    rng = np.random.default_rng(0)
    points, uncertainty = rng.standard_normal((150, 3)), rng.random(150)
    kernel, coverage, expected = np.exp(-np.square(points[:, None] - points).sum(2)), np.zeros(150), []
    for _ in range(10):
        expected.append(int(((kernel - coverage).clip(0) @ uncertainty).argmax()))
        coverage = np.maximum(coverage, kernel[expected[-1]])
    assert herding._maximize_coverage(points, uncertainty, np.zeros((0, 3)), 1.0, 10) == expected


def make_clusters(count, size, seed=0):
    rng = np.random.default_rng(seed)
    return np.repeat(rng.standard_normal((count, 32)), size, 0) + 0.3 * rng.standard_normal((count * size, 32))


def test_frontier_covers_new_domain_despite_high_confidence():
    pool = make_pool(make_clusters(10, 40), np.repeat([0.1, *[30] * 9], 40) + np.arange(400) / 1000)
    assert len({row // 40 for row in select_rows("lowest-confidence", pool, 12)}) == 1
    assert len({row // 40 for row in select_rows("frontier", pool, 12)}) >= 9


def make_labelled_pool(spoof_fraction):
    """Return a pool whose lowest rows are spoofed, and true labels of a uniform sample. The threshold is far off."""
    rng, scores = np.random.default_rng(0), np.arange(1000) / 100 + 20
    labelled = make_pool(rng.standard_normal((100, 32)), scores[::10]).scores
    classes = (np.arange(100) >= 100 * spoof_fraction).astype(int)
    return make_pool(rng.standard_normal((1000, 32)), scores), Labelled(labelled, classes)


@pytest.mark.parametrize("spoof_fraction", [0, 0.02])
def test_frontier_takes_the_lowest_scores_while_spoofs_are_scarce(spoof_fraction):
    pool, labelled = make_labelled_pool(spoof_fraction)
    assert select_rows("frontier", pool, 20, labelled) == list(range(20))


def test_frontier_refines_the_boundary_that_the_labels_show_when_spoofs_are_common():
    pool, labelled = make_labelled_pool(0.5)
    assert all(400 < row < 600 for row in select_rows("frontier", pool, 20, labelled))


def test_frontier_searches_one_segment_of_each_side_by_held_out_score():
    pool, labelled = make_labelled_pool(0.02)
    pool = replace(pool, sides=np.arange(1000) // 5, held_out_scores=pool.scores.values[::-1])
    assert select_rows("frontier", pool, 10, labelled) == list(range(999, 949, -5))


def test_frontier_starts_with_the_sides_whose_segments_are_all_atypical():
    embeddings = np.random.default_rng(0).standard_normal((1000, 32))
    embeddings[500:505, :4] += 3  # a rare voice
    embeddings[7::50, 4:] *= 4  # single noisy segments, which are further from the pool
    pool = replace(make_pool(embeddings), sides=np.arange(1000) // 5)
    sides = [row // 5 for row in select_rows("frontier", pool, 20)]
    assert (sides[0], len(set(sides))) == (100, 20)


def test_frontier_avoids_duplicates_silence_and_pending_trials():
    distinct = np.random.default_rng(0).standard_normal((60, 32))
    pool = make_pool(np.repeat(distinct, 5, 0), speech=np.repeat(np.arange(60) >= 10, 5))
    pending = Labelled(make_pool(distinct[10:20]).scores, np.full(10, PENDING))
    assert sorted(row // 5 for row in select_rows("frontier", pool, 40, pending)) == list(range(20, 60))


def test_partitioned_selection_returns_exact_budget():
    pool = make_pool(np.random.default_rng(0).standard_normal((2600, 4)))
    assert len(run_strategy("frontier", pool, NO_LABELS, 2500, np.random.default_rng(0)).picks) == 2500
