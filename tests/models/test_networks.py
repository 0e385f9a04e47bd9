import os

import numpy as np
import pandas as pd
import pytest
import torch

from curator import CuratorError, load_model, read_audio
from curator.models import NETWORKS
from curator.models.networks.lcnn_optimized import Lcnn
from curator.models.networks.lfcc import Lfcc, PowerSpectrogram
from kit.sounds import load_speech

BUILT_IN_KINDS = ["lcnn", "res-tssdnet-1d", "res-tssdnet-2d", "pc-darts"]


def compute_lfcc(wave):
    return Lfcc()(PowerSpectrogram()(wave[None]))[0]


def test_each_model_class_has_its_registry_name_as_kind():
    assert [NETWORKS[name].kind for name in NETWORKS.names()] == NETWORKS.names()


def test_lfcc_golden_values():
    time = torch.arange(16_000, dtype=torch.float64) / 16_000
    features = compute_lfcc((0.5 * torch.sin(2000 * torch.pi * time) + 0.1 * torch.sin(6600 * torch.pi * time)).float())
    assert features.shape == (101, 60)
    assert features[50, [0, 1, 2, 3, 19]].tolist() == pytest.approx(
        [0.21232, 5.13143, -0.09292, -0.49380, 0.27219], abs=1e-3
    )
    assert features[50, 20:].abs().max() < 1e-3
    assert compute_lfcc(torch.zeros(16_000))[50].tolist() == pytest.approx([-6.9237] + [0] * 59, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "options", "count"),
    [
        ("lcnn", {}, 269_826),
        ("lcnn", {"branch": True}, 282_371),
        ("lcnn", {"head": "am-softmax"}, 282_304),
        ("lcnn", {"head": "am-softmax", "branch": True}, 298_945),
        ("res-tssdnet-1d", {}, 348_530),
        ("res-tssdnet-2d", {}, 966_674),
        ("pc-darts", {}, 147_274),
    ],
)
def test_published_parameter_counts(kind, options, count):
    assert sum(parameter.numel() for parameter in NETWORKS[kind](**options).parameters()) == count


@pytest.mark.parametrize("kind", BUILT_IN_KINDS)
def test_gradients_reach_the_waveform(kind):
    torch.manual_seed(0)
    wave = torch.from_numpy(load_speech())[None].requires_grad_()
    NETWORKS[kind]().eval()(wave)["logits"][0, 1].backward()
    assert wave.grad.isfinite().all() and wave.grad.any()


@pytest.mark.parametrize("kind", BUILT_IN_KINDS)
def test_lengths_at_each_edge_and_digital_silence_give_finite_outputs(kind):
    long = np.concatenate([load_speech(index) for index in range(3)])
    waves = [long[:length] for length in (3000, 3001, 63_999, 64_000, 64_001)] + [np.zeros(8000, np.float32)]
    assert all(np.isfinite(array).all() for array in NETWORKS[kind]().eval().infer(waves).values())


@pytest.mark.parametrize("options", [{}, {"head": "am-softmax", "branch": True}])
def test_optimized_lcnn_equals_the_reference(tmp_path, options):
    model, waves = Lcnn(**options).eval(), [load_speech()[:3000], load_speech(1), np.tile(load_speech(2), 9)]
    reference = model.infer(waves)
    model.prepare(tmp_path)
    optimized = model.infer(waves)
    assert (tmp_path / "scoring.onnx").exists() and optimized.keys() == reference.keys()
    for name in reference:
        np.testing.assert_allclose(optimized[name], reference[name], atol=1e-4)


def test_am_softmax_scores_twenty_times_the_bona_fide_cosine():
    model = Lcnn("am-softmax").eval()
    outputs = model(torch.from_numpy(load_speech())[None])
    cosines = torch.cosine_similarity(model.head(outputs["embedding"]), model.centres.T)
    torch.testing.assert_close(outputs["logits"][0], 20 * cosines)
    torch.testing.assert_close(outputs["score"][0], 20 * cosines[1])


def test_the_released_model_gives_niis_scores(empty_workspace, shared, checkpoint, tmp_path, cli):
    empty_workspace.add(shared / "asvspoof2019" / "flac")
    empty_workspace.import_model(checkpoint)
    assert cli(empty_workspace, "score", "-o", tmp_path / "ours.tsv", "--json").json["computed"] == 256
    actual, expected = (
        pd.read_csv(path, sep="\t", index_col="filename")["cm-score"]
        for path in (tmp_path / "ours.tsv", checkpoint.with_suffix(".scores.tsv"))
    )
    assert (actual - expected).abs().max(skipna=False) < 0.01


def test_only_new_audio_is_scored(workspace_with_model, corpus):
    workspace_with_model.add(corpus / "dev")
    assert workspace_with_model.score().computed == 40
    workspace_with_model.add(corpus / "train")
    workspace_with_model.add(corpus / "dev.csv", "test")
    second = workspace_with_model.score()
    assert (second.scored, second.computed) == (128, 48)


def test_pickled_code_is_never_run(empty_workspace, tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": CreatesDirectory()}, tmp_path / "model.pt")
    with pytest.raises(CuratorError, match="pickled code"):
        empty_workspace.import_model(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_an_exported_model_works_without_its_workspace(workspace, corpus, tmp_path):
    table = workspace.score("dev").table
    model = load_model(workspace.export_model(output=tmp_path / "cm.safetensors"))
    logits = model.infer([read_audio(str(corpus / "dev" / f"{table.filename[0]}.flac"))])["logits"][0]
    assert logits[1] - logits[0] == pytest.approx(table["cm-score"][0], abs=1e-3)
