import shutil

import fsspec
import numpy as np
import pytest

from curator import CuratorError, Workspace
from kit.sounds import RATE, load_speech, make_noise, submit_labels, write_audio, write_clips


def list_scored_trials(workspace):
    return list(workspace.score().table.filename)


def test_adding_twice_adds_nothing(empty_workspace, corpus):
    assert empty_workspace.add(corpus / "train.csv", "train").added == 48
    result = empty_workspace.add(corpus / "train.csv", "train")
    assert (result.added, result.already_present, result.updated) == (0, 48, 0)
    (info,) = empty_workspace.status().sets
    assert (info.name, info.trials, info.bonafide, info.spoof) == ("train", 48, 24, 24)


def test_ids_are_stems_or_else_relative_paths(workspace_with_model, tmp_path):
    write_clips(tmp_path / "in", ["one.wav", "a/same.wav", "b/same.wav", ".hidden.wav"])
    workspace_with_model.add(tmp_path / "in")
    assert sorted(list_scored_trials(workspace_with_model)) == ["a/same.wav", "b/same.wav", "one"]


def test_bad_files_are_rejected_counted_and_never_queued(workspace_with_model, tmp_path, cli):
    good, cut = write_clips(tmp_path, ["good.flac", "cut.flac"])
    cut.write_bytes(cut.read_bytes()[:9000])
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.wav").write_text("not audio")
    write_audio(tmp_path / "short.wav", load_speech()[:2999])
    (tmp_path / "list.csv").write_text(f"path\n{good.name}\ncut.flac\nempty.wav\ntext.wav\nshort.wav\ngone.wav\n")
    output = cli(workspace_with_model, "add", tmp_path / "list.csv").out
    assert "1 added" in output
    assert "5 set aside: 1 cut, 1 empty, 1 unreadable, 1 too short, 1 missing" in output
    workspace_with_model.select(10, heatmaps=False)
    assert [entry.trial for entry in workspace_with_model.queue()] == ["good"]


def test_a_repaired_file_is_registered_by_the_next_add(empty_workspace, tmp_path):
    write_clips(tmp_path / "in", ["a.wav"])
    (tmp_path / "in" / "b.wav").touch()
    empty_workspace.add(tmp_path / "in")
    write_clips(tmp_path / "in", ["b.wav"], first=1)
    assert empty_workspace.add(tmp_path / "in").added == 1
    assert (empty_workspace.status().sets[0].trials, empty_workspace.status().sets[0].set_aside) == (2, 0)


def test_a_refused_table_changes_nothing(empty_workspace, tmp_path):
    write_clips(tmp_path, ["a.wav", "b.wav"])
    (tmp_path / "list.csv").write_text("path,label\na.wav,spoof\nb.wav,\n")
    with pytest.raises(CuratorError, match="row 3: no label"):
        empty_workspace.add(tmp_path / "list.csv", "train")
    assert empty_workspace.status().sets == []


def test_an_id_is_never_reused_for_other_audio(empty_workspace, tmp_path):
    write_clips(tmp_path, ["a.wav", "b.wav"])
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(f"trial,path\nsame,{name}.wav\n")
    empty_workspace.add(tmp_path / "a.csv")
    with pytest.raises(CuratorError, match="already has 'same'"):
        empty_workspace.add(tmp_path / "b.csv")


def test_labels_are_read_from_directory_names(empty_workspace, tmp_path):
    write_clips(tmp_path / "in", ["Real/a.wav", "fake/x/b.wav", "fake/c.wav"])
    empty_workspace.add(tmp_path / "in", "dev")
    assert (empty_workspace.status().sets[0].bonafide, empty_workspace.status().sets[0].spoof) == (1, 2)


def test_a_short_spoofed_span_determines_the_recording_score(empty_workspace, tmp_path):
    turns = [np.concatenate([load_speech(index), np.zeros(RATE)]) for index in range(14)]
    write_audio(tmp_path / "calls" / "honest.wav", np.concatenate(turns))
    turns[9][: len(load_speech())] += make_noise(1.8, level=0.05)
    write_audio(tmp_path / "calls" / "spliced.wav", np.concatenate(turns))
    empty_workspace.add(tmp_path / "calls")
    empty_workspace.import_model("kit.toys:Tilt", gives="logits", bonafide_is=1)
    segments = empty_workspace.score().table.set_index("filename")["cm-score"]
    recordings = empty_workspace.score(by_recording=True).table.set_index("filename")["cm-score"]
    assert len(segments) >= 28
    assert segments.idxmin().startswith("spliced@25.")
    assert segments.min() <= recordings["spliced"] < min(segments.min() + 0.3, recordings["honest"] - 0.3)


def test_audio_can_be_added_from_a_url(workspace_with_model, tmp_path):
    (clip,) = write_clips(tmp_path, ["a.flac"])
    fsspec.filesystem("memory").pipe("/bucket/remote.flac", clip.read_bytes())
    workspace_with_model.add("memory://bucket")
    assert list_scored_trials(workspace_with_model) == ["remote"]


def test_a_workspace_moves_with_the_audio_inside_it(workspace_with_model, tmp_path):
    write_clips(workspace_with_model.root / "audio", ["a.wav", "b.wav"])
    workspace_with_model.add(workspace_with_model.root / "audio")
    assert list_scored_trials(Workspace(shutil.move(workspace_with_model.root, tmp_path / "elsewhere"))) == ["a", "b"]


def test_moved_audio_is_relinked_by_content_and_keeps_its_labels(workspace_with_model, tmp_path, cli):
    write_clips(tmp_path / "old", ["a.wav", "b.wav", "c.wav"])
    workspace_with_model.add(tmp_path / "old")
    submit_labels(workspace_with_model, {"a": "spoof"}, ["a"])
    (tmp_path / "old").rename(tmp_path / "new")
    (tmp_path / "new" / "a.wav").rename(tmp_path / "new" / "renamed.wav")
    (tmp_path / "new" / "c.wav").unlink()
    assert cli(workspace_with_model, "relink", tmp_path / "new", "--json").json == {"relinked": 2, "still_missing": 1}
    assert list_scored_trials(workspace_with_model) == ["a", "b"]
    assert f"a,{tmp_path}/new/renamed.wav,spoof" in workspace_with_model.export(tmp_path / "out.csv").path.read_text()


def test_audio_that_changes_after_labelling_is_detected_and_loses_its_label(workspace_with_model, tmp_path):
    write_clips(tmp_path / "in", ["a.wav", "b.wav"])
    workspace_with_model.add(tmp_path / "in")
    submit_labels(workspace_with_model, {"a": "spoof", "b": "spoof"}, ["a", "b"])
    write_clips(tmp_path / "in", ["a.wav"], first=5)
    (finding,) = workspace_with_model.check()
    assert (finding.kind, finding.examples) == ("changed", [str(tmp_path / "in" / "a.wav")])
    assert workspace_with_model.export(tmp_path / "out.csv").rows == 1
    assert workspace_with_model.add(tmp_path / "in").changed_audio == 1
    assert workspace_with_model.export(tmp_path / "out.csv").rows == 1
    workspace_with_model.select(5, heatmaps=False)
    assert [entry.trial for entry in workspace_with_model.queue()] == ["a"]


def test_e1_has_the_posters_counts(empty_workspace, shared, tmp_path):
    shutil.copy(shared / "scores" / "ASVspoof2019.LA.cm.eval.trl.txt", tmp_path)
    known, unknown = empty_workspace.assemble("E1", {"asvspoof2019": tmp_path}, dry_run=True)
    assert known.listed == {"bonafide": 7355, "spoof": 19_656}
    assert unknown.listed == {"bonafide": 0, "spoof": 44_226}


@pytest.mark.parametrize(
    ("recipe", "other", "sets"),
    [
        ("T1", "none", [("T1", "train", True)]),
        ("T2", "espnet", [("T1", "train", True), ("ESPnet", "train", False)]),
        ("T3", "blizzard2019", [("T1", "train", True), ("BC19", "train", False)]),
        ("E2", "vcc", [("LA-known", "test", True), ("VCC", "test", False)]),
    ],
)
def test_the_posters_sets_are_assembled(empty_workspace, shared, corpus, cli, recipe, other, sets):
    corpora = ["--corpus", f"asvspoof2019={shared}/asvspoof2019", "--corpus", f"{other}={corpus}/dev.csv"]
    assert cli(empty_workspace, "assemble", recipe, *corpora).code == 0
    assert [(info.name, info.role, info.known) for info in empty_workspace.status().sets] == sets
