"""The adoption rule and the measured gain, on arrays. benchmarks/adoption.py has the rates."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from curator.labels.splits import TrainingData
from curator.learners.gain import compute_lineage_gain
from curator.learners.validation_sets import build_pool_label_sets
from curator.metrics.adoption import PoolSummary, decide_adoption
from curator.metrics.class_prior import ClassPrior
from curator.metrics.label_checks import AurocEstimate, LabelQualityIssue, find_label_issue
from curator.metrics.validation import ValidationScores, compute_importance_weights
from curator.store.lineage import ModelRecord
from curator.types import Span, Trial


def make_dev_scores(count, candidate, seed=0, **baselines):
    """Each model is given by its true EER's normal deviate: 1.64 is 5 %, and 0.84 is 20 %."""
    rng, classes = np.random.default_rng(seed), np.arange(count) % 2
    scores = [
        separation * (2 * classes - 1) + rng.standard_normal(count) for separation in (candidate, *baselines.values())
    ]
    return ValidationScores("dev", classes, np.arange(count), scores[0], dict(zip(baselines, scores[1:], strict=True)))


@pytest.mark.parametrize("count", [10, 20, 40])
def test_small_dev_set_rarely_adopts_worse_model(count):
    assert (
        sum(
            decide_adoption([make_dev_scores(count, 0.84, seed, active=1.64)], ["active"]).adopted for seed in range(60)
        )
        <= 2
    )


def test_better_model_is_adopted_only_with_validation_data():
    assert decide_adoption([make_dev_scores(100, 1.64, active=0.4)], ["active"]).adopted
    assert "Nothing compares" in decide_adoption([], ["active"]).reason


def test_candidate_worse_than_any_baseline_is_rejected():
    decision = decide_adoption([make_dev_scores(400, 1.0, active=0.5, best=1.8)], ["active", "best"])
    assert not decision.adopted and "worse than 'best'" in decision.reason


@pytest.mark.parametrize("noisy", [False, True])
def test_a_clear_gain_on_dev_overrides_only_labels_that_may_be_wrong(noisy):
    labels = replace(make_dev_scores(400, 0.3, active=0.8), role="pool", noisy=noisy)
    assert decide_adoption([make_dev_scores(240, 1.64, active=0.8), labels], ["active"]).adopted == noisy


SCARCE_POOL = PoolSummary((950, 1000), (10, 1000), ClassPrior(0.01, 0.03, 0, 1, 0), detection_rate=0.6, is_refit=False)


def test_a_model_that_rejects_most_of_the_pool_is_replaced_without_a_measurable_eer():
    issue = LabelQualityIssue("random", "The labels look random.")
    decision = decide_adoption([], ["active"], label_issue=issue, pool=SCARCE_POOL)
    assert decision.adopted and "'active' rejects 95%" in decision.reason
    assert not decide_adoption([], ["active"], pool=replace(SCARCE_POOL, active_rejections=(50, 1000))).adopted
    uncertain = replace(SCARCE_POOL, prior=ClassPrior(0.01, 0.3, 0, 1, 0.5))
    assert not decide_adoption([], ["active"], label_issue=issue, pool=uncertain).adopted


def test_a_model_that_accepts_every_spoof_is_not_adopted():
    decision = decide_adoption([], ["active"], pool=replace(SCARCE_POOL, detection_rate=0.0))
    assert not decision.adopted and "accepts 100%" in decision.reason


def test_a_refit_on_scarce_spoofs_is_adopted_unless_it_is_shown_to_be_worse():
    refit = replace(SCARCE_POOL, active_rejections=(10, 1000), is_refit=True)
    assert decide_adoption([], ["active"], pool=refit).adopted
    for role in ("dev", "pool"):
        worse = replace(make_dev_scores(400, 0.84, active=1.64), role=role)
        assert not decide_adoption([worse], ["active"], pool=refit).adopted


def test_true_labels_with_few_spoofs_raise_no_issue():
    labels = make_dev_scores(500, 0.0, active=0.0)
    assert find_label_issue([labels]) is not None
    assert find_label_issue([replace(labels, classes=(np.arange(500) >= 4).astype(int))]) is None


def test_noisy_labels_of_a_pool_with_scarce_spoofs_raise_no_issue():
    assert find_label_issue([make_dev_scores(500, 0.0, active=0.0)], has_scarce_spoofs=True) is None


def test_copies_of_one_model_are_no_more_evidence_of_reversed_labels_than_the_model():
    labels = make_dev_scores(200, 1.64, active=0.0)
    scores = labels.baselines["active"] - 0.1 * (2 * labels.classes - 1)
    assert find_label_issue([replace(labels, baselines={"active": scores})]) is None
    assert find_label_issue([replace(labels, baselines=dict.fromkeys("abcdefgh", scores))]) is None


@pytest.mark.parametrize("is_random", [False, True])
def test_a_new_batch_is_doubted_if_it_is_random_but_not_if_it_is_hard(is_random):
    labels, rng = make_dev_scores(400, 1.3), np.random.default_rng(1)
    is_new = np.arange(400) >= 300
    new_scores = rng.permutation(labels.candidate) if is_random else 0.3 * rng.standard_normal(400)
    issue = find_label_issue(
        [replace(labels, candidate=np.where(is_new, new_scores, labels.candidate), new_mask=is_new)]
    )
    assert (issue is not None) == is_random


def test_importance_weights_correct_sampling_bias_at_threshold():
    pool = np.random.default_rng(0).standard_normal(2000)
    labelled = np.append(pool[:50], pool[np.argsort(np.abs(pool))[:200]])
    assert np.mean(np.abs(labelled)) < 0.25
    assert np.average(np.abs(labelled), weights=compute_importance_weights(labelled, pool)) == pytest.approx(
        0.8, abs=0.06
    )


@pytest.mark.parametrize(
    ("reference", "expected_name"),
    [({"gold_answers": [False] * 12}, "gold items"), ({"base_auroc": AurocEstimate(0.1, 0.05)}, "base")],
)
def test_reversed_labels_are_detected_with_uninformative_active_model(reference, expected_name):
    labels = [make_dev_scores(200, 1.64, active=0)]
    assert find_label_issue(labels) is None
    assert expected_name in find_label_issue(labels, **reference).reason


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([(-0.10, 0.03)], "worth another round"),
        ([(-0.02, 0.03)], "cannot tell yet"),
        ([(-0.01, 0.007)] * 4, "worth another round"),
        ([(0.0, 0.002)] * 4, "plateau"),
        ([(0.08, 0.02)], "labels are not helping"),
    ],
)
def test_gain_status_follows_measured_eer_changes(changes, expected):
    def make_record(step, **details):
        details |= {"labels": 200 - 100 * step // len(changes), "doubt": None, "decisions_changed": 0.05}
        return ModelRecord("model", "probe", "", None, datetime.now(UTC), None, details)

    ancestry = [make_record(step, change=[*change, 100]) for step, change in enumerate(changes)]
    assert compute_lineage_gain([*ancestry, make_record(len(changes))]).answer == expected


def make_segment(call, index, label=None):
    return Trial(0, f"{call}@{index}", "pool", call, f"{call}{index}", Span(call, None, index), 3, label, digest=call)


def test_each_label_type_gets_a_validation_set():
    bonafide = [make_segment(f"real{call}", index, "bonafide") for call in range(4) for index in range(3)]
    bags = [[make_segment(f"case{call}", index) for index in range(3)] for call in range(2)]
    annotated_clips = [make_segment(f"clip{n}", 0, label) for n, label in enumerate(["spoof", "bonafide"] * 3)]
    pool, trusted = (
        [make_segment(f"other{n}", 0) for n in range(20)],
        frozenset(trial.content_key for trial in bonafide),
    )

    def count_set_labels(annotated, **fields):
        label_sets = build_pool_label_sets(TrainingData([], annotated, [], {}, trusted=trusted, **fields), pool)
        return {label_set.name: Counter(unit[0].label for unit in label_set.units) for label_set in label_sets}

    bonafide_set = {"known-real and unlabelled trials": {"bonafide": 12, "spoof": 20}}
    assert count_set_labels(bonafide) == bonafide_set
    assert count_set_labels(bonafide + annotated_clips) == bonafide_set | {"pool labels": {"bonafide": 3, "spoof": 3}}
    assert count_set_labels(bonafide, bags=bags) == {"labelled calls": {"bonafide": 4, "spoof": 2}}
    assert count_set_labels(bonafide, picked=trusted) == {}
