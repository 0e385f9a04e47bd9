import numpy as np
import pandas as pd
import pytest

from curator.evaluation.measures import evaluate_rows
from curator.evaluation.summary import read_current_evaluation
from curator.manifests.scores import ScoreRow
from kit.sounds import submit_labels, write_clips


def build_rows(scores, label, **attributes):
    return [ScoreRow(f"{label}{attributes}{index}", score, label, attributes) for index, score in enumerate(scores)]


def test_reversed_polarity_gets_a_hint():
    low, high = np.arange(20.0), np.arange(20.0) + 15
    assert evaluate_rows(build_rows(high, "bonafide") + build_rows(low, "spoof")).notes == []
    result = evaluate_rows(build_rows(low, "bonafide") + build_rows(high, "spoof"))
    assert result.eer == 0.875
    assert "polarity" in result.notes[0]
    assert "12.50 %" in result.notes[0]


def test_a_small_group_can_be_the_worst_and_its_interval_covers_the_truth():
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(20):
        rows = build_rows(rng.normal(0, 1, 100), "bonafide") + build_rows(rng.normal(-6, 1, 50), "spoof", attack="a")
        worst = evaluate_rows(rows + build_rows(rng.normal(-1, 1, 5), "spoof", attack="rare")).worst_group
        assert (worst.column, worst.name, worst.metrics.spoof) == ("attack", "rare", 5)
        is_covered.append(worst.metrics.eer_interval.low <= 0.3085 <= worst.metrics.eer_interval.high)
    assert np.mean(is_covered) >= 0.9


def test_a_pools_labels_give_an_evaluation_and_a_prevalence(workspace, truth, cli):
    workspace.remove_set("dev", confirm=True)
    workspace.select(40, strategy="lowest-confidence", heatmaps=False)
    submit_labels(workspace, truth, trusted=True)
    labels = [entry.label for entry in workspace.queue()]
    result = workspace.evaluate()
    assert (result.set, result.bonafide, result.spoof) == ("pool", labels.count("bonafide"), labels.count("spoof"))
    summary = read_current_evaluation(workspace._context)
    assert (summary.eer_interval, summary.notes) == (result.eer_interval, result.notes)

    prevalence, names = cli(workspace, "prevalence", "--json").json, workspace.score("pool").table.filename
    assert prevalence["low"] <= np.mean([truth[name] == "spoof" for name in names]) <= prevalence["high"]
    assert prevalence["high"] - prevalence["low"] < 0.5
    submit_labels(workspace, truth, list(names), trusted=True)
    assert read_current_evaluation(workspace._context) is None
    exact = workspace.prevalence()
    assert exact.low == exact.high == pytest.approx(np.mean([truth[name] == "spoof" for name in names]))


def test_speakers_shared_with_the_training_data_get_a_note(workspace_with_model, tmp_path):
    for role, voice, speakers in (("train", "june", ["ann", "bo"]), ("dev", "carlo", ["bo", "cy"])):
        paths = write_clips(tmp_path / role, ["a.wav", "b.wav"], speaker=voice)
        table = pd.DataFrame({"path": paths, "label": ["spoof", "bonafide"], "speaker": speakers})
        table.to_csv(tmp_path / f"{role}.csv", index=False)
        workspace_with_model.add(tmp_path / f"{role}.csv", role)
    assert any("1 of these 2 speakers" in note for note in workspace_with_model.evaluate().notes)
