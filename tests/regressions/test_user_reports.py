"""Faults that users of similar tools reported, one test for each kind."""

import random
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import resample_poly

from curator import CuratorError, load_model, read_audio
from curator.confidence import TrainingScores, estimate_confidence
from curator.config import ExplainConfig
from curator.explain.values import explain_wave
from curator.inference import outputs
from curator.labels.splits import load_training_data
from curator.manifests.tables import write_table
from curator.metrics import detection
from curator.models.adapters.pytorch import OwnModule
from curator.models.base import compute_weights_digest
from curator.selection import STRATEGIES, run_strategy
from kit.pools import NO_LABELS, make_pool, select_rows
from kit.sounds import RATE, load_speech, make_noise, submit_labels, write_audio, write_clips
from kit.studio import build_result, set_annotators, update_config


def test_class_order_is_declared_and_checked(empty_workspace, tmp_path):
    write_clips(tmp_path / "pool", [f"{index}.wav" for index in range(8)])
    empty_workspace.add(tmp_path / "pool")
    results = []
    for factory, column in (("kit.toys:Tilt", 1), ("kit.toys:SwappedTilt", 0)):
        empty_workspace.import_model(factory, gives="logits", bonafide_is=column)
        empty_workspace.select(4, heatmaps=False)
        results.append(
            ([entry.trial for entry in empty_workspace.queue()], empty_workspace.score().table["cm-score"].tolist())
        )
        empty_workspace.cancel_round()
    assert results[0] == results[1]
    for index in range(10, 22):
        write_audio(
            tmp_path / "dev" / ("spoof" if index % 2 else "real") / f"{index}.wav",
            load_speech(index) + index % 2 * make_noise(1.8),
        )
    empty_workspace.add(tmp_path / "dev", "dev")
    with pytest.raises(CuratorError, match="looks reversed"):
        empty_workspace.import_model("kit.toys:SwappedTilt", gives="logits", bonafide_is=1)


def test_energy_is_refused_on_log_probabilities(empty_workspace, tmp_path):
    write_clips(tmp_path / "pool", [f"{index}.wav" for index in range(20)])
    empty_workspace.add(tmp_path / "pool")
    probabilities = np.linspace(0.1, 0.9, 20)
    write_table(
        tmp_path / "out.csv",
        ("trial", "logit0", "logit1"),
        zip(range(20), *np.log([probabilities, 1 - probabilities]), strict=True),
    )
    empty_workspace.import_model(tmp_path / "out.csv", gives="log-probabilities", bonafide_is=1)
    with pytest.raises(CuratorError, match=r"log-probabilities.*Use the max-prob"):
        empty_workspace.select(3, estimator="energy")


def test_the_protocol_not_the_directory_is_the_manifest(empty_workspace, tmp_path):
    write_clips(tmp_path / "flac", [f"LA_{index}.flac" for index in range(12)])
    labels = {f"LA_{index}": "spoof" if index % 3 else "bonafide" for index in (99, *range(9, -1, -1))}
    (tmp_path / "protocol.txt").write_text("".join(f"S {trial} - - {label}\n" for trial, label in labels.items()))
    added = empty_workspace.add(tmp_path / "protocol.txt", "train")
    assert (added.added, added.unlisted, [entry.reason for entry in added.set_aside]) == (10, 2, ["missing"])
    assert all(
        trial.span.location.endswith(f"{trial.name}.flac") and trial.label == labels[trial.name]
        for trial in load_training_data(empty_workspace._context).base
    )


def test_one_bad_file_does_not_stop_the_job(workspace_with_model, tmp_path):
    *_, cut, blank = write_clips(tmp_path / "in", [f"{name}.flac" for name in (*range(10), "cut", "empty")])
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    blank.write_bytes(b"")
    set_aside = workspace_with_model.add(tmp_path / "in").set_aside
    assert [(entry.path, entry.reason) for entry in set_aside] == [(str(cut), "cut"), (str(blank), "empty")]
    assert workspace_with_model.score().scored == workspace_with_model.select(12, heatmaps=False).selected == 10


def test_a_byte_copy_shares_a_label_and_a_filtered_copy_does_not(workspace_with_model, tmp_path):
    shutil.copy(write_audio(tmp_path / "in" / "clip.wav", load_speech()), tmp_path / "in" / "copy.wav")
    write_audio(tmp_path / "in" / "filtered.wav", np.convolve(load_speech(), [0.5, 0.5], "same"))
    workspace_with_model.add(tmp_path / "in")
    assert workspace_with_model.select(3, heatmaps=False).selected == 2
    submit_labels(workspace_with_model, {"filtered": "spoof"}, ["filtered"])
    assert {entry.trial: entry.label for entry in workspace_with_model.queue()} == {"clip": None, "filtered": "spoof"}
    submit_labels(workspace_with_model, {"clip": "bonafide"}, ["clip"])
    table = pd.read_csv(workspace_with_model.export(tmp_path / "out.csv").path)
    assert dict(table[["trial", "label"]].values) == {"clip": "bonafide", "copy": "bonafide", "filtered": "spoof"}


def test_eer_with_ties_without_them_and_with_one_class():
    assert detection.compute_eer(np.zeros(50), np.zeros(50)) == 0.5
    bonafide, spoof = np.random.default_rng(0).standard_normal((2, 50)) + np.array([[1], [0]])
    rates = [((bonafide <= cut).mean(), (spoof > cut).mean()) for cut in np.sort(np.append(bonafide, spoof))]
    assert detection.compute_eer(bonafide, spoof) == pytest.approx(
        np.mean(min(rates, key=lambda pair: abs(pair[0] - pair[1])))
    )
    with pytest.raises(CuratorError, match="both classes"):
        detection.compute_eer(bonafide, spoof[:0])


@pytest.mark.parametrize("strategy", STRATEGIES.names())
def test_zero_distances_still_give_distinct_picks(strategy):
    pool = make_pool(np.repeat(np.eye(3), 4, 0), np.repeat([1, -1, 2], 4))
    assert len(set(select_rows(strategy, pool, 7))) == 7
    assert sorted(select_rows(strategy, pool, 20)) == list(range(12))


def test_labels_stay_with_their_trials_as_the_pool_grows(workspace_with_model, tmp_path):
    expected_labels = {}
    for number in range(3):
        write_clips(tmp_path / "in", [f"{9 - number}-{index}.wav" for index in range(10)], first=10 * number)
        workspace_with_model.add(tmp_path / "in")
        workspace_with_model.select(5, heatmaps=False)
        if number != 1:
            labels = {entry.trial: ["spoof", "bonafide"][entry.rank % 2] for entry in workspace_with_model.queue()}
            submit_labels(workspace_with_model, labels)
            expected_labels |= {str(tmp_path / "in" / f"{trial}.wav"): label for trial, label in labels.items()}
    assert len({entry.trial for number in (1, 2, 3) for entry in workspace_with_model.queue(number)}) == 15
    assert (
        dict(pd.read_csv(workspace_with_model.export(tmp_path / "out.csv").path)[["path", "label"]].values)
        == expected_labels
    )


def test_a_seed_gives_the_same_picks_in_another_process_with_the_manifest_shuffled(
    workspace, workspace_with_model, corpus, tmp_path
):
    paths = sorted((corpus / "pool").iterdir())
    random.Random(0).shuffle(paths)
    write_table(tmp_path / "shuffled.csv", ["path"], ([path] for path in paths))
    workspace_with_model.add(tmp_path / "shuffled.csv")
    options = ["select", "--budget", "20", "--seed", "5", "--audit", "0.25", "--no-heatmaps"]
    subprocess.run([sys.executable, "-m", "curator", *options], cwd=workspace_with_model.root, check=True)
    workspace.select(20, seed=5, audit=0.25, heatmaps=False)
    assert [entry.trial for entry in workspace_with_model.queue()] == [entry.trial for entry in workspace.queue()]


@pytest.mark.parametrize("estimator", ["mahalanobis", "novelty"])
@pytest.mark.parametrize("scale", [0.001, 1, 1000])
def test_few_points_in_many_dimensions_stay_well_conditioned(estimator, scale):
    points = np.random.default_rng(0).standard_normal((50, 64)) * (np.arange(64) >= 10)
    points[40:] += 8
    known = TrainingScores(make_pool(scale * points[:20]).scores, np.arange(20) % 2, np.arange(20) % 2)
    confidence = estimate_confidence(estimator, make_pool(scale * points[20:]).scores, lambda: known)
    assert confidence[20:].max() < confidence[:20].min()


def test_a_score_does_not_depend_on_its_batch(template):
    model, short = load_model(template.root / "models" / "first.safetensors"), load_speech()[:RATE]
    single, batched = model.infer([short]), model.infer([np.tile(load_speech(1), 5), short])
    for name in ("logits", "embedding"):
        np.testing.assert_allclose(batched[name][1], single[name][0], atol=1e-5)


def test_audio_loads_with_no_ffmpeg_program_and_no_torchcodec(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "torchcodec", None)
    stereo = np.stack([resample_poly(load_speech(), 441, 160)] * 2, 1)
    for path in (write_audio(tmp_path / "a.wav", load_speech()), write_audio(tmp_path / "b.flac", stereo, 44_100)):
        assert np.corrcoef(read_audio(str(path)), load_speech())[0, 1] > 0.999


def test_values_through_an_lstm_and_attention_are_localized_and_additive_and_leave_the_model_unchanged():
    torch.manual_seed(0)
    model = OwnModule({"output": "logits", "bonafide_is": 1}, "kit.toys:OneSpot", ".").eval()
    before, explanation = (
        compute_weights_digest(model.state_dict()),
        explain_wave(model, load_speech(), ExplainConfig()),
    )
    mass = np.abs(explanation.values)
    assert mass[77:123, 92:132].sum() > 0.9 * mass.sum()
    assert explanation.sum_error < 0.05
    assert (compute_weights_digest(model.state_dict()), model.training) == (before, False)


def test_media_with_odd_names_from_anywhere_is_served(workspace_with_model, studio, tmp_path, monkeypatch):
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", studio.credentials["token"])
    workspace = set_annotators(update_config(workspace_with_model, studio={"url": studio.url}), "first")
    for path in [
        *write_clips(workspace.root, ["a b #1.wav", "é&ü%20.wav"]),
        *write_clips(tmp_path / "outside", ["<b>$x.wav"], 2),
    ]:
        workspace.add(path)
    workspace.select(3)
    urls = [task["data"][key] for _, task in studio.list_round_tasks(workspace) for key in ("audio", "heatmap")]
    assert [studio.get_user_client("first").get(url).status_code for url in urls] == [200] * 6


def test_syncing_twice_changes_nothing(studio_workspace, studio, proxy):
    for name in ("first", "second"):
        studio.get_user_client(name)
    workspace = set_annotators(update_config(studio_workspace, studio={"url": proxy.url}), "first", "second")
    proxy.inject_fault(r"POST .*/import\?return", "disconnect")
    workspace.select(3, votes=2, heatmaps=False)
    workspace.studio_push()
    workspace.studio_push()
    tasks = [task for _, task in studio.list_round_tasks(workspace)]
    skipped, edited, disputed = (task for task in tasks if task["owner"] == "first")
    _, _, disputed_copy = (task for task in tasks if task["owner"] == "second")
    studio.annotate_task(skipped, [], was_cancelled=True)
    edit = f"/api/annotations/{studio.annotate_task(edited, build_result('spoof'))}/"
    studio.annotate_task(disputed, build_result("spoof"))
    studio.annotate_task(disputed_copy, build_result("bonafide"))
    workspace.studio_pull()
    studio.get_user_client("first").patch(edit, json={"result": build_result("bonafide")})
    workspace.studio_pull()
    assert [(trial.name, trial.label) for trial in load_training_data(workspace._context).annotated] == [
        (workspace.queue()[1].trial, "bonafide")
    ]


def test_a_rejected_token_gets_one_clear_message(studio_workspace, cli, monkeypatch):
    studio_workspace.select(2, heatmaps=False, push=False)
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", "0123456789" * 4)
    error = cli(studio_workspace, "studio", "push").err
    assert "personal access token" in error and "legacy token" in error and "0123456789" not in error
    assert [(entry.status, entry.sent) for entry in studio_workspace.queue()] == [("pending", False)] * 2


@pytest.mark.parametrize("strategy", STRATEGIES.names())
def test_a_large_pool_needs_under_200_mb_and_any_shortlist_is_recorded(strategy):
    rng = np.random.default_rng(0)
    pool = make_pool(rng.standard_normal((200_000, 64), np.float32), rng.standard_normal(200_000))
    tracemalloc.start()
    selection = run_strategy(strategy, pool, NO_LABELS, 500, rng)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(selection.picks) == 500 and peak < 200e6
    assert selection.considered == {"frontier": 10_000, "herding": 5000}.get(strategy, 200_000)


def test_interrupted_scoring_keeps_completed_batches(workspace_with_model, corpus, template, monkeypatch):
    """test_faults.py kills real processes, in retraining too."""
    workspace_with_model.add(corpus / "pool")
    extract_batch, call_indices, completed = outputs._extract_batch, iter(range(99)), []

    def extract_or_interrupt(view, extractor, trials):
        if (call := next(call_indices)) == 3:
            raise KeyboardInterrupt
        completed.extend(trials if call < 3 else [])
        return extract_batch(view, extractor, trials)

    monkeypatch.setattr(outputs, "_extract_batch", extract_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        workspace_with_model.using(compute={"workers": 1}).score()
    resumed = workspace_with_model.score()
    assert completed and resumed.computed == 100 - len(completed)
    pd.testing.assert_frame_equal(resumed.table, template.score("pool").table)


def test_clips_at_the_shortest_and_longest_lengths(workspace_with_model, tmp_path):
    long = np.concatenate([load_speech(index) for index in range(17)])
    for length in (0, 1, 2999, 3000, 3001, 30 * RATE, 30 * RATE + 1):
        write_audio(tmp_path / "in" / f"{length}.wav", long[:length])
    write_audio(tmp_path / "in" / "silence.wav", np.zeros(RATE))
    assert {entry.trial for entry in workspace_with_model.add(tmp_path / "in").set_aside} == {"0", "1", "2999"}
    table = workspace_with_model.score().table
    assert {name for name in table.filename if not name.startswith("48000")} == {"3000", "3001", "silence"}
    assert sum(table.filename.str.startswith("480000@")) == sum(table.filename.str.startswith("480001@")) > 1
    assert np.isfinite(table["cm-score"]).all()
