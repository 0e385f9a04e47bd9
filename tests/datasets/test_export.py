"""Exports, read by the loaders that recipes use."""

import hashlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from curator import CuratorError, Workspace, read_audio
from curator.datasets.export import clips, parquet
from curator.datasets.export.rows import build_base_row
from curator.datasets.export.splitting import assign_splits
from curator.labels.splits import load_training_data
from curator.store import exports
from curator.types import Span, Trial
from kit.sounds import RATE, load_speech, make_call, make_noise, write_audio, write_encoded_audio

LONG_ID = "é" * 150
POOL = ["opus", "narrowband", "part", "Case", "case", LONG_ID, "a b", *(f"p{number}" for number in range(5))]
LABELS = dict(zip(POOL, ["spoof", "bonafide"] * 6, strict=True))
BASE_LABELS = {f"b{number}": ["spoof", "bonafide"][number % 2] for number in range(10)}
ALL_LABELS = LABELS | BASE_LABELS | {"other": "spoof"}
AUDIO_FORMATS = ["asvspoof", "parquet", "lhotse"]


def build_label_table(labels):
    return pd.DataFrame({"trial": list(labels), "label": list(labels.values())})


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    """A labelled pool in several codings with two trials for each speaker, a base set and an unknown set."""
    directory = tmp_path_factory.mktemp("export")
    paths = [write_audio(directory / f"{seed}.wav", make_noise(0.5, seed, 0.1)) for seed in range(len(ALL_LABELS))]
    paths[0] = write_encoded_audio(directory / "0.opus", load_speech()[None], RATE, "libopus")
    write_audio(paths[1], make_noise(0.5, 100, 0.1), 8000)
    write_audio(paths[2], load_speech(1))
    table = build_label_table(ALL_LABELS).assign(path=paths, speaker=[f"s{row // 2}" for row in range(len(paths))])
    table.loc[2, ["start", "end"]] = 0.5, 1.25
    workspace = Workspace.init(directory / "workspace", "probe-offline")
    workspace.add(table[:12].drop(columns="label").assign(split="mine"))
    workspace.add(table[12:22], "train")
    workspace.add(table[22:], "train", name="elsewhere", unknown=True)
    workspace.label(build_label_table(LABELS), annotator="<b>ann</b>|")
    return directory


@pytest.fixture
def labelled(source_directory, tmp_path):
    return Workspace(shutil.copytree(source_directory / "workspace", tmp_path / "workspace"))


def read_tree(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def read_recipe_part(directory, part):
    """Read one part as AASIST's recipe does: five fields split on single spaces, and `flac/ID.flac` by soundfile."""
    kind = "trn" if part == "train" else "trl"
    protocol = directory / "ASVspoof2019_LA_cm_protocols" / f"ASVspoof2019.LA.cm.{part}.{kind}.txt"
    rows = []
    for line in protocol.read_text().splitlines():
        speaker, key, _, _, label = line.split(" ")
        path = directory / f"ASVspoof2019_LA_{part}" / "flac" / f"{key}.flac"
        wave, rate = soundfile.read(path)
        assert (rate, wave.ndim, soundfile.info(path).format) == (RATE, 1, "FLAC")
        rows.append((speaker, key, label, wave))
    return pd.DataFrame(rows, columns=["speaker", "key", "label", "wave"])


def test_an_asvspoof_export_loads_as_the_recipes_read_it(labelled, source_directory, tmp_path):
    result = labelled.export(tmp_path / "LA", format="asvspoof", with_base=True)
    train, dev, evaluation = (read_recipe_part(tmp_path / "LA", part) for part in ("train", "dev", "eval"))
    assert result.splits == {"train": len(train), "validation": len(dev)} == {"train": 19, "validation": 4}
    assert list(evaluation.label) == list(dev.label) and set(dev.label) == {"spoof", "bonafide"}
    assert set(train.speaker).isdisjoint(dev.speaker)
    loaded = pd.concat([train, dev]).set_index("key")
    assert len({key.lower() for key in loaded.index}) == len(ALL_LABELS)
    table = pd.read_csv(tmp_path / "LA" / "trials.csv", index_col="trial")
    assert {trial: loaded.label[Path(path).stem] for trial, path in table.path.items()} == ALL_LABELS
    np.testing.assert_allclose(loaded.wave["part"], load_speech(1)[8000:20_000], atol=1e-4)
    np.testing.assert_allclose(loaded.wave["opus"], read_audio(source_directory / "0.opus"), atol=1e-4)
    assert len(loaded.wave["narrowband"]) == RATE
    columns = ["probability", "known", "label_source"]
    assert table.loc[["opus", "b0", "other"], columns].values.tolist() == [
        [0.75, False, "listeners"],
        [1.0, True, "trusted"],
        [1.0, False, "trusted"],
    ]
    assert table.other_split["opus"] == "mine"


def test_a_parquet_export_loads_in_hugging_face_datasets(labelled, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import datasets

    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 1)
    monkeypatch.setattr(parquet, "_ROW_GROUPS_PER_SHARD", 4)
    result = labelled.export(tmp_path / "set", format="parquet")
    assert len(list((tmp_path / "set" / "data").glob("train-*"))) == 3
    splits = datasets.load_dataset(str(tmp_path / "set"), cache_dir=str(tmp_path / "cache"))
    assert splits.num_rows == result.splits == {"train": 10, "validation": 2}
    features = splits["train"].features
    assert features["audio"] == datasets.Audio(sampling_rate=RATE)
    splits = splits.cast_column("audio", datasets.Audio(decode=False))  # decoding needs a system FFmpeg
    rows = {row["trial"]: row for split in splits.values() for row in split}
    assert {trial: features["label"].int2str(row["label"]) for trial, row in rows.items()} == LABELS
    wave, rate = soundfile.read(io.BytesIO(rows["part"]["audio"]["bytes"]))
    np.testing.assert_allclose(wave, load_speech(1)[8000:20_000], atol=1e-4)
    assert (rate, rows["part"]["probability"], rows["part"]["known"]) == (RATE, 0.75, False)


def test_a_lhotse_export_loads_in_lhotse(labelled, tmp_path):
    import lhotse

    result = labelled.export(tmp_path / "set", format="lhotse")
    splits = {split: lhotse.load_manifest(tmp_path / "set" / f"cuts_{split}.jsonl.gz") for split in result.splits}
    assert {split: len(cuts) for split, cuts in splits.items()} == result.splits
    cuts = (splits["train"] + splits["validation"]).to_eager()
    lhotse.validate(cuts, read_data=True)
    assert {cut.id: cut.supervisions[0].label for cut in cuts} == LABELS
    assert splits["train"].speakers.isdisjoint(splits["validation"].speakers)
    np.testing.assert_allclose(cuts["part"].load_audio()[0], load_speech(1)[8000:20_000], atol=1e-4)


@pytest.mark.parametrize(
    ("format_name", "pattern"), [("asvspoof", "trials.csv"), ("lhotse", "cuts_*"), ("parquet", "data/*")]
)
def test_add_reads_each_format_back(labelled, tmp_path, format_name, pattern):
    labelled.export(tmp_path / "set", format=format_name, validation=0)
    (source,) = (tmp_path / "set").glob(pattern)
    other = Workspace.init(tmp_path / "other")
    other.add(source, "train")
    assert {trial.name: trial.label for trial in load_training_data(other._context).base} == LABELS


@pytest.mark.parametrize("format_name", ["csv", *AUDIO_FORMATS])
def test_the_same_state_gives_the_same_bytes_and_the_manifest_hashes_them(labelled, tmp_path, format_name):
    directory = tmp_path / "set"
    output = directory / "curated.csv" if format_name == "csv" else directory
    result = labelled.export(output, format=format_name)
    files = read_tree(directory)
    manifest = json.loads(files.pop(result.manifest.name))
    assert manifest["files"] == {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    assert manifest["version"] == result.version == labelled.export(tmp_path / "table.csv").version
    before = read_tree(directory)
    assert labelled.export(output, format=format_name, with_base=True).version != result.version
    labelled.export(output, format=format_name)
    assert read_tree(directory) == before


def test_a_changed_label_changes_the_version_and_the_card_says_where_labels_came_from(labelled, tmp_path):
    version = labelled.export(tmp_path / "out.csv").version
    labelled.label(build_label_table({"p0": "spoof"}), annotator="fraud team", trusted=True)
    labelled.label(build_label_table({"p1": "spoof"}), annotator="second")
    result = labelled.export(tmp_path / "out.csv")
    assert result.version != version
    card = result.card.read_text()
    assert f"data set {result.version}" in card and "| pool (unknown) | 12 | 5 | 7 | 12 |" in card
    assert "origin | 1 | 0 | 1 |" in card and "can be wrong | 11 |" in card
    assert r"| \<b\>ann\</b\>\| | 12 |" in card and "50% of the pairs" in card and "0 were drawn at random" in card
    history = pd.read_csv(labelled.export(tmp_path / "history.csv", format="history").path)
    assert history[history.trusted][["trial", "source"]].values.tolist() == [["p0", "DataFrame"]]


def test_a_models_answers_are_marked_as_model_labelled(empty_workspace, source_directory, tmp_path):
    empty_workspace.add(source_directory / "5.wav")
    empty_workspace.label(build_label_table({"5": "spoof"}), annotator="model:aasist", trusted=True)
    assert list(pd.read_csv(empty_workspace.export(tmp_path / "out.csv").path).label_source) == ["model"]


def test_a_spoofed_call_is_one_clip_of_its_speech(empty_workspace, tmp_path):
    empty_workspace.add(write_audio(tmp_path / "call.wav", make_call(range(5), pause=6)))
    empty_workspace.label(build_label_table({"call": "spoof"}), trusted=True)
    result = empty_workspace.export(tmp_path / "LA", format="asvspoof")
    (wave,) = read_recipe_part(tmp_path / "LA", "train").wave
    assert len(wave) / RATE == pytest.approx(empty_workspace.trials().seconds.sum(), abs=0.01)
    assert pd.read_csv(tmp_path / "LA" / "trials.csv")[["trial", "bag"]].values.tolist() == [["call", True]]
    assert "labelled spoofed as a whole" in result.card.read_text()


def test_an_export_replaces_only_an_export(labelled, tmp_path, monkeypatch):
    directory = tmp_path / "set"
    (directory / "ASVspoof2019_LA_train").mkdir(parents=True)
    with pytest.raises(CuratorError, match=r"would overwrite .*ASVspoof2019_LA_train"):
        labelled.export(directory, format="asvspoof")
    labelled.export(directory, format="lhotse")
    (directory / "audio" / "notes.txt").write_text("mine")
    labelled.export(directory, format="parquet")
    files = read_tree(directory)
    assert {name.split("/")[0] for name in files} == {"README.md", "manifest.json", "data", "audio"}
    assert files["audio/notes.txt"] == b"mine"
    monkeypatch.setattr(clips, "encode_audio", lambda wave: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        labelled.export(directory, format="parquet", with_base=True)
    assert read_tree(directory) == files


def test_a_protocol_with_another_name_has_its_own_audio_directory(labelled, tmp_path):
    result = labelled.export(tmp_path / "round1.txt")
    assert (result.audio, len(result.path.read_text().splitlines())) == (tmp_path / "round1-audio", 12)
    assert len(read_recipe_part(result.audio, "train")) == 10


def test_the_exports_that_hold_a_recording_are_found(labelled, tmp_path):
    paths = [labelled.root / "history.csv", labelled.root / "pool.csv", labelled.root / "with-base.csv"]
    labelled.export(paths[0], format="history")
    labelled.export(paths[1])
    labelled.export(paths[2], with_base=True)
    moved = Workspace(labelled.root.rename(tmp_path / "moved"))
    assert moved.forget("b0").exports == [moved.root / "with-base.csv"]
    assert moved.forget("p0", confirm=True).exports == [moved.root / path.name for path in paths]
    with moved._context.db.read() as tx:
        assert sorted(len(record.trials) for record in exports.list_exports(tx)) == [11, 11, 22]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "parquet", "output": "set.parquet"}, "name a directory"),
        ({"validation": 20}, "--validation must be a fraction"),
        ({"group_by": "site"}, "no column 'site'"),
        ({"format": "kaldi"}, "no format 'kaldi'"),
    ],
)
def test_invalid_options_are_refused(labelled, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CuratorError, match=message):
        labelled.export(**options)


def build_rows(triples):
    trials = (
        Trial(index, str(index), "train", "", str(index), Span(""), 1, label, {"speaker": speaker}, digest=str(digest))
        for index, (digest, speaker, label) in enumerate(triples)
    )
    return [build_base_row(trial, is_known=True) for trial in trials]


@given(
    st.lists(
        st.tuples(st.integers(0, 30), st.sampled_from("-abcdefghij"), st.sampled_from(["spoof", "bonafide"])),
        min_size=1,
    )
)
def test_splits_share_no_recording_or_speaker_and_train_keeps_each_label(triples):
    rows = assign_splits(build_rows(triples))
    train, validation = ([row.trial for row in rows if row.split == split] for split in ("train", "validation"))
    assert {trial.digest for trial in train}.isdisjoint(trial.digest for trial in validation)
    assert ({t.attributes["speaker"] for t in train} & {t.attributes["speaker"] for t in validation}) <= {"-"}
    assert {trial.label for trial in train} == {label for _, _, label in triples}


def test_a_rare_class_reaches_validation():
    rows = assign_splits(build_rows((digest, "-", "spoof" if digest < 2 else "bonafide") for digest in range(102)))
    labels = [row.label for row in rows if row.split == "validation"]
    assert (labels.count("spoof"), labels.count("bonafide")) == (1, 20)
