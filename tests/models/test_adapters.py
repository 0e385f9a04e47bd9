import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from curator import CuratorError, Workspace, load_model, read_audio
from curator.manifests.tables import write_table
from curator.models.adapters.checkpoints import match_state_names
from curator.models.adapters.declaration import Declaration
from curator.models.adapters.hugging_face import infer_bonafide_index
from curator.models.adapters.onnx_file import OnnxModel
from curator.models.adapters.pytorch import OwnModule
from curator.models.base import compute_score
from kit import toys
from kit.sounds import load_speech, make_noise, submit_labels, write_audio

LOGITS = {"gives": "logits", "bonafide_is": 1}


@pytest.fixture
def noisy_workspace(empty_workspace, tmp_path):
    """Spoofs have added noise, which `Tilt` detects. Pool trials with odd numbers are spoofs."""
    for index in range(24):
        label, wave = (
            ("spoof", load_speech(index) + make_noise(1.8, index)) if index % 2 else ("bonafide", load_speech(index))
        )
        write_audio(tmp_path / (f"train/{label}" if index < 14 else "pool") / f"{index}.wav", wave)
    empty_workspace.add(tmp_path / "train", "train")
    empty_workspace.add(tmp_path / "pool")
    return empty_workspace.using(training={"retrain_steps": 4}, probe={"augment": False})


def run_round(workspace):
    workspace.select(4)
    submit_labels(workspace, {str(index): "spoof" if index % 2 else "bonafide" for index in range(24)})
    workspace.retrain(adopt=True)
    assert workspace.evaluate("train").eer == 0
    return workspace.models()[-1]


def write_onnx_file(directory, module, **axes):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (torch.zeros(1, 8000),), directory / "cm.onnx", input_names=["x"], dynamo=False, **axes
        )
    return directory / "cm.onnx"


class Roughness(torch.nn.Module):
    def forward(self, wave):
        levels = (
            torch.stack([wave, wave[:, 1:].sub(wave[:, :-1]).repeat(1, 2)[:, : wave.shape[1]]], 1).abs().mean(2).log()
        )
        return levels.flip(1), levels


def test_a_pytorch_module_is_fine_tuned(noisy_workspace, tmp_path):
    weights = toys.Tilt().state_dict() | {"head.bias": torch.tensor([0.0, 1.0])}
    torch.save(weights, tmp_path / "weights.pt")
    noisy_workspace.import_model("kit.toys:Tilt", weights=tmp_path / "weights.pt", name="mine", **LOGITS)
    assert run_round(noisy_workspace.using(model={"learner": "network"})).kind == "pytorch"
    exported = noisy_workspace.export_model(output=tmp_path / "out.safetensors")
    with pytest.raises(CuratorError, match="would run the Python code"):
        load_model(exported)
    tuned = load_model(exported, trust_code=True).module.head
    assert tuned.bias.tolist() == pytest.approx([0, 1], abs=0.01)
    assert not torch.equal(tuned.weight, weights["head.weight"])


def test_outputs_must_be_declared_and_must_fit_the_declaration(noisy_workspace):
    with pytest.raises(CuratorError, match="--gives"):
        noisy_workspace.import_model("kit.toys:Tilt")
    with pytest.raises(CuratorError, match="are log-probabilities, not logits"):
        noisy_workspace.import_model("kit.toys:LogProbabilities", **LOGITS)
    with pytest.raises(CuratorError, match="Cannot build"):
        noisy_workspace.import_model("kit.toys:Absent", **LOGITS)
    assert noisy_workspace.models() == []


def test_reversed_model_is_refused_once_labels_exist(noisy_workspace, tmp_path):
    workspace = Workspace.init(tmp_path / "unlabelled")
    workspace.add(tmp_path / "pool")
    workspace.import_model("kit.toys:SwappedTilt", **LOGITS)
    workspace.add(tmp_path / "train", "dev")
    with pytest.raises(CuratorError, match="looks reversed"):
        workspace.select(2)


@pytest.mark.parametrize("axes", [{}, {"dynamic_axes": {"x": [1]}}], ids=["fixed length", "any length"])
def test_an_onnx_file_gets_masking_heatmaps_and_a_head(noisy_workspace, tmp_path, axes):
    noisy_workspace.import_model(write_onnx_file(tmp_path, Roughness(), **axes), **LOGITS)
    (explained,) = noisy_workspace.explain("15")
    assert explained.sum_error < 1e-3
    assert run_round(noisy_workspace).kind == "probe"
    assert noisy_workspace.queue()[0].heatmap.exists()


def test_a_hugging_face_classifier_names_its_own_class_order(empty_workspace, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "conv_dim": [8] * 7}
    config = transformers.Wav2Vec2Config(**sizes, id2label={0: "real", 1: "fake"})
    network, extractor = (
        transformers.Wav2Vec2ForSequenceClassification(config).eval(),
        transformers.Wav2Vec2FeatureExtractor(),
    )
    for component in (network, extractor):
        component.save_pretrained(tmp_path / "classifier")
    for index in range(14, 24):
        write_audio(tmp_path / "pool" / f"{index}.wav", load_speech(index), subtype="FLOAT")
    empty_workspace.add(tmp_path / "pool")
    empty_workspace.import_model(tmp_path / "classifier")
    real, fake = network(**extractor(load_speech(14), sampling_rate=16_000, return_tensors="pt")).logits[0].tolist()
    assert empty_workspace.score().table["cm-score"][0] == pytest.approx(real - fake, abs=1e-5)
    empty_workspace.select(8)
    submit_labels(empty_workspace, {str(index): "spoof" if index % 2 else "bonafide" for index in range(24)})
    assert empty_workspace.queue()[0].heatmap.exists()
    assert empty_workspace.retrain(adopt=True).labels == 8


def test_precomputed_logits_with_embeddings_get_a_head(noisy_workspace, tmp_path):
    signs = 1 - 2 * (np.arange(24) % 2)
    embeddings = np.random.default_rng(0).standard_normal((24, 3)) + 4 * signs[:, None]
    np.savez(tmp_path / "out.npz", trial=np.arange(24), logits=np.stack([signs, -signs], 1), embeddings=embeddings)
    noisy_workspace.import_model(tmp_path / "out.npz", gives="logits", bonafide_is=0)
    assert noisy_workspace.score("pool").table["cm-score"].tolist() == [2, -2] * 5
    assert run_round(noisy_workspace).kind == "probe"


def test_scores_without_embeddings_select_but_cannot_retrain(noisy_workspace, tmp_path):
    write_table(tmp_path / "scores.csv", ("trial", "score"), ((n, (-1) ** n * (30 - n)) for n in range(24)))
    noisy_workspace.import_model(tmp_path / "scores.csv")
    with pytest.raises(CuratorError, match="curator export"):
        run_round(noisy_workspace.using(selection={"strategy": "lowest-confidence"}))
    assert sorted(pd.read_csv(noisy_workspace.export(tmp_path / "labels.csv").path).trial) == [20, 21, 22, 23]


def score_pool(workspace):
    return workspace.score("pool").table["cm-score"].to_numpy()


def load_active_model(workspace):
    return load_model(
        workspace._context.get_model_path(next(record.name for record in workspace.models() if record.active)),
        trust_code=True,
    )


def score_wave(model, wave):
    spoof, bonafide = model.infer([wave])["logits"][0]
    return bonafide - spoof


@pytest.mark.parametrize("saved", ["module.", "model.", "_orig_mod.", "model._orig_mod.module.", "net.", ""])
@pytest.mark.parametrize("wrapped", ["", "model.", "module."])
def test_checkpoints_load_through_wrappers_on_either_side(saved, wrapped):
    state = {"front.weight": 1, "model.weight": 2, "model.bias": 3}
    actual = match_state_names(
        {saved + name: value for name, value in state.items()}, [wrapped + name for name in state]
    )
    assert actual == {wrapped + name: value for name, value in state.items()}


def test_partial_or_ambiguous_checkpoint_is_refused(empty_workspace, tmp_path):
    state = toys.Tilt().state_dict()
    for prefixes, extra, message in (
        (["module."], {"module.tail": torch.ones(1)}, "do not fit"),
        (["a.", "b."], {}, "both"),
    ):
        torch.save({prefix + name: state[name] for prefix in prefixes for name in state} | extra, tmp_path / "cm.pth")
        with pytest.raises(CuratorError, match=message):
            empty_workspace.import_model("kit.toys:Tilt", weights=tmp_path / "cm.pth", **LOGITS)


def test_niis_checkpoint_loads_through_wrappers(empty_workspace, checkpoint, tmp_path):
    state = {f"model._orig_mod.{name}": tensor for name, tensor in torch.load(checkpoint, "cpu").items()}
    torch.save({"state_dict": state}, tmp_path / "lightning.ckpt")
    assert (
        empty_workspace.import_model(tmp_path / "lightning.ckpt").name == empty_workspace.import_model(checkpoint).name
    )


@pytest.mark.parametrize("factory", ["EmbeddingFirst", "EmbedsEachFrame"])
def test_outputs_are_found_by_their_shape(empty_workspace, factory):
    empty_workspace.import_model(f"kit.toys:{factory}", **LOGITS)
    logits, embedding = toys.Tilt()(torch.from_numpy(load_speech())[None])
    actual = load_active_model(empty_workspace).infer([load_speech().astype(np.float64)])
    np.testing.assert_allclose(actual["logits"], logits.detach(), atol=1e-5)
    np.testing.assert_allclose(actual["embedding"], embedding, atol=1e-5)


def test_infer_refuses_integer_samples_and_stereo(workspace_with_model):
    for wave in (np.zeros(8000, np.int16), np.zeros((8000, 2))):
        with pytest.raises(CuratorError, match="mono clips"):
            load_active_model(workspace_with_model).infer([wave])


@pytest.mark.parametrize("first_window", [False, True])
def test_truncating_network_scores_all_windows_unless_first_window_is_set(empty_workspace, first_window):
    empty_workspace.import_model("kit.toys:FirstTwoSeconds", first_window=first_window, **LOGITS)
    model, clean, noisy = load_active_model(empty_workspace), np.resize(load_speech(), 32_000), make_noise(2, 0)
    halves = [score_wave(model, half) for half in (clean, noisy)]
    assert halves[0] > halves[1] + 1
    assert score_wave(model, np.r_[clean, noisy]) == pytest.approx(halves[0] if first_window else np.mean(halves), 1e-4)
    spoof, bonafide = toys.Tilt()(torch.from_numpy(load_speech())[None])[0][0].tolist()
    assert score_wave(model, load_speech()) == pytest.approx(bonafide - spoof, 1e-4)  # a short clip is left as it is


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_ast_scores_all_windows(empty_workspace, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ASTConfig(**sizes, max_length=98, initializer_range=1.0, id2label={0: "fake", 1: "real"})
    for component in (transformers.ASTForAudioClassification(config), transformers.ASTFeatureExtractor(max_length=98)):
        component.save_pretrained(tmp_path / "ast")
    empty_workspace.import_model(tmp_path / "ast")
    model, halves = load_active_model(empty_workspace), (load_speech()[:15_920], make_noise(1, 0)[:15_920])
    first, second = (score_wave(model, half) for half in halves)
    assert abs(first - second) > 0.01
    assert score_wave(model, np.concatenate(halves)) == pytest.approx((first + second) / 2, abs=1e-4)


def test_onnx_model_receives_its_mask_and_scaling(empty_workspace, tmp_path):
    class Masked(torch.nn.Module):
        def forward(self, attention_mask, wave):
            return wave[:, :5], (wave * attention_mask).abs().mean(1)

    names, example = ["attention_mask", "input_values"], (torch.ones(1, 99, dtype=torch.int32), torch.ones(1, 99))
    with warnings.catch_warnings(action="ignore"):
        axes = {name: [1] for name in names}
        torch.onnx.export(Masked(), example, tmp_path / "cm.onnx", input_names=names, dynamic_axes=axes, dynamo=False)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    empty_workspace.import_model(tmp_path / "cm.onnx", gives="score", bonafide_is=1)
    wave = load_speech()
    assert score_wave(load_active_model(empty_workspace), wave) == pytest.approx(
        np.abs(wave - wave.mean()).mean() / wave.std(), 1e-3
    )


def test_onnx_model_in_the_hubs_layout_keeps_its_preprocessor(tmp_path):
    (tmp_path / "onnx").mkdir()
    path = write_onnx_file(tmp_path / "onnx", Roughness(), dynamic_axes={"x": [1]})
    (tmp_path / "preprocessor_config.json").write_text('{"do_normalize": true, "sampling_rate": 8000}')
    options = {"output": "logits", "bonafide_is": 1, "sample_rate": 16_000}
    declaration = OnnxModel.from_file(path, options).declaration
    assert (declaration.standardise, declaration.sample_rate) == (True, 8000)
    with pytest.raises(CuratorError, match=r"--sample-rate is 22050, but .* has sampling_rate=8000"):
        OnnxModel.from_file(path, options | {"sample_rate": 22_050})


@pytest.mark.parametrize(("class_name", "expected_score"), [("real", 3.0), ("Bonafide", 3.0), ("fake", -3.0)])
def test_single_logit_rises_with_its_named_class(class_name, expected_score):
    declaration = Declaration(output="logits", bonafide_is=infer_bonafide_index({0: class_name}))
    assert compute_score(declaration.convert_outputs(torch.tensor([[3.0]]))).item() == expected_score


def test_unnamed_single_logit_is_refused():
    with pytest.raises(CuratorError, match="--bonafide-is"):
        infer_bonafide_index({0: "LABEL_0"})


def test_factory_error_names_the_missing_file_and_the_line(tmp_path):
    (tmp_path / "needs_config.py").write_text("def build():\n    return open('absent/AASIST.conf')\n")
    with pytest.raises(CuratorError, match=r"'absent/AASIST\.conf' \(.*needs_config\.py, line 2\)") as error:
        OwnModule({"output": "logits", "bonafide_is": 1}, "needs_config:build", str(tmp_path))
    assert "must be installed" not in str(error.value)
    with pytest.raises(CuratorError, match="must be installed"):
        OwnModule({"output": "logits", "bonafide_is": 1}, "absent_module:build", str(tmp_path))


def test_score_by_selects_one_logit_or_the_difference(noisy_workspace, tmp_path):
    wave = torch.from_numpy(read_audio(str(tmp_path / "pool" / "14.wav")))[None]
    spoof, bonafide = toys.Tilt()(wave)[0][0].tolist()
    for rule, expected in (("bonafide", bonafide), ("difference", bonafide - spoof)):
        noisy_workspace.import_model("kit.toys:SwappedTilt", gives="logits", bonafide_is=0, score_by=rule)
        assert score_pool(noisy_workspace)[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "threshold", "real", "fake"),
    [
        ({}, 50, 51, 49),
        ({"bonafide_is": 0}, 50, 49, 51),
        ({"gives": "probabilities", "bonafide_is": 0}, 0.9, 0.89, 0.91),
    ],
)
def test_native_threshold_is_converted_to_a_score(noisy_workspace, tmp_path, options, threshold, real, fake):
    write_table(tmp_path / "scores.csv", ("trial", "score"), ((n, fake if n % 2 else real) for n in range(24)))
    noisy_workspace.import_model(tmp_path / "scores.csv", threshold=threshold, **options)
    assert (score_pool(noisy_workspace) > load_active_model(noisy_workspace).threshold).tolist() == [True, False] * 5


def test_scores_follow_a_change_to_any_of_the_modules_files(empty_workspace, tmp_path, monkeypatch):
    write_audio(tmp_path / "pool" / "a.wav", load_speech())
    empty_workspace.add(tmp_path / "pool")
    monkeypatch.chdir(tmp_path)
    Path("long_sign.py").write_text("SIGN = +1")
    Path("signed_cm.py").write_text(
        "from kit.toys import Tilt\nfrom long_sign import SIGN\nclass Cm(Tilt):\n    def forward(self, wave):\n"
        "        return super().forward(wave)[0] * (SIGN if wave.shape[1] > 16_000 else 1)\n"
    )
    empty_workspace.import_model("signed_cm:Cm", **LOGITS)
    before = score_pool(empty_workspace)
    Path("long_sign.py").write_text("SIGN = +1  # a comment")
    assert empty_workspace.score().computed == 0
    Path("long_sign.py").write_text("SIGN = -1  # a comment")
    assert score_pool(empty_workspace) == pytest.approx(-before)
    assert not [finding for finding in empty_workspace.check() if finding.kind == "model"]


def test_precomputed_rows_match_trials_by_id_or_path(noisy_workspace, tmp_path):
    names = ["14.wav", "pool/15.wav", str(tmp_path / "pool" / "16.wav"), "17"]
    write_table(tmp_path / "scores.csv", ("trial", "score"), zip(names, (4, -3, 2, -1), strict=True))
    noisy_workspace.import_model(tmp_path / "scores.csv")
    assert score_pool(noisy_workspace).tolist() == [4, -3, 2, -1]
    write_table(tmp_path / "scores.csv", ("trial", "score"), [("14", 1), ("pool/14.wav", 2)])
    with pytest.raises(CuratorError, match="both name '14'"):
        noisy_workspace.import_model(tmp_path / "scores.csv")
