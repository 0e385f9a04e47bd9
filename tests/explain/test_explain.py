import io

import numpy as np
import pytest
import torch
from PIL import Image

from curator import load_model, read_audio
from curator.config import ExplainConfig
from curator.explain import evidence, values, view
from curator.explain.heatmap import draw_heatmap
from curator.explain.values import explain_wave
from curator.models.adapters import nii
from curator.models.adapters.pytorch import OwnModule
from curator.models.serialization import read_weights
from curator.workspace import Workspace
from kit.sounds import RATE, load_speech, make_noise, make_tone, submit_labels, write_audio


@pytest.fixture(scope="module")
def released_model(checkpoint):
    return nii.convert_checkpoint(read_weights(checkpoint)).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def waves(shared):
    return [read_audio(str(path)) for path in sorted((shared / "asvspoof2019" / "flac").iterdir())[::28]]


def compute_correlation(first, second):
    return np.corrcoef(first.values.ravel(), second.values.ravel())[0, 1]


def test_values_sum_to_the_score_difference(released_model, waves):
    explanations = [explain_wave(released_model, wave, ExplainConfig()) for wave in waves]
    assert np.median([explanation.sum_error for explanation in explanations]) < 0.05
    logits = released_model.infer(waves)["logits"]
    assert [explanation.score for explanation in explanations] == pytest.approx(logits[:, 1] - logits[:, 0], abs=0.01)


def test_the_default_agrees_with_many_steps_and_with_shaps_own_explainer(released_model, waves):
    wave = waves[0][: 2 * RATE]
    default = explain_wave(released_model, wave, ExplainConfig())
    assert compute_correlation(default, explain_wave(released_model, wave, ExplainConfig(steps=128))) > 0.98
    assert compute_correlation(default, explain_wave(released_model, wave, ExplainConfig(method="gradient"))) > 0.95


def test_probe_integration_agrees_with_the_midpoint_rule(workspace, truth, monkeypatch):
    workspace.select(20, heatmaps=False)
    submit_labels(workspace, truth)
    probe = load_model(workspace._context.get_model_path(workspace.using(probe={"excitation": True}).retrain().model))
    wave = load_speech(3)[:RATE]
    default = explain_wave(probe, wave, ExplainConfig())
    monkeypatch.setattr(values, "can_integrate_in_one_pass", lambda *_: False)
    reference = explain_wave(probe, wave, ExplainConfig(steps=32))
    assert compute_correlation(default, reference) > 0.97
    assert default.sum_error < 0.04
    assert (default.score, default.background_score) == pytest.approx(
        (reference.score, reference.background_score), abs=1e-3
    )


def test_a_long_clip_is_explained_in_parts_that_fit_in_memory(monkeypatch):
    model, lengths = OwnModule({"output": "logits", "bonafide_is": 1}, "kit.toys:Tilt", ".").eval(), []
    wave = np.concatenate([load_speech(index) for index in range(6)])
    whole = explain_wave(model, wave, ExplainConfig())
    model.module.register_forward_pre_hook(
        lambda _, inputs: lengths.append(inputs[0].shape[1] * inputs[0].requires_grad)
    )
    monkeypatch.setattr(view, "_GRADIENT_BYTES", 1_000_000)
    in_parts = explain_wave(model, wave, ExplainConfig())
    assert max(lengths) < len(wave) / 2
    assert compute_correlation(in_parts, whole) > 0.95 and in_parts.sum_error < 0.05 and in_parts.score == whole.score


def add_whistle(wave, start):
    wave[int(start * RATE) :][: int(0.3 * RATE)] += 0.3 * make_tone(5500, 0.3)
    return wave


def train_workspace(directory, add_artifact, clip=load_speech):
    """Return a workspace with an LCNN trained on classes that differ only by `add_artifact`."""
    for index in range(32):
        write_audio(directory / "in" / "bonafide" / f"{index}.wav", clip(index))
        write_audio(directory / "in" / "spoof" / f"{index}.wav", add_artifact(clip(index), index))
    workspace = Workspace.init(directory, "lcnn", training={"epochs": 12, "batch_size": 16, "learning_rate": 1e-3})
    workspace.add(directory / "in", "train")
    assert workspace.train().comparisons[0].after == 0
    return workspace


@pytest.fixture(scope="module")
def whistle_workspace(tmp_path_factory):
    return train_workspace(tmp_path_factory.mktemp("whistle"), lambda wave, index: add_whistle(wave, 0.1 + index / 25))


@pytest.mark.parametrize("method", ["path", "gradient", "masking"])
def test_a_planted_artefact_is_found_in_time_and_frequency(whistle_workspace, tmp_path, method):
    clip = write_audio(tmp_path / "clip.wav", add_whistle(load_speech(40), 1.0))
    (result,) = whistle_workspace.using(explain={"method": method}).explain(clip, output=tmp_path)
    with np.load(result.arrays) as arrays:
        assert 0.85 < arrays["seconds"][arrays["temporal"][0].argmax()] < 1.45
        assert 5000 <= arrays["hertz"][arrays["spectral"][0].argmax()] <= 6000


def test_a_band_shortcut_is_found(whistle_workspace, cli):
    groups = cli(whistle_workspace, "explain", "--set", "train", "--clips", 2, "--json").json["groups"]
    assert (np.array(groups["spoof"]["bands"]) - groups["bonafide"]["bands"]).argmin() == 5


def test_a_silence_shortcut_is_found(tmp_path):
    def make_padded_clip(index):
        return np.concatenate([load_speech(index)[RATE // 2 : RATE], make_noise(0.5, index, 1e-4)])

    def add_tone_to_silence(wave, index):
        return np.concatenate([wave[: RATE // 2], 1e-3 * make_tone(3000, 0.5) + wave[RATE // 2 :]])

    spoof = (
        train_workspace(tmp_path, add_tone_to_silence, make_padded_clip).explain_set("train", clips=2).groups["spoof"]
    )
    assert spoof.speech_share < spoof.speech_time - 0.1


def test_band_values_are_exact_and_several_models_are_compared(workspace, cli, truth):
    workspace.import_model("kit.toys:OneSpot", gives="logits", bonafide_is=1, name="spot")
    options = ("--model", "first", "--model", "spot", "--bands", "--top", "--json")
    results = cli(workspace, "explain", next(iter(truth)), *options).json
    for result in results:
        assert sum(result["bands"]) == pytest.approx(result["score"] - result["background_score"], abs=1e-3)
        assert all(Image.open(result[name]).width > 1000 for name in ("figure", "top_figure", "comparison"))
    assert np.abs(results[1]["bands"]).argmax() == 3


@pytest.fixture
def spot_model():
    torch.manual_seed(0)
    return OwnModule({"output": "logits", "bonafide_is": 1}, "kit.toys:OneSpot", ".").eval()


def test_top_view_keeps_the_top_fraction_of_points(spot_model):
    explanation = explain_wave(spot_model, load_speech(), ExplainConfig())
    explanation.values[:] = np.random.default_rng(0).standard_normal(explanation.values.shape)
    point_count = len(np.unique(evidence.select_top_attribution(explanation).maps[1])) - 1
    assert point_count == pytest.approx(0.002 * explanation.values.size, abs=2)


def test_heatmap_draws_attribution_at_its_time_and_frequency(spot_model):
    explanation = explain_wave(spot_model, load_speech(), ExplainConfig())
    explanation.values[:] = 0
    explanation.values[135:180, 192:] = -1  # the last quarter of the time, and the top 2 kHz
    pixels = np.asarray(Image.open(io.BytesIO(draw_heatmap(explanation))).convert("RGB")).astype(int)
    panel = pixels[283:410, 56:906]
    rows, columns = np.nonzero(panel[..., 0] - panel[..., 2] > 60)
    assert (rows.mean() / 127, columns.mean() / 850) == pytest.approx((1 / 8, 7 / 8), abs=0.03)


def test_digital_silence_is_drawn(spot_model):
    assert draw_heatmap(explain_wave(spot_model, np.zeros(2 * RATE, np.float32), ExplainConfig())).startswith(
        b"\x89PNG"
    )
