"""Workspaces and model files of released formats open without loss. `fixtures/freeze.py` creates the archives."""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import pytest
from fixtures.freeze import snapshot_workspace

from curator import Workspace, load_model, read_audio
from curator.labels.state import read_label_state
from kit.sounds import submit_labels

ARCHIVES = sorted(Path(__file__).parent.with_name("fixtures").glob("format-*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.split(".")[0])
def frozen_workspace(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return Workspace(tmp_path / "workspace"), json.loads((tmp_path / "expected.json").read_text())


def parse_annotations(history):
    columns = ("trial", "annotator", "said", "said_at", "round", "regions", "current")
    return [[row[column] for column in columns] for row in csv.DictReader(history.splitlines())]


def test_every_label_vote_round_and_score_is_unchanged(frozen_workspace):
    workspace, expected = frozen_workspace
    actual = snapshot_workspace(workspace)
    for name in ("active", "labels", "rounds", "parents", "scores"):
        assert actual[name] == expected[name], name
    assert parse_annotations(actual["history"]) == parse_annotations(expected["history"])
    assert not [finding for finding in workspace.check() if finding.severity == "error"]


def test_recomputed_scores_match_the_stored_ones(frozen_workspace):
    workspace, expected = frozen_workspace
    shutil.rmtree(workspace.root / "cache")
    for model, scores in snapshot_workspace(workspace)["scores"].items():
        assert scores == pytest.approx(expected["scores"][model], abs=0.01)


@pytest.mark.parametrize("frozen_workspace", ARCHIVES[:1], indirect=True, ids=["format-0001"])
def test_a_migrated_probability_is_pinned_until_a_vote_a_gold_answer_or_erasure(frozen_workspace):
    workspace, _ = frozen_workspace
    state = read_label_state(workspace._context)
    pinned = dict(state.pinned_probabilities)
    assert all(label.probability == max(pinned[key], 1 - pinned[key]) for key, label in state.consensus.items())

    def get_pinned_keys():
        return read_label_state(workspace._context).pinned_probabilities.keys()

    pick, gold = (next(item for item in state.items if item.kind == kind) for kind in ("pick", "known"))
    submit_labels(workspace, {pick.trial: "spoof"}, [pick.trial], annotator="new")
    assert get_pinned_keys() == pinned.keys() - {pick.content_key}
    submit_labels(workspace, {gold.trial: state.gold_labels[gold.content_key]}, [gold.trial], annotator="simulated-2")
    voted_keys = {vote.content_key for vote in state.history if vote.annotator == "simulated-2"}
    assert get_pinned_keys() == pinned.keys() - voted_keys
    erased = next(vote for vote in state.history if vote.content_key in get_pinned_keys())
    workspace.forget(erased.trial, confirm=True)
    assert erased.content_key not in get_pinned_keys()


def test_the_open_round_finishes_and_another_follows(frozen_workspace):
    workspace, expected = frozen_workspace
    submit_labels(workspace, expected["truth"], annotator="simulated-1")
    workspace.select(8, heatmaps=False)
    earlier = {entry["trial"] for entries in expected["rounds"] for entry in entries}
    assert len({entry.trial for entry in workspace.queue()} - earlier) == 8
    submit_labels(workspace, expected["truth"], annotator="simulated-1")
    assert workspace.retrain().labels >= expected["labels"]["bonafide"] + expected["labels"]["spoof"] + 2 + 8
    assert workspace.evaluate("dev").eer == 0


def test_the_exported_model_gives_its_scores(frozen_workspace):
    workspace, expected = frozen_workspace
    model = load_model(workspace.root.parent / "exported.safetensors")
    spoof, bonafide = model.infer([read_audio(str(workspace.root / "audio" / "pool" / "pool-00.flac"))])["logits"][0]
    assert bonafide - spoof == pytest.approx(expected["scores"]["retrained"]["pool-00"], abs=0.01)
