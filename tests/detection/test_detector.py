"""A toy CM takes a tone for a spoof, so every expected verdict and region is known."""

import re
import runpy
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from curator import CuratorError, Detector, Workspace
from kit.sounds import RATE, load_speech, make_call, make_stereo_call, make_tone, write_audio
from kit.tone_detector import SPOOF_HERTZ, UNKNOWN_HERTZ

INSERT_START, INSERT_END = 1.5, 2.2


def add_tone(wave, start=0.0, end=None, hertz=SPOOF_HERTZ):
    span = slice(round(start * RATE), end and round(end * RATE))
    wave = wave.copy()
    wave[span] += 0.7 * make_tone(hertz, len(wave[span]) / RATE)
    return wave


def make_sentence(index):
    return np.concatenate([load_speech(index), load_speech(index + 1)])


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audio")
    for role, first in (("train", 0), ("dev", 40)):
        for index in range(first, first + 24, 2):
            write_audio(directory / role / "bonafide" / f"{index}.wav", make_sentence(index))
            write_audio(directory / role / "spoof" / f"s{index}.wav", add_tone(load_speech(index + 1)))
    turns = [add_tone(load_speech(index)) if index % 2 else load_speech(index) for index in range(70, 76)]
    write_audio(directory / "calls" / "duo.wav", make_stereo_call(turns))
    write_audio(directory / "calls" / "real.wav", make_sentence(46)[800:])
    write_audio(directory / "calls" / "partial.wav", add_tone(make_sentence(44), INSERT_START, INSERT_END))
    write_audio(directory / "calls" / "narrow.wav", make_call(range(80, 84))[::2], RATE // 2)
    return directory


@pytest.fixture(scope="module")
def source(audio, tmp_path_factory):
    workspace = Workspace.init(tmp_path_factory.mktemp("source"), "probe-offline")
    for role in ("train", "dev"):
        workspace.add(audio / role, role)
    workspace.add(audio / "calls")
    workspace.import_model("kit.tone_detector:ToneDetector", name="tones", gives="logits", bonafide_is=1)
    return workspace


@pytest.fixture(scope="module")
def model_file(source, tmp_path_factory):
    return source.export_model(output=tmp_path_factory.mktemp("export") / "cm.safetensors")


@pytest.fixture(scope="module")
def detector(model_file):
    return Detector(model_file, trust_code=True)


def test_predictions_equal_the_workspaces_recordings(source, detector, audio):
    expected = source.score("pool", by_recording=True).table
    assert list(expected) == ["filename", "cm-score", "path", "audio_channel", "start", "end"]
    assert expected["cm-score"].is_monotonic_increasing
    for prediction, row in zip(detector.predict(list(expected.path)), expected.itertuples(index=False), strict=True):
        assert prediction.score == pytest.approx(row[1], abs=0.01)
        assert (prediction.path, prediction.audio_channel, prediction.start, prediction.end) == row[2:]


def test_a_spoofed_side_and_a_short_insert_are_caught_and_located(model_file, detector, audio):
    duo, _, partial, real = detector.predict(audio / "calls")
    assert (duo.decision, {region.audio_channel for region in duo.regions}) == ("spoof", {1})
    assert (real.decision, real.regions, partial.decision) == ("bonafide", [], "spoof")
    assert (partial.start, partial.end) == pytest.approx((INSERT_START, INSERT_END), abs=0.3)
    assert Detector(model_file, windows=False, trust_code=True).predict(partial.path)[0].decision == "bonafide"
    assert detector.predict(duo.path, channel=0)[0].decision == "bonafide"


def test_windows_reject_no_more_bona_fide_speech(source):
    thresholds = {model.name: model.details["threshold"]["value"] for model in source.models()}
    tables = [source.score("dev", by_recording=True, windows=windows).table for windows in (False, True)]
    without, with_windows = (set(table.filename[table["cm-score"] <= thresholds["tones"]]) for table in tables)
    assert with_windows == without


def test_arrays_and_archives_score_as_files_do(detector, audio, tmp_path):
    soundfile = pytest.importorskip("soundfile")
    with zipfile.ZipFile(tmp_path / "day.zip", "w") as archive:
        archive.write(audio / "calls" / "duo.wav", "duo.wav")
    samples = soundfile.read(audio / "calls" / "duo.wav", dtype="int16")[0]
    expected, *others = detector.predict(
        audio / "calls" / "duo.wav", tmp_path / "day.zip", samples, samples.T / 32768, sample_rate=RATE
    )
    assert [other.score for other in others] == pytest.approx([expected.score] * 3)
    assert [other.path for other in others] == [f"{tmp_path}/day.zip/duo.wav", None, None]
    with pytest.raises(CuratorError, match="sample_rate"):
        detector.predict(samples)
    with pytest.raises(CuratorError, match=r"shape \(100, 100\)"):
        detector.predict(np.zeros((100, 100)), sample_rate=RATE)


def test_unusable_files_get_rows_and_an_exit_status(model_file, audio, tmp_path, cli):
    (tmp_path / "text.wav").write_text("not audio")
    files = [write_audio(tmp_path / f"{seconds}.wav", np.zeros(round(seconds * RATE))) for seconds in (0.1, 3, 40)]
    files += [tmp_path / "text.wav", tmp_path / "missing.wav", audio / "calls" / "real.wav"]
    result = cli("predict", model_file, *files, "--trust-code", "-o", tmp_path / "out.csv")
    table = pd.read_csv(tmp_path / "out.csv")
    assert (result.code, list(table.decision)) == (3, [*["no-speech"] * 3, *["unreadable"] * 2, "bonafide"])
    assert list(table.score.isna()) == list(table.problem.notna()) == [True] * 5 + [False]


def test_predict_and_score_write_the_same_timeline_and_regions(source, model_file, audio, tmp_path, cli):
    commands = {
        "predict": ["predict", model_file, audio / "calls", "--trust-code"],
        "score": [source, "score", "--set", "pool"],
    }
    for name, command in commands.items():
        paths = "-o", tmp_path / f"{name}.csv", "--rttm", tmp_path / f"{name}.rttm", "--audacity", tmp_path / name
        assert cli(*command, "--timeline", "--calibrated", *paths).code == 0
        assert {path.name for path in (tmp_path / name).iterdir()} >= {"duo.labels.txt", "partial.labels.txt"}
    assert (tmp_path / "predict.rttm").read_text() == (tmp_path / "score.rttm").read_text()
    columns = ["start", "end", "region_start", "region_end", "region_score"]
    predicted, scored = (pd.read_csv(tmp_path / f"{name}.csv")[columns] for name in commands)
    pd.testing.assert_frame_equal(predicted, scored, atol=0.01)


@pytest.mark.parametrize("target", ["model", "calls/real.wav", "calls/plain"])
def test_predict_never_overwrites_an_input(model_file, audio, tmp_path, cli, target):
    calls = shutil.copytree(audio / "calls", tmp_path / "calls")
    inputs = shutil.copy(model_file, tmp_path / "model"), calls, shutil.copy(calls / "real.wav", calls / "plain")
    content = (tmp_path / target).read_bytes()
    for option, name in (("-o", "out.csv"), ("--rttm", "out.rttm")):
        (tmp_path / name).symlink_to(tmp_path / target)
        result = cli("predict", *inputs, "--trust-code", option, tmp_path / name)
        assert (result.code, "would replace the input" in " ".join(result.err.split())) == (1, True)
    assert (tmp_path / target).read_bytes() == content


def test_evaluate_by_recording_measures_the_exported_detector(source, detector, tmp_path):
    workspace = Workspace(shutil.copytree(source.root, tmp_path / "workspace"))
    for index in range(2):
        write_audio(tmp_path / "new" / "bonafide" / f"r{index}.wav", make_sentence(110 + 2 * index))
        insert = add_tone(make_sentence(116 + 2 * index), INSERT_START, INSERT_END)
        write_audio(tmp_path / "new" / "spoof" / f"i{index}.wav", insert)
    workspace.add(tmp_path / "new", "test")
    predictions = detector.predict(tmp_path / "new")
    assert [prediction.decision for prediction in predictions] == ["bonafide"] * 2 + ["spoof"] * 2
    for windows, expected in ((True, (0, 0)), (False, (0, 1))):
        point = workspace.evaluate(by_recording=True, windows=windows).at_model_threshold
        assert (point.real_rejected, point.spoofs_accepted) == expected


def test_the_file_carries_the_operating_point(source, tmp_path):
    expected = source.score("dev", reject_real=0.2).thresholds.score
    exported = Detector(source.export_model(output=tmp_path / "cm.safetensors", reject_real=0.2), trust_code=True)
    assert (exported.threshold, exported.settings.reject_real) == (expected, 0.2)
    assert source.score("dev", decide=True).thresholds.score != expected


def test_an_export_never_overwrites_a_stored_model(source, monkeypatch):
    stored = source.root / "models" / "tones.safetensors"
    content = stored.read_bytes()
    monkeypatch.chdir(stored.parent)
    for output in (stored, None):
        with pytest.raises(CuratorError, match="tones"):
            source.export_model(output=output)
    assert stored.read_bytes() == content


def test_score_takes_a_span_and_an_external_file(source, detector, audio, tmp_path):
    whole, insert, before = source.score(recordings=["partial", "partial@1.5-2.2", "partial@0.5-1.2"]).table["cm-score"]
    assert insert < min(whole, before) and whole != before
    path = write_audio(tmp_path / "new.wav", add_tone(make_sentence(50), INSERT_START, INSERT_END))
    (row,) = source.score(recordings=path).table.to_dict("records")
    assert (row["decision"], row["cm-score"]) == ("spoof", pytest.approx(detector.predict(path)[0].score, abs=0.01))
    assert "new" not in set(source.score().table.filename)


def test_a_clear_spoof_is_never_an_abstention(source):
    table = source.using(abstention={"keep": 0.01}).score("pool", by_recording=True, decide=True).table
    assert table.set_index("filename").decision[["duo", "real"]].tolist() == ["spoof", "abstain"]


def test_pool_labels_train_the_window_head_unless_the_model_contradicts_them(source, tmp_path):
    workspace = Workspace(shutil.copytree(source.root, tmp_path / "workspace"))
    for index in range(6):
        write_audio(tmp_path / "more" / f"real{index}.wav", load_speech(100 + index))
        write_audio(tmp_path / "more" / f"tone{index}.wav", add_tone(load_speech(110 + index)))
    workspace.add(tmp_path / "more", name="more")

    def label_as_spoof_and_get_weights(prefix):
        workspace.label(pd.DataFrame({"trial": [f"{prefix}{index}" for index in range(6)], "label": "spoof"}))
        path = workspace.export_model(output=tmp_path / f"{prefix}.safetensors")
        return Detector(path, trust_code=True).settings.window_head.weights

    assert label_as_spoof_and_get_weights("real") == [0, 0, 0, 1]  # the model's score alone
    assert label_as_spoof_and_get_weights("tone")[0] < 0  # the fraction of frames with the tone


def test_a_labelled_span_makes_its_recording_suspect(source, tmp_path):
    """The CM ignores this tone, so only the window head can learn it."""
    workspace = Workspace(shutil.copytree(source.root, tmp_path / "workspace"))
    for index in range(6):
        wave = add_tone(make_sentence(90 + 2 * index), INSERT_START, INSERT_END, UNKNOWN_HERTZ)
        write_audio(tmp_path / "tones" / f"p{index}.wav", wave)
    workspace.add(tmp_path / "tones", name="tones")
    threshold = workspace.models()[0].details["threshold"]["value"]
    before = workspace.score("tones", by_recording=True).table
    workspace.label(
        pd.DataFrame({"trial": [f"p{index}@1.5-2.2" for index in range(6)], "label": "spoof"}), trusted=True
    )
    after = workspace.score("tones", by_recording=True).table
    assert before["cm-score"].min() > threshold >= after["cm-score"].max()
    assert after.start.between(1.2, 1.8).all()
    workspace.select(100, strategy="random", heatmaps=False)
    assert {Path(entry.path).parent.name for entry in workspace.queue() if entry.kind != "known"} == {"calls"}


@pytest.mark.parametrize(("name", "message"), [("cm.onnx", "not a usable ONNX"), ("cm.pt", "not a model that curator")])
def test_a_file_that_is_no_export_is_refused(tmp_path, name, message):
    with pytest.raises(CuratorError, match="model export"):
        Detector(tmp_path / name)
    (tmp_path / name).write_text("text")
    with pytest.raises(CuratorError, match=message):
        Detector(tmp_path / name)


def test_the_nightly_recipe_is_idempotent(workspace, corpus, repository, tmp_path, monkeypatch):
    script = re.search(r"```py\n(.*?)```", (repository / "docs" / "nightly.md").read_text(), re.DOTALL)[1]
    (tmp_path / "nightly.py").write_text(script.replace("= 50, 50, 40", "= 24, 5, 2"))
    for index in range(30):
        write_audio(tmp_path / "monday" / f"call-{index}.wav", load_speech(100 + index))
    (tmp_path / "monday" / "broken.wav").write_text("not audio")
    model, outcomes = workspace.export_model(output=tmp_path / "cm.safetensors", windows=False), tmp_path / "cases.csv"
    pd.read_csv(corpus / "pool.csv")[::5].assign(path=lambda table: f"{corpus}/" + table.path).to_csv(
        outcomes, index=False
    )
    monkeypatch.setattr(sys, "argv", ["nightly.py", *map(str, (workspace.root, model, tmp_path / "monday", outcomes))])
    runs = []
    for _ in range(2):
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_path(str(tmp_path / "nightly.py"), run_name="__main__")
        status = workspace.status()
        runs.append((status.sets, len(status.rounds), status.labels, [model.name for model in workspace.models()]))
        assert exit_info.value.code in (3, 4)
    assert runs[0] == runs[1]
    assert (len(status.rounds), len(workspace.models()), sum(status.labels.values())) == (1, 2, 20)
    assert 24 <= next(info.trials for info in status.sets if info.name == "monday") <= 30
    assert len(pd.read_csv(workspace.root / "nightly" / "monday.csv")) == 31
