import numpy as np
import pandas as pd
import pytest

from curator import CuratorError
from curator.labels.splits import load_training_data
from curator.loops import simulate
from curator.loops.simulate import interpolate_label_count
from curator.loops.simulated_annotators import Answer, ReplayAnnotators


def test_simulation_matches_real_loop_and_does_not_modify_workspace(workspace, corpus, truth, cli):
    options = ("--rounds", 2, "--budget", 20, "--seeds", 1, "--no-extend", "--json")
    result = cli(workspace, "simulate", "--truth", corpus / "pool.csv", *options).json
    assert (workspace.status().rounds, len(workspace.models()), len(list((workspace.root / "cache").glob(".*")))) == (
        [],
        1,
        0,
    )
    assert (result["labels"], list(result["strategies"])) == ([0, 20, 40], ["frontier", "random"])
    run = result["strategies"]["frontier"]["runs"][0]
    for number in (1, 2):
        workspace.select(20, heatmaps=False)
        picks = [entry.trial for entry in workspace.queue()]
        assert picks == run["picks"][number]
        workspace.label(
            pd.DataFrame({"trial": picks, "label": [truth[trial] for trial in picks]}), annotator="simulated"
        )
        workspace.retrain()
        assert workspace.evaluate().eer == pytest.approx(run["eer"]["dev"][number])
    assert run["eer"]["dev"][2] < run["eer"]["dev"][0]
    second_result = workspace.simulate(
        corpus / "pool.csv", strategies=["random"], rounds=1, budget=5, seeds=1, extend=False
    )
    assert second_result.model == result["model"]


def test_recorded_votes_are_replayed_and_count_against_budget(workspace, truth, tmp_path):
    opposite = {"bonafide": "spoof", "spoof": "bonafide"}
    rows = [
        (trial, name, opposite.get(label, label) if name == "contrary" else label)
        for trial, label in truth.items()
        for name in ("ann", "bo", "contrary")
    ]
    pd.DataFrame(rows, columns=["trial", "annotator", "label"]).to_csv(votes := tmp_path / "votes.csv", index=False)
    result = workspace.simulate(
        answers=votes, votes=3, strategies=["random"], rounds=1, budget=152, seeds=1, extend=False
    )
    curve = result.strategies["random"]
    assert (result.labels, len(curve.runs[0].picks[1])) == ([0, 150], 50)
    assert curve.eer[1] < curve.eer[0]
    with pytest.raises(CuratorError, match="more than 3 votes"):
        workspace.simulate(answers=votes, votes=4)
    with pytest.raises(CuratorError, match="Replay votes with --answers"):
        workspace.simulate(votes)


def test_simulation_and_retrain_use_same_training_data_with_several_votes(workspace, truth, tmp_path, monkeypatch):
    rng, opposite = np.random.default_rng(0), {"bonafide": "spoof", "spoof": "bonafide"}
    rows = [
        (trial, name, rng.choice([label, opposite[label], "unsure"], p=[0.7, 0.2, 0.1]))
        for trial, label in truth.items()
        for name in ("ann", "bo", "cy")
    ]
    votes = pd.DataFrame(rows, columns=["trial", "annotator", "label"])
    votes.to_csv(tmp_path / "votes.csv", index=False)
    simulated_data, train_candidate = [], simulate.train_and_validate_candidate

    def record_data(context, models, data, *arguments, **options):
        simulated_data.append(data)
        return train_candidate(context, models, data, *arguments, **options)

    monkeypatch.setattr(simulate, "train_and_validate_candidate", record_data)
    workspace = workspace.using(selection={"audit": 0.2})
    result = workspace.simulate(answers=tmp_path / "votes.csv", votes=3, rounds=2, budget=75, seeds=1, extend=False)
    run = result.strategies["frontier"].runs[0]
    for number, simulated in zip((1, 2), simulated_data, strict=False):
        workspace.select(25, votes=3, heatmaps=False)
        assert [entry.trial for entry in workspace.queue()] == run.picks[number]
        workspace.label(votes[votes.trial.isin(run.picks[number])])
        expected = load_training_data(workspace._context)
        assert simulated.annotated == expected.annotated
        assert simulated.probabilities == pytest.approx(expected.probabilities)
        assert {key: sorted(verdicts) for key, verdicts in simulated.votes.items()} == {
            key: sorted(verdicts) for key, verdicts in expected.votes.items()
        }
        assert simulated.random_sample == expected.random_sample != frozenset()
        workspace.retrain()
        assert workspace.evaluate().eer == pytest.approx(run.eer["dev"][number])
    assert len(simulated_data) == 4


def test_replayed_annotator_depends_only_on_seed():
    replayed = ReplayAnnotators({"ab": [Answer(name, "spoof") for name in "abc"]})
    annotators = [replayed.draw_answers("ab", votes=1, seed=seed)[0].annotator for seed in (*range(20), 0)]
    assert (set(annotators), annotators[-1]) == (set("abc"), annotators[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "--truth FILE"), ({"votes": 0}, "--votes"), ({"output": "curves.csv"}, "png"), ({"noise": 2}, "--noise")],
)
def test_invalid_options_raise(workspace, options, message):
    with pytest.raises(CuratorError, match=message):
        workspace.simulate(**options)


def test_truth_file_for_other_audio_raises(workspace, corpus):
    with pytest.raises(CuratorError, match="is in the pool"):
        workspace.simulate(corpus / "dev.csv")


def test_label_count_is_interpolated():
    curve = np.array([0.3, 0.2, 0.1])
    assert [interpolate_label_count([0, 100, 300], curve, target) for target in (0.4, 0.15, 0.05)] == [0, 200, None]
