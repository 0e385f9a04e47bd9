from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from curator.labels.consensus import estimate_consensus
from curator.labels.listener_advice import advise_on_listeners
from curator.labels.state import LabelState
from curator.types import BONAFIDE, CLASS_NAMES, SPOOF, Annotation

NOW = datetime.now(UTC)


def simulate_votes(recalls, trials=400, seed=0, prevalence=0.5):
    """Every annotator votes on every trial. `recalls` has each one's recall on spoof, then on bona fide."""
    rng = np.random.default_rng(seed)
    truth = (rng.random(trials) >= prevalence).astype(int)
    trial, annotator = np.divmod(np.arange(trials * len(recalls)), len(recalls))
    vote = truth[trial] ^ (rng.random(len(trial)) > np.array(recalls)[annotator, truth[trial]])
    return truth, (trial, annotator, vote, np.full(trials, -1))


def build_state(verdicts_by_trial):
    """Each trial's verdicts come from the annotators 0, 1, 2 and so on."""
    history = [
        Annotation(str(key), str(annotator), verdict, NOW, origin=f"{key} {annotator}", content_key=str(key))
        for key, verdicts in enumerate(verdicts_by_trial)
        for annotator, verdict in enumerate(verdicts)
    ]
    return LabelState(history=history, rounds={}, items=[], certainty=0.6)


@pytest.mark.parametrize(("name", "min_accuracy"), [("duck_{}.csv", 0.89), ("product_{}.csv.gz", 0.92)])
def test_real_crowd_votes_beat_their_majority(shared, name, min_accuracy):
    """The majority is right on 76 % and 90 %. A doubtful label counts as wrong."""
    votes, truth = (pd.read_csv(shared / "crowd" / name.format(part)) for part in ("answer", "truth"))
    trial, items = pd.factorize(votes.question)
    result = estimate_consensus(trial, pd.factorize(votes.worker)[0], votes.answer.to_numpy(), np.full(len(items), -1))
    classes = truth.set_index("question").truth[items]
    assert np.mean(np.abs(result.bonafide_probability - classes) <= 0.4) >= min_accuracy


@pytest.mark.parametrize("prevalence", [0, 0.02, 0.1, 0.5])
def test_the_consensus_beats_the_majority_at_any_prevalence(prevalence):
    truth, votes = simulate_votes([(r, r) for r in (0.9, 0.8, 0.7, 0.65, 0.6)], 2000, prevalence=prevalence)
    result, majority = estimate_consensus(*votes), np.bincount(votes[0], votes[2]) > 2
    assert np.mean(np.abs(result.bonafide_probability - truth) <= 0.4) > np.mean(majority == truth)
    assert result.spoof_prior == pytest.approx(prevalence, abs=0.05)


def test_picks_and_the_random_sample_have_their_own_priors():
    is_pick = np.arange(2000) < 300
    _, votes = simulate_votes([(0.8, 0.8)] * 3, 2000, prevalence=np.where(is_pick, 0.6, 0.02))
    probability = estimate_consensus(*votes, strata=is_pick.astype(int)).bonafide_probability
    has_spoof_majority = np.bincount(votes[0], votes[2]) == 1
    assert (
        probability[has_spoof_majority & is_pick].max() < 0.4 < 0.6 < probability[has_spoof_majority & ~is_pick].min()
    )


def test_single_votes_stand_where_spoofs_are_rare():
    state = build_state([["spoof"]] * 4 + [["bonafide"]] * 196)
    assert [consensus.label for consensus in state.consensus.values()] == ["spoof"] * 4 + ["bonafide"] * 196
    assert state.compute_annotator_statistics()[0].reliability is None


def test_a_tie_is_doubtful_and_a_majority_stands():
    agreed = [["spoof"] * 3] * 3 + [["bonafide"] * 3] * 9
    state = build_state([["spoof", "bonafide", "unsure"], ["spoof", "spoof", "bonafide"], *agreed])
    assert [state.consensus[key].outcome for key in "01"] == ["doubtful", "spoof"]


def test_reliability_is_measured_with_an_interval_or_not_at_all():
    contradicted = build_state([["spoof", "bonafide"]] * 3).compute_annotator_statistics()
    assert [(row.reliability, row.reliability_interval) for row in contradicted] == [(None, None)] * 2
    recalls = (0.9, 0.85, 0.8, 0.5)
    votes = simulate_votes([(recall, recall) for recall in recalls], 200)[1][2].reshape(200, -1)
    statistics = build_state(np.array(CLASS_NAMES)[votes].tolist()).compute_annotator_statistics()
    for (low, high), recall in zip((row.reliability_interval for row in statistics), recalls, strict=True):
        assert high - 0.2 < low <= recall <= high


@pytest.mark.parametrize(
    ("spoof_count", "pool_spoof_prior", "is_advised"), [(190, 0.02, True), (190, 0.4, False), (50, 0.02, False)]
)
def test_advice_where_spoof_answers_outnumber_the_spoofs(spoof_count, pool_spoof_prior, is_advised):
    state = build_state([["spoof"]] * spoof_count + [["bonafide"]] * (500 - spoof_count))
    assert ("case outcomes" in (advise_on_listeners(state, pool_spoof_prior, 2650) or "")) == is_advised


@pytest.mark.parametrize(("gold_error_count", "is_advised"), [(11, True), (1, False)])
def test_advice_where_listeners_flag_real_gold_items_as_often_as_the_pool(gold_error_count, is_advised):
    gold = [["spoof"]] * gold_error_count + [["bonafide"]] * (30 - gold_error_count)
    state = build_state(gold + [["spoof"]] * 38 + [["bonafide"]] * 62)
    state = replace(state, train_gold_labels=dict.fromkeys(map(str, range(30)), "bonafide"))
    assert bool(advise_on_listeners(state, None, 2650)) == is_advised


def test_each_annotators_class_bias_is_estimated():
    recalls = [(0.95, 0.5), (0.5, 0.95), (0.8, 0.8), (0.9, 0.7), (0.7, 0.9)]
    assert estimate_consensus(*simulate_votes(recalls, 6000)[1]).recall == pytest.approx(np.array(recalls), abs=0.05)


def test_a_majority_cannot_override_a_trusted_vote():
    trial, annotator = np.array([0, 1, 1, 1, 1, 1]), np.array([0, 0, 1, 2, 3, 4])
    vote, trusted = np.array([SPOOF, SPOOF, *[BONAFIDE] * 4]), np.arange(6) == 1
    result = estimate_consensus(trial, annotator, vote, np.full(2, -1), trusted)
    assert result.bonafide_probability[0] < 0.4
    assert result.bonafide_probability[1] == pytest.approx(0)


def test_no_votes_give_probability_one_half():
    empty = np.zeros(0, int)
    assert estimate_consensus(empty, empty, empty, np.full(2, -1)).bonafide_probability.tolist() == [0.5, 0.5]
