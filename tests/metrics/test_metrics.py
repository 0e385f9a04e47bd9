import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from curator import CuratorError
from curator.manifests.tables import write_table
from curator.metrics import abstention, detection
from curator.metrics.calibration import fit_calibration
from curator.metrics.intervals import compute_eer_interval, compute_wilson_interval, estimate_eer_change
from curator.types import CLASS_NAMES

tied_scores = st.lists(st.integers(-4, 4), min_size=1, max_size=12).map(np.array)


@pytest.mark.parametrize(
    ("bonafide", "spoof", "expected"),
    [
        ([1, 2, 3, 4], [-2, -1, 0, 1.5], (0.25, 0.25, 0.25, 0.5, 0.602628)),
        ([1, 1, 2, 2], [0, 0, 1, 1], (0.25, 0.5, 0.5, 1.0, 0.882424)),
        ([0, 0, 0, 0], [0, 0, 0, 0], (0.5, 1.0, 1.0, 1.0, 1.0)),
    ],
)
def test_golden_vectors(bonafide, spoof, expected):
    metrics = (
        detection.compute_eer,
        detection.compute_official_eer,
        detection.compute_min_dcf,
        detection.compute_act_dcf,
        detection.compute_cllr,
    )
    assert [metric(np.array(bonafide), np.array(spoof)) for metric in metrics] == pytest.approx(expected, abs=1e-6)


def test_score_file_matches_published_metrics(shared, cli):
    directory = shared / "scores"
    asv = directory / "ASVspoof2019.LA.asv.eval.gi.trl.scores.txt"
    result = cli("evaluate", "--scores", directory / "rawgat_st_mul.txt", "--asv-scores", asv, "--json").json
    values = [result[name] for name in ("eer", "min_dcf", "act_dcf", "cllr", "min_tdcf")]
    assert values == pytest.approx([0.010601, 0.029893, 0.044395, 0.066252, 0.033539], abs=1e-6)
    assert result["eer_interval"][0] < result["eer"] < result["eer_interval"][1]
    assert [group["spoof"] for group in result["breakdown"]["attack"].values()] == [4914] * 13


def test_scores_join_keys_by_id_and_a_missing_score_is_an_error(tmp_path, cli):
    (tmp_path / "keys.tsv").write_text("filename\tcm-label\na\tbonafide\nb\tspoof\nc\tspoof\n")
    (tmp_path / "scores.txt").write_text("c -1\nb 0\na 2\n")
    command = ("evaluate", "--scores", tmp_path / "scores.txt", "--keys", tmp_path / "keys.tsv", "--json")
    assert cli(*command).json["eer"] == 0
    (tmp_path / "scores.txt").write_text("c -1\na 2\n")
    assert "no score for 1 of the 3 trials" in cli(*command).err


@given(tied_scores, tied_scores)
def test_auroc_agrees_with_scikit_learn(positive, negative):
    expected = roc_auc_score([1] * len(positive) + [0] * len(negative), np.append(positive, negative))
    assert detection.compute_auroc(positive, negative) == pytest.approx(expected)


def test_miss_rate_at_a_false_alarm_rate():
    bonafide, spoof = np.arange(5.5, 15), np.arange(10.0)
    assert [detection.compute_miss_rate_at(bonafide, spoof, rate) for rate in (0, 0.2, 0.4)] == [0.4, 0.2, 0]


def test_non_finite_scores_raise():
    with pytest.raises(CuratorError, match="NaN"):
        detection.compute_eer(np.array([np.nan]), np.array([0.0]))


def sample_gaussian_scores(seed, separation, count=300):
    labels = np.arange(count) % 2
    return np.random.default_rng(seed).standard_normal(count) + separation * labels, labels


def test_eer_interval_covers_true_eer():
    intervals = [compute_eer_interval(*sample_gaussian_scores(seed, 2)) for seed in range(20)]
    assert sum(low < 0.1587 < high for low, high in intervals) >= 17
    assert max(high - low for low, high in intervals) < 0.12


def test_grouped_eer_interval_covers_true_eer_with_correlated_errors():
    rng, calls = np.random.default_rng(0), np.arange(600) // 20
    draws = [0.8 * rng.standard_normal(30)[calls] + 0.6 * rng.standard_normal(600) + 2 * (calls % 2) for _ in range(30)]
    by_trial, by_call = (
        sum(low < 0.1587 < high for low, high in (compute_eer_interval(scores, calls % 2, groups) for scores in draws))
        for groups in (None, calls)
    )
    assert by_trial < 22 < 27 <= by_call


def test_eer_interval_has_positive_width_without_errors():
    assert compute_eer_interval(np.arange(20.0), np.arange(20) // 10) == pytest.approx((0, 0.16), abs=0.01)


def test_a_score_file_is_resampled_by_recording_and_by_speaker(tmp_path, cli):
    rng = np.random.default_rng(0)
    scores = 2 * rng.standard_normal(20).repeat(20) + rng.standard_normal(400) + 3 * (np.arange(400) // 20 % 2)

    def evaluate_scores(name, speaker, *options):
        rows = [(name(n), score, CLASS_NAMES[n // 20 % 2], speaker(n)) for n, score in enumerate(scores)]
        write_table(tmp_path / "scores.csv", ("trial", "score", "label", "speaker"), rows)
        return cli("evaluate", "--scores", tmp_path / "scores.csv", "--json", *options).json

    def format_segment_name(n):
        return f"call{n // 20}@{n % 20}.00-{n % 20 + 1}.00"

    results = (
        evaluate_scores(str, str),
        evaluate_scores(format_segment_name, str),
        evaluate_scores(str, lambda n: n // 20),
    )
    by_trial, by_call, by_speaker = (np.ptp(result["eer_interval"]) for result in results)
    assert by_call == pytest.approx(by_speaker, rel=0.1) and by_call > 2.5 * by_trial
    assert evaluate_scores(format_segment_name, str, "--by-recording")["spoof"] == 10


def test_the_paired_interval_has_the_sign_of_the_change():
    (good, labels), (bad, _) = sample_gaussian_scores(0, 3), sample_gaussian_scores(0, 1.5)
    assert (
        estimate_eer_change(good, bad, labels).interval.low > 0 > estimate_eer_change(bad, good, labels).interval.high
    )
    assert estimate_eer_change(good, 2 * good, labels).estimate == 0


def test_calibration_recovers_the_true_likelihood_ratio_at_any_prior():
    rng = np.random.default_rng(0)
    calibration = fit_calibration(10 * rng.normal(1, 1, 2000) + 5, 10 * rng.normal(-1, 1, 18_000) + 5)
    assert (calibration.scale, calibration.offset) == pytest.approx((0.2, -1), rel=0.08)


def test_wilson_interval():
    assert compute_wilson_interval(5, 50) == pytest.approx((0.0435, 0.2136), abs=1e-4)


def test_abstention_metrics():
    known, unknown = np.arange(100.0), np.array([-1, 4, 5, 50.5])
    assert abstention.compute_fpr_at_95_tpr(known, unknown) == 0.5
    assert abstention.compute_aupr(np.array([3, 1]), np.array([2])) == pytest.approx((1 + 2 / 3) / 2)
    coverage, risk = abstention.compute_risk_coverage(np.array([4, 3, 3, 1]), np.array([False, True, False, True]))
    assert (coverage.tolist(), risk.tolist()) == ([0.25, 0.75, 1], [0, 1 / 3, 0.5])
