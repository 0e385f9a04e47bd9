"""Dry runs, undo, removing sets, and erasure."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest

from curator import CuratorError
from curator.inference import outputs
from curator.labels.splits import load_training_data
from curator.labels.state import read_label_state
from kit.sounds import read_consensus_labels, submit_labels, write_clips


@pytest.fixture
def pool(workspace_with_model, tmp_path):
    write_clips(tmp_path / "in", ["a.wav", "b.wav", "c.wav"])
    workspace_with_model.add(tmp_path / "in")
    return workspace_with_model


@pytest.fixture
def write_labels(tmp_path):
    def write_csv(name, **labels):
        pd.DataFrame(labels.items(), columns=["trial", "label"]).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return write_csv


def test_a_dry_run_shows_the_trials_of_each_row_and_records_nothing(pool, write_labels, cli):
    pool.label(write_labels("first.csv", a="spoof"))
    before = (pool.root / "curator.db").read_bytes()
    plan = cli(
        pool, "label", write_labels("second.csv", **{"a": "bonafide", "b@0.5-1.5": "spoof"}), "--dry-run", "--json"
    ).json
    assert [(row["row"], row["trials"]) for row in plan["rows"]] == [(2, ["a"]), (3, ["b@0.50-1.50"])]
    assert plan["changes"][0] == {"trial": "a", "before": "spoof", "after": "bonafide"}
    assert (pool.root / "curator.db").read_bytes() == before


def test_undo_withdraws_one_files_labels_and_restores_those_that_they_replaced(pool, write_labels):
    pool.label(write_labels("first.csv", a="spoof", b="spoof"))
    mistake = write_labels("mistake.csv", **{"a": "bonafide", "b": "spoof", "c": "spoof", "c@0.5-1.5": "spoof"})
    pool.label(mistake, trusted=True)
    history = read_label_state(pool._context).history
    assert (pool.label(mistake, undo=True).withdrawn, pool.label(mistake, undo=True).withdrawn) == (4, 0)
    assert read_consensus_labels(pool) == {"a": "spoof", "b": "spoof"}
    assert read_label_state(pool._context).history[: len(history)] == history
    pool.select(5, heatmaps=False)
    assert [entry.trial for entry in pool.queue()] == ["c"]
    assert pool.label(mistake, confirm=True).new == 2


def test_a_file_can_be_undone_after_it_was_moved_or_corrected(pool, write_labels, tmp_path):
    pool.label(write_labels("moved.csv", a="spoof"))
    pool.label(write_labels("corrected.csv", b="spoof"))
    assert pool.label(write_labels("never-read.csv", a="spoof", c="spoof"), undo=True).withdrawn == 0
    pool.label((tmp_path / "moved.csv").rename(tmp_path / "elsewhere.csv"), undo=True)
    pool.label(write_labels("corrected.csv", b="bonafide"), undo=True)
    assert read_consensus_labels(pool) == {}


def test_a_trusted_label_overrides_later_untrusted_votes(pool, write_labels):
    pool.label(write_labels("case.csv", a="spoof"), trusted=True)
    for name in (None, "w", "x", "y", "z"):
        assert pool.label(write_labels("heard.csv", a="bonafide"), annotator=name).overruled == 1
    assert read_consensus_labels(pool) == {"a": "spoof"}
    pool.label(write_labels("appeal.csv", a="bonafide"), trusted=True, confirm=True)
    assert read_consensus_labels(pool) == {"a": "bonafide"}


def test_adding_labelled_audio_to_test_requires_confirmation_and_is_reversible(
    pool, write_labels, tmp_path, cli, monkeypatch
):
    pool.label(write_labels("paid.csv", a="spoof", b="bonafide"))
    monkeypatch.setattr("sys.stdin", io.StringIO())
    refused = cli(pool, "add", tmp_path / "in", "--to", "test")
    assert (refused.code, "takes 2 labels" in refused.err, len(pool.sets())) == (1, True, 1)
    assert cli(pool, "add", tmp_path / "in", "--to", "test", "--yes").code == 0
    assert load_training_data(pool._context).annotated == []
    assert cli(pool, "set", "remove", "test", "--yes", "--json").json["labels_back"] == 2
    assert len(load_training_data(pool._context).annotated) == 2


def test_a_removed_pools_labels_and_queue_return_with_its_audio(pool, tmp_path):
    pool.select(3, heatmaps=False)
    submit_labels(pool, {"a": "spoof"}, ["a"])
    with pytest.raises(CuratorError, match="takes 1 label out of training"):
        pool.remove_set("pool")
    pool.remove_set("pool", confirm=True)
    assert (pool.sets(), read_consensus_labels(pool)) == ([], {})
    assert read_label_state(pool._context).list_pending_items() == []
    pool.add(tmp_path / "in", name="again")
    pool.rename_set("again", "calls")
    (details,) = pool.show("a")
    assert (details.set, details.label, [item.round for item in details.rounds]) == ("calls", "spoof", [1])
    assert list(details.scores.values()) == [pytest.approx(pool.score(recordings="a").table["cm-score"][0])]


@pytest.mark.parametrize(
    ("new_name", "message"), [("other", "already a set"), ("test", "cannot be named"), (" ", "cannot")]
)
def test_a_set_cannot_take_a_name_that_is_in_use(pool, tmp_path, new_name, message):
    pool.add(tmp_path / "in", name="other")
    with pytest.raises(CuratorError, match=message):
        pool.rename_set("pool", new_name)


def find_files_containing(workspace, patterns):
    files = [path for path in workspace.root.rglob("*") if path.is_file()]
    return [path for path in files if any(pattern in path.read_bytes() for pattern in patterns)]


def get_content_key(workspace, name):
    with workspace._context.db.read() as tx:
        return workspace._context.catalog.find_by_column(tx, "name", [name])[0].content_key


def test_forget_erases_precomputed_embeddings_and_removed_sets(pool, tmp_path):
    embeddings = np.random.default_rng(0).standard_normal((3, 8), np.float32)
    np.savez(tmp_path / "table.npz", trial=["a", "b", "c"], scores=np.arange(3.0), embeddings=embeddings)
    pool.import_model(tmp_path / "table.npz", gives="score", bonafide_is=1)
    pool.add(shutil.copytree(tmp_path / "in", tmp_path / "copies"), name="copies")
    pool.remove_set("copies", confirm=True)
    scores = pool.score().table
    patterns = get_content_key(pool, "a").encode(), embeddings[0].tobytes()
    assert find_files_containing(pool, patterns[1:])
    pool.forget("a", confirm=True)
    assert find_files_containing(pool, patterns) == []
    assert pool.score().table.values.tolist() == scores.values.tolist()[1:]
    assert [finding for finding in pool.check() if finding.severity == "error"] == []


def test_scoring_concurrently_with_forget_saves_nothing_of_the_erased_audio(pool, monkeypatch):
    content_key, extract = get_content_key(pool, "a"), outputs._extract_batch

    def extract_then_forget(*arguments):
        result = extract(*arguments)
        if [trial.name for trial in result[0]] == ["a"]:
            pool.forget("a", confirm=True)
        return result

    monkeypatch.setattr(outputs, "_extract_batch", extract_then_forget)
    assert list(pool.using(compute={"workers": 1}).score().table.filename) == ["b", "c"]
    assert find_files_containing(pool, [content_key.encode()]) == []
