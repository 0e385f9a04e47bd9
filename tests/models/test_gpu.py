"""The GPU's code paths. Without a GPU, they run on fake tensors, and on a simulated GPU whose tensors hold values."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from curator.config import ExplainConfig
from curator.explain.values import explain_wave
from curator.models import NETWORKS
from curator.models.adapters.pytorch import OwnModule
from curator.models.extractors.encoder import SpeechEncoder
from curator.models.extractors.excitation import Excitation
from curator.models.networks.probe import LinearHead, Probe, select_feature_names
from curator.models.networks.student import Student, StudentNetwork
from kit.encoders import WAV2VEC, WHISPER, save_encoder
from kit.gpu import use_gpu
from kit.sounds import load_speech

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")
LOGITS = {"output": "logits", "bonafide_is": 1}


@pytest.fixture
def clips():
    return [load_speech(index)[:length] for index, length in enumerate((3000, 9001, 6000, 9001))]


@pytest.fixture(autouse=True)
def disable_cuda_driver(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)


def build_model(kind):
    torch.manual_seed(0)
    if kind == "probe":
        base, excitation = build_model("lcnn"), Excitation()
        wave = torch.from_numpy(np.stack([load_speech(index) for index in range(4)]))
        source_outputs = (base(wave), excitation(wave))
        groups = [(name, outputs[name]) for outputs in source_outputs for name in select_feature_names(outputs)]
        head = LinearHead.from_feature_groups(groups)
        head = head.with_tensors({"weight": torch.randn(len(head.centre))})
        return Probe(base, {"excitation": excitation}, head).eval()
    if kind == "student":
        return Student(StudentNetwork()).eval().requires_grad_(False)
    declaration = LOGITS | {"window": 2000, "sample_rate": 8000}
    model = OwnModule(declaration, kind, ".") if kind.startswith("kit.") else NETWORKS[kind]()
    return model.eval().requires_grad_(False)


def assert_same_on_a_gpu(model, clips, scratch):
    model.prepare(scratch)  # as under Ray, where the model is prepared on a CPU first
    expected = model.infer(clips)
    with use_gpu():
        actual = model.to("cuda").infer(clips)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=1e-3, err_msg=name)


@pytest.mark.parametrize("kind", ["res-tssdnet-1d", "res-tssdnet-2d", "pc-darts", "student"])
def test_no_tensor_is_left_on_the_cpu(kind):
    """The LCNN's LSTM asks for a driver even on fake tensors, so only the simulated GPU tests it."""
    model = build_model(kind)
    with FakeTensorMode(allow_non_fake_inputs=True):
        tensors = {name: tensor.to("cuda") for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        with torch.no_grad():
            assert torch.func.functional_call(model, tensors, torch.zeros(2, 8000, device="cuda"))["logits"].is_cuda


@pytest.mark.parametrize(
    "kind", ["lcnn", "res-tssdnet-1d", "res-tssdnet-2d", "pc-darts", "student", "probe", "kit.toys:Tilt"]
)
def test_gpu_batches_match_single_clips(kind, clips, tmp_path):
    assert_same_on_a_gpu(build_model(kind), clips, tmp_path)


@pytest.mark.parametrize("settings", [WAV2VEC, WHISPER], ids=["wav2vec2", "whisper"])
def test_encoder_batches_match_single_clips(settings, clips, tmp_path):
    save_encoder(tmp_path, **settings)
    assert_same_on_a_gpu(SpeechEncoder(str(tmp_path), 2), clips, tmp_path)


def test_padding_leaves_excitation_statistics_unchanged(clips, tmp_path):
    assert_same_on_a_gpu(Excitation(), [*clips, load_speech()[:8000], load_speech()[:4096]], tmp_path)


@pytest.mark.parametrize(("factory", "batches"), [("kit.toys:Tilt", True), ("kit.toys:NanOnSilence", False)])
def test_user_module_is_batched_only_if_scores_are_independent_of_the_batch(factory, batches, clips, tmp_path):
    model, sizes = build_model(factory), []
    with use_gpu():
        test_outputs = model.to("cuda").get_saved_spec()["behaviour"]
        model.module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        batch_logits = model.infer(clips)["logits"]
        assert (max(sizes) > 1) == batches
        np.testing.assert_allclose(batch_logits, [model.infer([clip])["logits"][0] for clip in clips], atol=1e-5)
    assert test_outputs == pytest.approx(build_model(factory).run_smoke_test())


@pytest.mark.parametrize(
    ("kind", "method"), [("lcnn", "path"), ("probe", "path"), ("kit.toys:Tilt", "path"), ("kit.toys:Tilt", "masking")]
)
def test_heatmaps_are_the_same_on_a_gpu(kind, method, clips):
    model, settings = build_model(kind), ExplainConfig(method=method)
    expected = explain_wave(model, clips[2], settings).values
    with use_gpu():
        actual = explain_wave(model.to("cuda"), clips[2], settings).values
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.97
