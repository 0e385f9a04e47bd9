import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

from curator import CuratorError, Workspace, load_model, read_audio
from curator.audio.windows import HOP_SAMPLES, WINDOW_SAMPLES
from curator.labels.splits import load_training_data
from curator.learners.distillation.calls import average_targets_by_side, trim_segment_silence
from curator.learners.distillation.fusion import fit_fusion
from curator.learners.network.batches import Batch, Example
from curator.learners.network.loop import TrainingPlan, fit_network
from curator.metrics.calibration import Calibration
from curator.models import NETWORKS, augmentation
from curator.models.base import Countermeasure, compute_score
from curator.models.networks.student import StudentNetwork
from curator.models.networks.whitening import Whitening, normalize_power
from curator.models.onnx_export import export_onnx
from curator.store import lineage
from curator.types import Span, Trial
from kit.sounds import RATE, load_speech, make_noise, make_tone, submit_labels

INFERENCE_SCRIPT = """
import json, sys
sys.modules.update(dict.fromkeys(sys.argv[4:]))  # importing any of these now fails
import numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
scores = [session.run(["score"], {"wave": wave[None]})[0].item() for wave in numpy.load(sys.argv[2]).values()]
assert "curator" not in sys.modules
print(json.dumps([scores, session.get_modelmeta().custom_metadata_map]), flush=True)
from curator.cli import main
sys.argv = ["curator", "predict", sys.argv[1], sys.argv[3], "-o", sys.argv[1] + ".tsv"]
main()
"""
HEAVY_PACKAGES = "torch transformers onnx safetensors pandas scipy sklearn sqlalchemy matplotlib filelock"


@pytest.fixture(scope="module")
def distillation(template, truth, tmp_path_factory):
    """A workspace whose probe, 'teacher', has been distilled into 'small'."""
    workspace = Workspace(shutil.copytree(template.root, tmp_path_factory.mktemp("shipping") / "workspace"))
    workspace.select(40, heatmaps=False)
    submit_labels(workspace, truth)
    workspace.use_model(workspace.retrain(name="teacher").model)
    return workspace, workspace.using(training={"compress_steps": 120}).compress_model("small")


def test_a_student_learns_the_pool_and_leaves_its_teacher_active(distillation, truth):
    workspace, result = distillation
    assert (result.parent, result.labels, workspace.status().model) == ("teacher", 40, "teacher")
    scores = workspace.score("pool", model="small").table.set_index("filename")["cm-score"]
    assert np.mean([(score > 0) == (truth[trial] == "bonafide") for trial, score in scores.items()]) > 0.75
    with workspace._context.db.read() as tx:
        training_labels = lineage.get_training_labels(tx, "small")
    assert sum(label is None for label, _ in training_labels.values()) >= 50
    assert not training_labels.keys() & load_training_data(workspace._context).excluded_keys


@pytest.mark.parametrize("name", ["teacher", "small"])
def test_an_onnx_file_scores_as_the_workspace_does_without_torch(distillation, corpus, tmp_path, cli, name):
    workspace, _ = distillation
    assert cli(workspace, "model", "export", name, "-o", tmp_path / "cm.ONNX").code == 0
    expected = workspace.score("dev", model=name).table.set_index("filename")["cm-score"][::5]
    waves = [read_audio(str(corpus / "dev" / f"{trial}.flac")) for trial in expected.index]
    np.savez(tmp_path / "waves.npz", *waves, make_noise(1 / RATE), np.zeros(RATE, np.float32))
    arguments = tmp_path / "cm.ONNX", tmp_path / "waves.npz", corpus / "dev", *HEAVY_PACKAGES.split()
    stdout = subprocess.check_output([sys.executable, "-c", INFERENCE_SCRIPT, *arguments])
    (*scores, one_sample, silence), metadata = json.loads(stdout.splitlines()[0])
    predicted = pd.read_csv(tmp_path / "cm.ONNX.tsv", sep="\t").set_index("path").score
    recordings = workspace.score("dev", model=name, by_recording=True).table.set_index("path")["cm-score"]
    assert predicted.to_dict() == pytest.approx(recordings.to_dict(), abs=0.01)
    assert json.loads(metadata["window_head"])["scale"] > 0
    assert bool(json.loads(metadata["clip_data"])) == (name == "teacher")
    assert scores == pytest.approx(expected.tolist(), abs=0.01)
    assert np.isfinite([one_sample, silence]).all()
    assert float(metadata["threshold"]) == load_model(workspace._context.get_model_path(name)).threshold
    assert json.loads(metadata["calibration"])["scale"] > 0
    assert [ancestor["name"] for ancestor in json.loads(metadata["lineage"])][-2:] == ["teacher", "first"]
    assert b"site-packages" not in (tmp_path / "cm.ONNX").read_bytes()


@pytest.mark.parametrize("kind", ["res-tssdnet-1d", "res-tssdnet-2d", "pc-darts"])
def test_each_network_exports_for_any_length(kind):
    model = NETWORKS[kind]().eval().requires_grad_(False)
    session = onnxruntime.InferenceSession(export_onnx(model, {}))
    for wave in (load_speech()[:3000], np.tile(load_speech(), 3)):
        expected = compute_score(model(torch.from_numpy(wave)[None])).numpy()
        assert session.run(["score"], {"wave": wave[None]})[0] == pytest.approx(expected, abs=1e-4)


class LevelModel(Countermeasure):
    kind = "level"

    def __init__(self):
        super().__init__()
        self.head, self.max_batch_size = torch.nn.Linear(1, 2), 0

    def forward(self, wave):
        self.max_batch_size = max(self.max_batch_size, len(wave))
        return {"logits": self.head(wave.std(1, keepdim=True)).float()}


def test_an_onnx_graph_with_different_scores_is_rejected():
    class Untraceable(LevelModel):
        def forward(self, wave):
            return {"score": wave.std(1) + torch.compiler.is_exporting()}

    with pytest.raises(CuratorError, match="model compress"):
        export_onnx(Untraceable(), {})


@pytest.mark.parametrize("name", ["cm.pt", "cm", "cm.onnx.txt"])
def test_an_extension_that_names_another_format_is_refused(template, tmp_path, name):
    with pytest.raises(CuratorError, match=r"\.onnx or \.safetensors"):
        template.export_model(output=tmp_path / name)
    assert not any(tmp_path.iterdir())


def test_compressing_needs_a_pool(workspace_with_model):
    with pytest.raises(CuratorError, match="curator add"):
        workspace_with_model.compress_model()


def test_whitening_recovers_the_pulses_that_drove_a_resonator():
    pulses = np.zeros(RATE, np.float32)
    pulses[::160] = 1
    impulse_response = np.cos(0.3 * np.arange(200)) * 0.9 ** np.arange(200)
    voice = torch.tensor(np.convolve(pulses, impulse_response)[None, :RATE], dtype=torch.float32)
    residual = Whitening()(normalize_power(voice))[0][0].numpy()
    assert np.corrcoef(residual, pulses)[0, 1] > 0.9 > 0.6 > np.corrcoef(voice[0], pulses)[0, 1]


@pytest.mark.parametrize(("distance", "base_weight"), [(2.0, 1.0), (0.0, 0.0)])
def test_fusion_uses_the_base_model_only_outside_the_pool_distribution(distance, base_weight):
    rng = np.random.default_rng(0)
    base, pool = rng.normal(distance, size=(2, 100, 50)), rng.normal(size=(2, 400, 50))
    fusion = fit_fusion(base[0], pool[0], Calibration(0.5, -4.0)).requires_grad_(False)

    def compute_mean_score(layers):
        student_layers, base_layers = torch.tensor(layers, dtype=torch.float32).chunk(2, 1)
        base_scores = torch.full((len(student_layers),), 10.0)
        outputs = fusion(
            {"layers": student_layers, "embedding": student_layers, "score": 0 * base_scores},
            {"layers": base_layers, "score": base_scores},
        )
        return compute_score(outputs).mean()

    assert (compute_mean_score(base[1]), compute_mean_score(pool[1])) == pytest.approx((base_weight, 0), abs=0.05)


def test_gradient_accumulation_matches_full_batch_training(tmp_path):
    batch = Batch(torch.randn(32, 100) * torch.rand(32, 1), torch.arange(32.0) // 16, torch.ones(32))
    full_batch_model, micro_batch_model = LevelModel(), LevelModel()
    micro_batch_model.load_state_dict(full_batch_model.state_dict())
    for model, size in ((full_batch_model, 32), (micro_batch_model, 4)):
        plan = TrainingPlan(lambda _: iter([lambda: batch] * 5), 1, lambda _: 0.1, 0, clips_per_pass=size)
        fit_network(model, plan, torch.device("cpu"), tmp_path / f"{size}.pt")
        assert model.max_batch_size == size
    assert torch.allclose(full_batch_model.head.weight, micro_batch_model.head.weight, atol=0.01)


@pytest.mark.parametrize("causal", [False, True])
def test_the_telephone_channel_is_band_limited(causal):
    gains = [
        augmentation.apply_telephone_channel(make_tone(hertz), np.random.default_rng(1), causal=causal).std()
        / make_tone(hertz).std()
        for hertz in (1000, 6000)
    ]
    assert gains == pytest.approx([1, 0], abs=0.1)


@pytest.mark.parametrize("samples", [3000, 8000, 8001, 40_000])
def test_crops_have_the_requested_length_for_any_clip(samples):
    rng = np.random.default_rng(0)
    for wave in (make_noise(samples / RATE), np.zeros(samples, np.float32)):
        crops = np.stack(
            [
                crop(wave, 8000, rng)
                for crop in (augmentation.crop_with_random_channel, augmentation.crop_base_clip) * 20
            ]
        )
        assert (crops.shape, crops.dtype, np.isfinite(crops).all()) == ((40, 8000), np.float32, True)


@pytest.mark.parametrize("sample_count", [3000, WINDOW_SAMPLES + 2 * HOP_SAMPLES + 5])
def test_a_students_windows_match_its_pooling_of_the_same_frames(sample_count):
    network = StudentNetwork().eval().requires_grad_(False)
    encoding = network.encode(torch.from_numpy(load_speech()[None, :sample_count]))
    embeddings = network.pool_windows(encoding)["embedding"]
    assert len(embeddings) == 1 + max(0, sample_count - WINDOW_SAMPLES) // HOP_SAMPLES
    if len(embeddings) > 1:
        start, end = HOP_SAMPLES, HOP_SAMPLES + WINDOW_SAMPLES
        layers = [(frames[:, start // stride : end // stride], stride) for frames, stride in encoding.layers]
        expected = network.pool_clips(encoding._replace(layers=layers))["embedding"]
        torch.testing.assert_close(embeddings[1:2], expected, atol=1e-4, rtol=0)


def test_segments_of_one_side_share_a_target_that_includes_its_labels():
    def make_example(digest, channel, target):
        return Example(Trial(0, "", "pool", "", "", Span("", channel), 1.0, digest=digest), target)

    pseudo_labelled = [make_example("call", 0, 0.2), make_example("call", 1, 0.6), make_example("clip", None, 0.3)]
    labelled = [make_example("call", 0, 1.0), make_example("call", 1, 0.0)]
    agent, caller, clip = (example.target for example in average_targets_by_side(pseudo_labelled, labelled))
    assert (agent > 0.9, caller < 0.1, clip) == (True, True, 0.3)


def test_distillation_trims_the_silence_of_segments_but_not_of_clips():
    wave = np.pad(load_speech(), RATE) + make_noise(3.8, level=0.0005)
    read = trim_segment_silence(lambda _: wave)
    segment, clip = (Trial(0, name, "pool", "call", name, Span(""), 3.8) for name in ("call@1.00-4.80", "call"))
    assert WINDOW_SAMPLES <= len(read(segment)) < 2.3 * RATE
    assert len(read(clip)) == len(wave)
