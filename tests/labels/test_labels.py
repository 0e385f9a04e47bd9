import json

import numpy as np
import pandas as pd
import pytest

from curator import CuratorError, Workspace
from curator.labels.consensus import estimate_consensus
from curator.labels.splits import load_training_data
from curator.manifests.tables import write_table
from kit.sounds import load_speech, read_consensus_labels, submit_labels, write_audio, write_clips

OPPOSITE_LABEL = {"spoof": "bonafide", "bonafide": "spoof"}


@pytest.mark.parametrize(("accuracies", "min_accuracy"), [((0.9, 0.7, 0.55), 0.89), ((0.7,) * 5, 0.82)])
def test_consensus_of_simulated_annotators(accuracies, min_accuracy):
    trials, known, accuracies_by_seed = 500, 50, []
    trial, annotator = np.divmod(np.arange((trials + known) * len(accuracies)), len(accuracies))
    for seed in range(20):
        rng = np.random.default_rng(seed)
        truth = rng.integers(2, size=trials + known)
        votes = truth[trial] ^ (rng.random(len(trial)) > np.array(accuracies)[annotator])
        result = estimate_consensus(trial, annotator, votes, np.where(np.arange(len(truth)) < known, truth, -1))
        accuracies_by_seed.append(np.mean(((result.bonafide_probability > 0.5) == truth)[known:]))
    assert np.mean(accuracies_by_seed) >= min_accuracy


def test_a_measured_annotator_outweighs_two_who_guess(workspace, truth):
    workspace.select(4, votes=3, known=30, heatmaps=False)
    entries = workspace.queue()
    known = [entry.trial for entry in entries if entry.kind == "known"]
    submit_labels(workspace, truth, annotator="careful")
    for offset, name in enumerate(["hasty", "tired"]):
        assert {entry.status for entry in workspace.queue()} == {"pending"}
        correct_trials = known[offset::2]
        submit_labels(
            workspace,
            {trial: label if trial in correct_trials else OPPOSITE_LABEL[label] for trial, label in truth.items()},
            annotator=name,
        )
    assert read_consensus_labels(workspace) == {
        entry.trial: truth[entry.trial] for entry in entries if entry.kind == "pick"
    }
    status = workspace.status()
    assert [statistics.accuracy for statistics in status.annotators] == [1, 0.5, 0.5]
    assert status.agreement == pytest.approx(1 / 3)


def test_ties_unsure_and_unusable_stay_out_of_training_and_doubtful_trials_can_be_requeued(workspace):
    workspace.select(4, heatmaps=False)
    agreed, tied, unsure, unusable = trials = [entry.trial for entry in workspace.queue()]
    submit_labels(workspace, dict(zip(trials, ["spoof", "spoof", "unsure", "unusable"], strict=True)), annotator="a")
    submit_labels(workspace, {tied: "bonafide"}, [tied], annotator="b")
    assert [entry.status for entry in workspace.queue()] == ["labelled", "doubtful", "doubtful", "unusable"]
    assert [trial.name for trial in load_training_data(workspace._context).annotated] == [agreed]
    workspace.second_opinion(heatmaps=False)
    assert {(e.trial, e.kind, e.status) for e in workspace.queue()} == {
        (t, "second-opinion", "pending") for t in (tied, unsure)
    }
    submit_labels(workspace, {tied: "spoof", unsure: "bonafide"}, annotator="c")
    assert read_consensus_labels(workspace) == {
        agreed: "spoof",
        tied: "spoof",
        unsure: "bonafide",
        unusable: "unusable",
    }


def test_labelling_twice_changes_nothing_and_a_correction_keeps_its_history(workspace, truth, tmp_path):
    workspace.select(2, heatmaps=False)
    first = workspace.queue()[0].trial
    assert (
        submit_labels(workspace, truth, annotator="a").new,
        submit_labels(workspace, truth, annotator="a").unchanged,
    ) == (2, 2)
    assert submit_labels(workspace, {first: OPPOSITE_LABEL[truth[first]]}, [first], annotator="a").changed == 1
    history = pd.read_csv(workspace.export(tmp_path / "history.csv", format="history").path, dtype={"trial": str})
    history_rows = history[history.trial == first][["said", "round", "current"]].values.tolist()
    assert history_rows == [[truth[first], 1, False], [OPPOSITE_LABEL[truth[first]], 1, True]]


@pytest.mark.parametrize(("row", "message"), [("nobody,spoof", "no pool trial 'nobody'"), ("x,maybe", "not a label")])
def test_a_rejected_file_records_nothing(workspace, truth, tmp_path, row, message):
    (tmp_path / "labels.csv").write_text(f"trial,label\n{next(iter(truth))},spoof\n{row}\n")
    with pytest.raises(CuratorError, match=f"labels.csv, row 3: .*{message}"):
        workspace.label(tmp_path / "labels.csv")
    assert read_consensus_labels(workspace) == {}


@pytest.fixture
def exported_cases(shared, empty_workspace, tmp_path):
    tasks = json.loads((shared / "label-studio" / "all-tasks-export.json").read_text())
    write_clips(tmp_path / "in", [f"{task['data']['clip_id']}.wav" for task in tasks])
    empty_workspace.add(tmp_path / "in")
    return empty_workspace


@pytest.mark.parametrize(
    "name",
    ["all-tasks-export.json", "export.json", "export-min.json", "all-tasks-export.csv", "tasks-list-fields-all.json"],
)
def test_every_case_in_a_real_servers_exports(exported_cases, shared, tmp_path, name):
    exported_cases.label(shared / "label-studio" / name)
    labels = read_consensus_labels(exported_cases)
    assert labels == {
        **dict.fromkeys(["agree", "one_of_two", "with_region"], "spoof"),
        **dict.fromkeys(["skip_and_label", "edited", "same_user_twice"], "bonafide"),
        **dict.fromkeys(["disagree", "unsure"], "doubtful"),
    }
    exported_cases.label(shared / "label-studio" / name, undo=True)
    assert read_consensus_labels(exported_cases) == {}
    exported_cases.label(shared / "label-studio" / name)
    assert read_consensus_labels(exported_cases) == labels
    repeated = exported_cases.label(shared / "label-studio" / name)
    assert (repeated.new, repeated.changed, repeated.withdrawn) == (0, 0, 0)
    table = pd.read_csv(exported_cases.export(tmp_path / "out.csv").path, index_col="trial")
    assert json.loads(table.regions["with_region"]) == [[1, 1.5]]


@pytest.mark.parametrize("name", ["curated.csv", "protocol.txt"])
def test_the_curated_set_is_read_back_unchanged(workspace_with_model, tmp_path, name):
    ids = ["007", "=1+1", "a b#é", "-x", "part"]
    write_clips(tmp_path, [f"{n}.flac" for n in range(4)])
    write_audio(tmp_path / "4.flac", np.concatenate([load_speech(5), load_speech(6)]))
    rows = [(trial, f"{n}.flac", *((1, 3) if trial == "part" else ("", ""))) for n, trial in enumerate(ids)]
    write_table(tmp_path / "pool.csv", ("trial", "path", "start", "end"), rows)
    workspace_with_model.add(tmp_path / "pool.csv")
    labels = dict(zip(ids, ["spoof", "bonafide"] * 3, strict=False))
    submit_labels(workspace_with_model, labels, ids)
    path = workspace_with_model.export(tmp_path / "out" / name).path
    assert not any(line.startswith("=") for line in path.read_text().splitlines())
    other = Workspace.init(tmp_path / "other")
    other.import_model(workspace_with_model.export_model(output=tmp_path / "cm.safetensors"))
    other.add(path, "train")
    assert {trial.name: trial.label for trial in load_training_data(other._context).base} == labels
    pd.testing.assert_frame_equal(other.score().table, workspace_with_model.score().table)
