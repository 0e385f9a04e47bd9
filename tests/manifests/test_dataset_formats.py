"""Other toolkits' data sets: Hugging Face, Lhotse and NeMo."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curator import CuratorError, read_audio
from curator.manifests.labels import read_labels
from kit.manifests import read_entries, write_archive, write_json_lines
from kit.sounds import RATE, write_clips


def write_hugging_face_shard(path, audio, labels):
    features = {"audio": {"_type": "Audio"}, "label": {"_type": "ClassLabel", "names": ["fake", "real"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"audio": audio, "label": labels}, metadata=metadata), path, row_group_size=1)
    return path


@pytest.mark.parametrize("storage", ["named", "nameless", "samples", "beside"])
def test_a_hugging_face_audio_dataset(tmp_path, clip_paths, storage):
    cell = {
        "named": lambda clip: {"bytes": clip.read_bytes(), "path": clip.name},
        "nameless": lambda clip: {"bytes": clip.read_bytes(), "path": None},
        "samples": lambda clip: {"array": read_audio(clip), "sampling_rate": RATE},
        "beside": lambda clip: {"bytes": None, "path": f"audio/{clip.name}"},
    }[storage]
    actual = read_entries(write_hugging_face_shard(tmp_path / "train.parquet", list(map(cell, clip_paths)), [1, 0]))
    assert [entry.label for entry in actual] == ["bonafide", "spoof"]
    for entry, clip in zip(actual, clip_paths, strict=True):
        np.testing.assert_array_equal(read_audio(entry.span.location), read_audio(clip))


def test_a_datasets_splits_are_never_mixed(empty_workspace, tmp_path, clip_paths):
    for name, clip in zip(["train-00000", "train-00001", "test-00000"], [*clip_paths, clip_paths[0]], strict=True):
        write_hugging_face_shard(
            tmp_path / "data" / f"{name}.parquet", [{"bytes": clip.read_bytes(), "path": "x.wav"}], [0]
        )
    with pytest.raises(CuratorError, match=r"splits test, train.*test-\*"):
        empty_workspace.add(tmp_path / "data", "train")
    assert empty_workspace.add(tmp_path / "data" / "train-*", "train").added == 2


def test_lhotse_manifests(tmp_path, clip_paths):
    source = {"type": "file", "channels": [0, 1], "source": "audio/a.wav"}
    recording = {"id": "call", "sources": [source], "sampling_rate": RATE, "duration": 1.8}
    supervisions = [
        {"id": f"turn{channel}", "recording_id": "call", "start": 0.5 * channel, "duration": 0.5, "channel": channel}
        | {"speaker": f"s{channel}", "custom": {"label": label}}
        for channel, label in enumerate(["bonafide", "spoof"])
    ]
    cut = {"id": "cut", "type": "MultiCut", "start": 0.25, "duration": 1.5, "channel": [0, 1], "recording": recording}

    def read(name, records):
        actual = read_entries(write_json_lines(tmp_path / name, records))
        assert {(entry.span.location, entry.attributes["recording"]) for entry in actual} == {
            (str(clip_paths[0]), "call")
        }
        return [(entry.name, *entry.span[1:], entry.label) for entry in actual]

    assert read("recordings_dev.jsonl.gz", [recording]) == [("call", None, 0, None, None)]
    assert read("supervisions_dev.jsonl.gz", supervisions) == [
        ("turn0", 0, 0, 0.5, "bonafide"),
        ("turn1", 1, 0.5, 1, "spoof"),
    ]
    assert read("cuts.jsonl", [cut | {"supervisions": supervisions}])[1] == ("turn1", 1, 0.75, 1.25, "spoof")
    assert read("cuts.jsonl", [cut | {"type": "MonoCut", "channel": 1}]) == [("cut", 1, 0.25, 1.75, None)]
    piped = recording | {"sources": [source | {"type": "command"}]}
    assert "never run" in read_entries(write_json_lines(tmp_path / "recordings.jsonl", [piped]))[0].rejection_reason


def test_nemo_duration_ends_the_span_only_if_the_file_is_longer(empty_workspace, tmp_path):
    write_clips(tmp_path, ["a.wav", "b.wav", "c.wav"])
    records = [{"audio_filepath": f"{name}.wav", "duration": n} for name, n in {"a": 1.0, "b": 1.78, "c": 0}.items()]
    manifest = write_json_lines(tmp_path / "nemo.jsonl", records)
    assert (empty_workspace.add(manifest).added, empty_workspace.add(manifest).already_present) == (3, 3)
    spans = [(trial.trial, trial.end) for name in "abc" for trial in empty_workspace.show(name)]
    assert spans == [("a@0.00-1.00", 1), ("b", 1.8), ("c", 1.8)]
    labels, _ = read_labels(write_json_lines(manifest, [record | {"label": "fake"} for record in records]))
    assert [row.end for row in labels] == [1, 1.78, None]


def test_nemo_tarred_parts_resolve_to_their_shared_member(tmp_path, clip_paths):
    write_archive(tmp_path / "audio_0.tar", {"call.wav": clip_paths[0].read_bytes()})
    records = [
        {"audio_filepath": "call.wav", "offset": 0, "duration": 1},
        {"audio_filepath": "call-sub1.wav", "offset": 1, "duration": 0},
    ]
    member = f"{tmp_path}/audio_0.tar/call.wav"
    actual = read_entries(write_json_lines(tmp_path / "nemo.json", records))
    assert [entry.span for entry in actual] == [(member, None, 0, 1), (member, None, 1, None)]
