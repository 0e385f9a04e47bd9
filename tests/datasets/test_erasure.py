"""What `forget` erases beyond rows and caches, and what it lists instead."""

import pytest

from curator import CuratorError
from curator.analysis import explanations
from curator.store import rounds
from curator.trials.audio_files import lock_derived_files
from curator.trials.resolver import resolve_trials_or_file
from kit.sounds import RATE, load_speech, submit_labels, write_clips, write_encoded_audio

ERASED = "erased-caller"


@pytest.fixture
def pool(workspace_with_model, tmp_path):
    write_clips(tmp_path / "in", [f"{ERASED}.wav", "b.wav", "c.wav"])
    workspace_with_model.add(tmp_path / "in")
    return workspace_with_model.using(compute={"workers": 1})


def find_files_containing(workspace, text):
    return [path for path in workspace.root.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_forgotten_recording_is_added_again_only_on_request(pool, tmp_path):
    pool.forget(ERASED, confirm=True)
    (tmp_path / "in" / f"{ERASED}.wav").rename(tmp_path / "in" / "renamed.wav")
    result = pool.add(tmp_path / "in")
    assert (result.added, result.forgotten) == (0, 1)
    assert pool.add(tmp_path / "in", restore=True).added == 1
    assert pool.add(tmp_path / "in", name="other").added == 3


def test_ids_are_redacted_from_round_settings(pool, tmp_path):
    pool.select(1, where=[f"trial != '{ERASED}'"], heatmaps=False)
    pool.similar(tmp_path / "in" / f"{ERASED}.wav", count=1, queue=True, heatmaps=False)
    pool.forget(ERASED, confirm=True)
    assert find_files_containing(pool, ERASED) == []
    with pool._context.db.read() as tx:
        assert rounds.find_round(tx, 1).settings["scope"]["where"] == ["trial != 'erased'"]


def test_derived_files_are_deleted_inside_the_workspace_and_listed_outside(pool, tmp_path):
    inside, outside, unrelated = pool.root / "figures" / "x.png", tmp_path / "report.html", pool.root / "notes.html"
    unrecorded_report = pool.root / "reports" / "march" / "week.html"
    with lock_derived_files(pool._context, [inside, outside], resolve_trials_or_file(pool._context, ERASED)):
        for path in (inside, outside, unrelated, unrecorded_report):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("<title>calls: curator report</title>" if path == unrecorded_report else "other")
    result = pool.forget(ERASED, confirm=True)
    assert [path.exists() for path in (inside, unrecorded_report, outside, unrelated)] == [False, False, True, True]
    assert [item.remedy for item in result.remaining] == [f"Run `rm {outside}`."]


def test_explaining_concurrently_with_forget_writes_no_file(pool, monkeypatch):
    explain_trial = explanations._explain_trial

    def explain_then_forget(*arguments):
        output = explain_trial(*arguments)
        pool.forget(ERASED, confirm=True)
        return output

    monkeypatch.setattr(explanations, "_explain_trial", explain_then_forget)
    with pytest.raises(CuratorError, match="was erased"):
        pool.explain(ERASED)
    assert list(pool.root.glob("explanations/*")) == []


def test_a_copy_in_another_coding_is_listed_with_its_command(pool, tmp_path):
    copy = write_encoded_audio(tmp_path / "copy.mp3", load_speech(0)[None], RATE, "libmp3lame")
    pool.add(copy, name="copies")
    result = pool.forget(ERASED, confirm=True)
    assert result.copies == [str(copy)]
    assert f"`curator forget {copy}`" in result.remaining[0].remedy
    (tmp_path / "copy.mp3").unlink()
    assert pool.forget(copy, confirm=True).remaining == []  # its fingerprint is cached, and matches nothing


def test_a_probe_that_stores_an_unlabelled_clip_is_listed_until_it_is_replaced(workspace, truth, tmp_path):
    names = [name for name in truth if workspace.show(name)[0].set == "pool"][::8]
    submit_labels(workspace, truth, names[1:], trusted=True)
    probe = workspace.retrain(adopt=True).model
    workspace.add(write_clips(tmp_path / "later", ["later.wav"], speaker="carlo")[0])
    assert workspace.forget("later", confirm=True, find_copies=False).models == []
    assert workspace.forget(names[0], confirm=True, find_copies=False).models == [probe]
    assert workspace.retrain(adopt=True).model != probe


def test_show_gives_the_label_of_a_labelled_span(pool):
    submit_labels(pool, {"b@0.5-1.2": "spoof"}, ["b@0.5-1.2"], trusted=True)
    (whole,), (span,) = pool.show("b"), pool.show("b@0.5-1.2")
    assert (whole.label, span.label, pool.show("c")[0].label) == ("spoof-in-part", "spoof", None)
    assert [(item.start, item.end, item.label) for item in whole.spans] == [(0.5, 1.2, "spoof")]
