"""`check` finds each injected fault and nothing in a clean set. `forget` erases every reference."""

import io
import shutil

import numpy as np
import pytest
from scipy.signal import resample_poly

from curator.analysis.checks.label_errors import estimate_mislabel_probabilities
from curator.audio.encode import encode_audio
from curator.manifests.tables import write_table
from curator.store import catalog
from kit.sounds import load_speech, make_noise, submit_labels, write_audio

SPEAKERS = {"train": "allison", "dev": "june", "test": "carlo"}


def add_split(workspace, role, transform=lambda wave: wave, speaker=None, count=40):
    """Add a set whose odd rows are labelled spoof and differ only by `transform`."""
    directory, rows = workspace.root / role, []
    for index in range(count):
        wave = load_speech(index, SPEAKERS[role])
        write_audio(directory / f"{role}{index}.wav", transform(wave) if index % 2 else wave)
        rows.append((f"{role}{index}.wav", "spoof" if index % 2 else "bonafide", speaker or SPEAKERS[role]))
    write_table(directory / "list.csv", ("path", "label", "speaker"), rows)
    workspace.add(directory / "list.csv", role)


def test_a_clean_set_has_no_findings(workspace_with_model, cli):
    for role in SPEAKERS:
        add_split(workspace_with_model, role)
    result = cli(workspace_with_model, "check")
    assert (result.code, result.out) == (0, "No findings.\n")


@pytest.mark.parametrize(
    ("statistic", "transform"),
    [
        ("duration", lambda wave: wave[:20_000]),
        ("silence length", lambda wave: np.concatenate([wave[:-12_000], np.zeros(12_000)])),
        ("level", lambda wave: wave / 4),
        ("bandwidth", lambda wave: resample_poly(resample_poly(wave, 1, 2), 2, 1)),
    ],
)
def test_each_shortcut_is_found(empty_workspace, statistic, transform):
    add_split(empty_workspace, "train", transform)
    (finding,) = empty_workspace.check()
    assert (
        finding.kind == "shortcut"
        and f"{statistic} alone gives an EER of" in finding.summary
        and statistic in finding.advice
    )


def test_duplicates_near_duplicates_and_shared_speakers_are_found(empty_workspace, tmp_path):
    add_split(empty_workspace, "train")
    add_split(empty_workspace, "test", speaker="allison")
    (tmp_path / "pool").mkdir()
    shutil.copy(empty_workspace.root / "test" / "test3.wav", tmp_path / "pool" / "copy.wav")
    (tmp_path / "pool" / "recoded.ogg").write_bytes(encode_audio(np.pad(load_speech(7, "allison") / 2, 4000), "ogg"))
    empty_workspace.add(tmp_path / "pool")
    assert {finding.kind: finding.examples for finding in empty_workspace.check()} == {
        "copies": ["test3 (test) and copy (pool)"],
        "near-copies": ["train7 (train) and recoded (pool)"],
        "shared-speakers": ["allison: test, train"],
    }


def test_a_wrong_dev_label_is_flagged(empty_workspace):
    add_split(empty_workspace, "dev", lambda wave: wave + make_noise(1.8))
    empty_workspace.import_model("kit.toys:Tilt", gives="logits", bonafide_is=1)
    assert "doubted-labels" not in [finding.kind for finding in empty_workspace.check()]
    empty_workspace.add(
        write_audio(empty_workspace.root / "wrong.wav", load_speech(50) + make_noise(1.8, level=0.1)),
        "dev",
        label="bonafide",
    )
    examples = {finding.kind: finding.examples for finding in empty_workspace.check()}
    assert examples["doubted-labels"] == ["wrong (dev) is labelled bonafide"]


def test_a_probe_flags_a_wrong_label_in_its_training_data(empty_workspace):
    for index in range(40):
        write_audio(
            empty_workspace.root / "pool" / f"{index}.wav", load_speech(index) + make_noise(1.8, index) * (index % 2)
        )
    empty_workspace.add(empty_workspace.root / "pool")
    empty_workspace.import_model("kit.toys:Tilt", gives="logits", bonafide_is=1)
    labels = {str(index): "spoof" if index % 2 else "bonafide" for index in range(40)}
    submit_labels(empty_workspace, labels | {"8": "spoof"}, labels)
    empty_workspace.retrain()
    examples = {finding.kind: finding.examples for finding in empty_workspace.check()}
    assert examples["doubted-labels"] == ["8 (pool) is labelled spoof"]


def test_flipped_labels_are_flagged_and_hard_correct_labels_are_not():
    rng = np.random.default_rng(0)
    signs = rng.choice([-1.0, 1.0], 500)
    hard, easy = 0.8 * signs + rng.standard_normal(500), 2.5 * signs + rng.standard_normal(500)
    assert (hard * signs < 0).sum() > 80 and estimate_mislabel_probabilities(hard, signs).max() < 0.5
    flipped = np.arange(500) < 25
    flagged = estimate_mislabel_probabilities(easy, np.where(flipped, -signs, signs)) >= 0.7
    assert flagged[flipped].sum() >= 20 and flagged[~flipped].sum() <= 2


@pytest.mark.parametrize(("pattern", "kind"), [("models/*", "model"), ("cache/*/*/logits.npy", "cache")])
def test_a_damaged_file_is_an_error(workspace, cli, pattern, kind):
    path = next(workspace.root.glob(pattern))
    path.write_bytes(path.read_bytes()[:100])
    assert cli(workspace, "check").code == 1
    assert [(finding.kind, finding.severity) for finding in workspace.check()] == [(kind, "error")]


def test_forget_requires_confirmation_and_erases_every_reference(workspace, corpus, truth, cli, monkeypatch):
    workspace.select(3)
    submit_labels(workspace, truth)
    model, trial = workspace.retrain().model, workspace.queue()[0].trial
    workspace.explain(trial)
    with workspace._context.db.read() as tx:
        trials = workspace._context.catalog.list_in_sets(tx, catalog.list_sets(tx))
    (content_key,) = (candidate.content_key for candidate in trials if candidate.name == trial)
    (workspace.root / "answers.csv").unlink()

    def find_references():
        files = [path for path in workspace.root.rglob("*") if path.is_file()]
        return [p for p in files if any(text.encode() in bytes(p) + p.read_bytes() for text in (trial, content_key))]

    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    assert "Nothing was erased" in cli(workspace, "forget", trial).err
    assert len(find_references()) >= 5
    result = cli(workspace, "forget", corpus / "pool" / f"{trial}.flac", "--yes", "--json").json
    assert (result["trials"], result["annotations"], result["models"]) == ([trial], 1, [model])
    assert find_references() == []
    assert len(workspace.queue()) == sum(workspace.status().labels.values()) == 2
    assert workspace.score("pool").scored == 99
    assert (corpus / "pool" / f"{trial}.flac").exists()
