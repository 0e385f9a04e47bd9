"""Calls: their channels, segments, scores and labels."""

import numpy as np
import pandas as pd
import pytest

from curator import CuratorError, read_audio
from curator.audio import inspection
from curator.audio.inspection import inspect_recording
from curator.labels.splits import load_training_data
from curator.labels.state import read_label_state
from curator.manifests.labels import read_keys
from curator.trials.recordings import compute_recording_score
from kit.sounds import (
    RATE,
    load_speech,
    make_call,
    make_noise,
    make_stereo_call,
    read_consensus_labels,
    write_audio,
    write_encoded_audio,
)


def build_table(*cells, columns=("path", "label")):
    return pd.DataFrame(cells, columns=columns)


@pytest.mark.parametrize(
    ("left", "right", "channels"),
    [(1, 1, [None]), (1, 0.4, [None]), (1, -1, [0, 1]), (0, 1, [1]), (1, "another voice", [0, 1])],
)
def test_channels_that_differ_are_separate_trials(tmp_path, left, right, channels):
    other = load_speech(1, "carlo") if isinstance(right, str) else right * load_speech()
    path = write_audio(tmp_path / "a.wav", np.stack([left * load_speech(), other], 1))
    assert [segment.channel for segment in inspect_recording(str(path)).find_segments()] == channels


def test_lossy_coding_does_not_split_a_mono_voice(tmp_path):
    path = write_encoded_audio(tmp_path / "a.mp3", np.stack([load_speech(), 0.7 * load_speech()]), RATE, "libmp3lame")
    assert inspect_recording(str(path)).distinct_channels == [0]


def test_a_long_sentence_with_breath_pauses_is_one_trial(tmp_path):
    segments = inspect_recording(str(write_audio(tmp_path / "a.wav", make_call(range(6), pause=0.3)))).find_segments()
    assert [segment[:3] for segment in segments] == [(None, 0.0, None)]
    assert segments[0].seconds > 12


def test_a_segment_keeps_its_rooms_noise_but_not_comfort_noise(tmp_path):
    room = make_noise(0.8, level=1e-4)
    sentences = [np.concatenate([room, load_speech(index), make_noise(0.6, index, level=3e-3)]) for index in range(5)]
    segments = inspect_recording(
        str(write_audio(tmp_path / "a.wav", np.concatenate(sentences), subtype="FLOAT"))
    ).find_segments()
    assert [segment.start for segment in segments] == pytest.approx(3.2 * np.arange(5), abs=0.1)
    assert [segment.end for segment in segments] == pytest.approx(3.2 * np.arange(5) + 2.6, abs=0.1)


def test_no_asvspoof_utterance_is_cut(shared):
    files = sorted((shared / "asvspoof2019" / "flac").iterdir(), key=lambda path: path.stat().st_size)[-60:]
    assert {segment[:3] for path in files for segment in inspect_recording(str(path)).find_segments()} == {
        (None, 0.0, None)
    }


def test_a_verdict_does_not_depend_on_the_length_of_the_call(empty_workspace, shared, checkpoint, tmp_path):
    keys = read_keys(shared / "asvspoof2019" / "ASVspoof2019.LA.cm.dev.trl.txt")
    directory = shared / "asvspoof2019" / "flac"
    bonafide, spoof = (
        [read_audio(str(directory / f"{key.trial}.flac")) for key in keys if key.label == label][:5]
        for label in ("bonafide", "spoof")
    )
    calls = {"short": bonafide, "long": bonafide * 3, "spliced": [*bonafide[:2], spoof[0], *bonafide[2:]]}
    for name, sentences in calls.items():
        write_audio(
            tmp_path / "in" / f"{name}.wav", np.concatenate([np.pad(wave, (0, RATE // 2)) for wave in sentences])
        )
    write_audio(tmp_path / "in" / "alone.wav", spoof[0])
    empty_workspace.add(tmp_path / "in")
    empty_workspace.import_model(checkpoint)
    scores = empty_workspace.score(by_recording=True).table.set_index("filename")["cm-score"]
    assert scores["long"] == pytest.approx(scores["short"], abs=2)
    assert scores["short"] > 5
    assert scores["spliced"] == pytest.approx(scores["alone"], abs=5)


def test_a_recording_score_is_a_minimum_that_does_not_decrease_with_length():
    rng = np.random.default_rng(0)
    short, long = ([compute_recording_score(rng.normal(15, 4, count)) for _ in range(300)] for count in (3, 200))
    assert np.mean(np.array(long) < np.quantile(short, 0.05)) <= 0.05
    scores = np.array([20, 14, -16, 17, 23, 12.0])
    assert -16 < compute_recording_score(scores) < -12
    assert compute_recording_score(np.tile(scores, 30)) == pytest.approx(compute_recording_score(scores))
    assert compute_recording_score(scores / 50 + 1) == pytest.approx(compute_recording_score(scores) / 50 + 1)


@pytest.fixture
def calls(empty_workspace, tmp_path):
    """`mono` has eight sentences, 2.8 s apart. In `duo`, the second of channel 1's three sounds spoofed."""
    write_audio(tmp_path / "in" / "mono.wav", make_call(range(8)))
    turns = [load_speech(index, "carlo") + (index == 3) * make_noise(1.8, level=0.15) for index in range(6)]
    write_audio(tmp_path / "in" / "duo.wav", make_stereo_call(turns))
    empty_workspace.add(tmp_path / "in")
    empty_workspace.import_model("kit.toys:Tilt", gives="logits", bonafide_is=1)
    return empty_workspace


def test_a_timeline_locates_the_spoof_and_plots_its_call(calls, tmp_path, cli):
    result = cli(calls, "score", "--timeline", "-o", tmp_path / "timeline.csv", "--json").json
    table = pd.read_csv(tmp_path / "timeline.csv")
    lowest = table.loc[table["cm-score"].idxmin()]
    assert len(table) == 14
    assert (lowest.recording, lowest.channel, round(lowest.start), round(lowest.end)) == ("duo", 1, 5, 7)
    assert (result["pictured"], (tmp_path / "timeline.png").read_bytes()[1:4]) == ("duo", b"PNG")
    assert list(calls.score(by_recording=True).table.filename) == ["duo", "mono"]
    assert set(calls.score(recordings="mono", timeline=True).table.recording) == {"mono"}


def test_spans_and_channels_of_one_file_are_one_recording(calls, tmp_path):
    (tmp_path / "spans.csv").write_text("trial,path,start,end\na,in/mono.wav,0,2\nb,in/mono.wav,3,5\n")
    calls.add(tmp_path / "spans.csv", name="spans")
    for channel in (0, 1):
        calls.add(tmp_path / "in" / "duo.wav", name="sides", channel=channel)
    assert calls.add(tmp_path / "in" / "duo.wav", name="sides").added == 0
    assert calls.add(tmp_path / "in" / "duo.wav", channel=1).added == 0
    recordings = [list(calls.score(name, by_recording=True).table.filename) for name in ("spans", "sides")]
    assert recordings == [["mono"], ["duo"]]


def test_explain_uses_the_audio_of_the_trials_channel(calls):
    scores = calls.score().table.set_index("filename")["cm-score"]
    (explained,) = calls.using(explain={"steps": 2}).explain(scores.idxmin())
    assert (explained.trial, explained.score) == (scores.idxmin(), pytest.approx(scores.min(), abs=0.01))


def test_a_label_applies_to_its_span_and_channel(calls, tmp_path):
    columns = "path", "label", "audio_channel", "start", "end"
    calls.label(build_table(("mono.wav", "spoof", "", 6, 11), ("duo.wav", "bonafide", 1, "", ""), columns=columns))
    table = pd.read_csv(calls.export(tmp_path / "out.csv").path)
    spoofed, bonafide = table[table.label == "spoof"], table[table.label == "bonafide"]
    assert (spoofed.start.min(), spoofed.end.max()) == (6, pytest.approx(11, abs=0.5))
    assert list(bonafide.audio_channel) == [1, 1, 1]
    assert len(load_training_data(calls._context).annotated) == len(table)
    assert len(calls.score().table) == calls.sets()[0].trials == 14


def test_a_spoofed_call_is_a_bag_and_a_bona_fide_call_labels_every_segment(calls):
    calls.label(build_table(("mono.wav", "bonafide"), ("duo.wav", "spoof")), trusted=True)
    data = load_training_data(calls._context)
    assert [(trial.recording, trial.label) for trial in data.annotated] == [("mono", "bonafide")] * 8
    assert [len(bag) for bag in data.bags] == [6]
    calls.label(build_table(("duo-ch0", "bonafide")), trusted=True)
    assert [{trial.span.channel for trial in bag} for bag in load_training_data(calls._context).bags] == [{1}]
    assert {details.label for details in calls.show("duo-ch1")} == {"spoof-in-part"}


def test_a_calls_label_can_be_corrected_either_way(calls):
    for label, labels, bags in (("bonafide", 6, 0), ("spoof", 0, 1), ("bonafide", 6, 0)):
        calls.label(build_table(("duo.wav", label)))
        assert (len(read_consensus_labels(calls)), len(read_label_state(calls._context).bags)) == (labels, bags)
    calls.label(build_table(("duo.wav", "spoof")), annotator="another")
    assert set(read_consensus_labels(calls).values()) == {"doubtful"}
    with pytest.raises(CuratorError, match="has another label"):
        calls.label(build_table(("duo.wav", "spoof"), ("duo-ch0", "bonafide"), ("duo-ch1", "bonafide")))


def test_registered_audio_is_not_resegmented_and_labels_survive_resegmentation(
    workspace_with_model, tmp_path, monkeypatch
):
    path = write_audio(tmp_path / "in" / "call.wav", make_stereo_call([load_speech(index) for index in range(4)]))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(inspection, "is_one_utterance", lambda *_, **__: True)
        earlier_release.setattr(inspection, "_find_distinct_channels", lambda _: [0])
        workspace_with_model.add(path)
    workspace_with_model.label(build_table(("call.wav", "spoof")))
    path.touch()
    result = workspace_with_model.add(path)
    assert (result.added, result.already_present) == (0, 1)
    with pytest.raises(CuratorError, match="That recording has the mix"):
        workspace_with_model.label(build_table(("call-ch1", "bonafide")))
    workspace_with_model.remove_set("pool", confirm=True)
    assert workspace_with_model.add(path).added == 4
    assert [(trial.span[1:], trial.label) for trial in load_training_data(workspace_with_model._context).annotated] == [
        ((None, 0, None), "spoof")
    ]
