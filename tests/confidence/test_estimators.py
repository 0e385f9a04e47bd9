import numpy as np
import pytest
from scipy.spatial.distance import cdist

from curator import CuratorError
from curator.confidence import TrainingScores, estimate_confidence
from curator.learners.network import recipes
from curator.metrics.detection import compute_auroc
from curator.types import Scores
from kit.sounds import submit_labels


def make_scores(embeddings=None, logits=None):
    count = len(logits if embeddings is None else embeddings)
    embeddings = np.zeros((count, 0)) if embeddings is None else embeddings
    return Scores(np.arange(count), np.zeros((count, 2)) if logits is None else np.array(logits, float), embeddings)


def test_max_probability_keeps_its_order_where_probabilities_saturate():
    assert estimate_confidence("max-prob", make_scores(logits=[[0, 1], [50, -50], [-100, 100]]), None).tolist() == [
        1,
        100,
        200,
    ]


def test_energy_is_plus_logsumexp():
    confidence = estimate_confidence("energy", make_scores(logits=[[0, 0], [1, 2], [1000, 1000]]), None)
    assert confidence == pytest.approx([np.log(2), 2.313262, 1000 + np.log(2)])


def test_mahalanobis_is_minus_the_squared_distance_to_the_nearest_attack():
    rng = np.random.default_rng(0)
    groups = [rng.standard_normal((4000, 3)) @ (np.eye(3) + 0.3 * rng.random((3, 3))) + 5 * n for n in range(3)]
    attacks, trials = np.repeat([0, 1, 2], 4000), 5 * rng.standard_normal((20, 3))
    distances = [cdist(trials, [rows.mean(0)], "mahalanobis", VI=np.linalg.inv(np.cov(rows.T))) for rows in groups]
    known = TrainingScores(make_scores(np.concatenate(groups)), (attacks == 0).astype(int), attacks)
    assert estimate_confidence("mahalanobis", make_scores(trials), lambda: known) == pytest.approx(
        -np.square(distances).min(0)[:, 0], rel=0.05
    )


def test_novelty_detects_small_shift_despite_high_variance_directions():
    rng = np.random.default_rng(0)
    high_variance_axes = rng.standard_normal((3, 200))

    def sample_known(count):
        return 3 * rng.standard_normal((count, 3)) @ high_variance_axes + rng.standard_normal((count, 200))

    known = TrainingScores(make_scores(sample_known(80)), np.arange(80) % 2, np.arange(80) % 2)
    confidence = estimate_confidence(
        "novelty", make_scores(np.concatenate([sample_known(100), sample_known(100) + 1.5])), lambda: known
    )
    assert compute_auroc(confidence[:100], confidence[100:]) > 0.95


@pytest.mark.parametrize(
    ("estimator", "message"), [("branch", "no confidence branch.*novelty"), ("supervised", "--unknown.*novelty")]
)
def test_unsupported_estimator_error_suggests_alternative(workspace, estimator, message):
    with pytest.raises(CuratorError, match=message):
        workspace.select(5, estimator=estimator)
    assert workspace.queue() == []


def test_supervised_estimator_never_trains_on_test_audio(workspace, corpus, truth):
    workspace.select(40, strategy="random", heatmaps=False)
    submit_labels(workspace, truth)
    workspace.add(corpus / "pool.csv", "test", name="new", unknown=True, confirm=True)  # bars the round from training
    with pytest.raises(CuratorError, match="has not trained on"):
        workspace.compare_estimators(["train", "new"], estimators="supervised")


def test_supervised_estimator_trains_on_round_until_model_has(workspace, corpus, truth, monkeypatch):
    monkeypatch.setattr(recipes, "_CROP_SECONDS", 0.5)  # a quarter of the training time
    workspace.select(40, strategy="random", heatmaps=False)
    submit_labels(workspace, truth)
    workspace.add(corpus / "dev.csv", "test", unknown=True)
    result = workspace.compare_estimators(["train", "test"], estimators="supervised")
    assert result.estimators["supervised"].auroc > 0.75
    assert workspace.using(training={"base_tolerance": 1}).retrain().adopted
    with pytest.raises(CuratorError, match="has not trained on"):
        workspace.select(5, estimator="supervised")


def test_evaluate_compares_and_plots_estimators(workspace, corpus, cli):
    workspace.add(corpus / "pool.csv", "test", unknown=True)
    result = cli(workspace, "evaluate", "--estimators", "--set", "train", "--set", "test", "--json").json
    assert (result["known"], result["unknown"], set(result["refused"])) == (48, 100, {"branch", "supervised"})
    assert result["estimators"]["novelty"]["auroc"] > 0.9
    assert result["estimators"]["energy"]["risk_coverage"][-1][0] == 1
    assert (workspace.root / "reports" / "estimators-first.png").read_bytes().startswith(b"\x89PNG")


def test_decisions_abstain_below_a_threshold_from_dev(workspace, tmp_path, cli):
    result = workspace.using(abstention={"keep": 0.75}).score("dev", decide=True)
    decided = result.table[result.table.decision != "abstain"]
    is_confident = result.table.confidence >= result.thresholds.confidence
    assert is_confident.sum() == 30 <= len(decided) < 40
    assert decided.equals(result.table[is_confident | (result.table["cm-score"] <= result.thresholds.clear_spoof)])
    assert ((decided["cm-score"] > result.thresholds.score) == (decided.decision == "bonafide")).all()
    assert "Abstained on" in cli(workspace, "score", "--decide", "-o", tmp_path / "out.tsv").out
    assert (tmp_path / "out.tsv").read_text().startswith("filename\tcm-score\tconfidence\tdecision\n")
