"""The encoders' fast paths, against the plain `transformers` networks that they are derived from."""

import pickle
import sys

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from curator import CuratorError
from curator.models import onnx_runtime, pretrained
from curator.models.base import compute_weights_digest, pool_statistics, standardize_waveform
from curator.models.extractors import encoder
from curator.models.extractors.encoder import SpeechEncoder
from curator.models.networks.probe import LinearHead, Probe
from curator.models.serialization import load_model, save_model
from kit.encoders import WAV2VEC, WHISPER, fetch_default_encoder, save_encoder
from kit.sounds import load_speech

XLS_R = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}


def compute_reference_features(directory, wave):
    network, maps, frames = transformers.AutoModel.from_pretrained(directory, num_hidden_layers=2).eval(), [], []
    network.feature_extractor._requires_grad = False
    for layer in network.feature_extractor.conv_layers:
        layer.register_forward_hook(lambda _, __, output: maps.append(output))
    network.encoder.layers[0].register_forward_pre_hook(lambda _, inputs: frames.append(inputs[0]))
    for layer in network.encoder.layers:
        layer.register_forward_hook(lambda _, __, out: frames.append(out[0] if isinstance(out, tuple) else out))
    network(standardize_waveform(wave))
    conv = []
    for tensor in maps:
        deviation = tensor.std(2, correction=0)
        deviation = deviation + 1e-3 * deviation.mean(1, keepdim=True)
        conv += [tensor.mean(2) / deviation, deviation.log()]
    return torch.cat([*conv, *map(pool_statistics, frames)], 1)


def flatten_outputs(outputs):
    return torch.cat([torch.as_tensor(rows) for rows in outputs.values()], 1)


def compute_relative_error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


@pytest.fixture
def waves():
    return torch.stack([torch.from_numpy(load_speech(index)[:12_345]) for index in (0, 1)]).requires_grad_()


@pytest.mark.parametrize(
    ("kind", "options"), [("wav2vec2", {}), ("wav2vec2", XLS_R), ("hubert", {"conv_bias": True}), ("wavlm", {})]
)
def test_each_family_gives_the_same_features_and_gradients(tmp_path, waves, kind, options):
    save_encoder(tmp_path, **WAV2VEC | options | {"kind": kind})
    optimized, reference = SpeechEncoder(str(tmp_path), 2), compute_reference_features(tmp_path, waves)
    for outputs in (optimized(waves), optimized.infer(waves.detach().numpy()), optimized.make_exportable()(waves)):
        assert compute_relative_error(flatten_outputs(outputs), reference) < 1e-4
    gradients = [
        torch.autograd.grad(tensor.sum(), waves)[0] for tensor in (flatten_outputs(optimized(waves)), reference)
    ]
    assert compute_relative_error(*gradients) < 1e-3


def test_whisper_gives_the_librarys_hidden_states(tmp_path):
    network, wave = save_encoder(tmp_path, **WHISPER), load_speech()[:15_900]
    level = 0.05 * standardize_waveform(torch.from_numpy(wave)[None])[0].numpy()
    extended = np.pad(level, (0, 300), "reflect")  # the library drops its last frame
    log_mel = transformers.WhisperFeatureExtractor()(extended, sampling_rate=16_000, padding=False, return_tensors="pt")
    states = network.encoder(log_mel.input_features[..., :100], output_hidden_states=True).hidden_states[1:3]
    expected = torch.cat(
        [statistic for tensor in states for statistic in (tensor.mean(1), (tensor.std(1, correction=0) + 1e-3).log())],
        1,
    )
    optimized, clips = SpeechEncoder(str(tmp_path), 2), [wave, load_speech(1)[:3001], load_speech(2)]
    sequential = flatten_outputs(optimized.infer(clips))
    assert compute_relative_error(sequential[:1], expected) < 1e-4
    assert compute_relative_error(flatten_outputs(optimized.make_exportable().infer(clips)), sequential) < 1e-5


@pytest.mark.parametrize("shard_size", ["5GB", "20KB"])
def test_whisper_digest_matches_the_librarys_weights(tmp_path, shard_size):
    """Released probes store this digest of the `transformers` encoder's state dict."""
    network = save_encoder(tmp_path / "whole", **WHISPER)
    network.save_pretrained(tmp_path / "saved", max_shard_size=shard_size)
    assert (tmp_path / "saved" / "model.safetensors").exists() == (shard_size == "5GB")
    state = network.encoder.state_dict()
    expected = {name: tensor for name, tensor in state.items() if not name.startswith(("layers.2", "layer_norm"))}
    assert SpeechEncoder(str(tmp_path / "saved"), 2).weights == compute_weights_digest(expected)


def test_whisper_with_missing_weights_is_refused(tmp_path):
    weights = save_encoder(tmp_path, **WHISPER).state_dict()
    del weights["encoder.conv2.bias"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(CuratorError, match=r"1 tensor would be random, such as `conv2\.bias`"):
        SpeechEncoder(str(tmp_path), 2)


def test_whisper_loads_without_transformers(tmp_path, monkeypatch):
    save_encoder(tmp_path, **WHISPER)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert SpeechEncoder(str(tmp_path), 2).infer([load_speech()])["transformer"].shape == (1, 4 * WHISPER["d_model"])


def test_encoder_inside_a_moved_workspace_is_found(tmp_path):
    save_encoder(tmp_path / "old" / "encoders" / "tiny", **WHISPER)
    extractor = SpeechEncoder(str(tmp_path / "old" / "encoders" / "tiny"), 2)
    probe = Probe(None, {"encoder": extractor}, LinearHead(4 * WHISPER["d_model"]))
    save_model(probe, tmp_path / "old" / "models" / "probe.safetensors")
    moved = load_model((tmp_path / "old").rename(tmp_path / "new") / "models" / "probe.safetensors")
    assert moved.fingerprint == probe.fingerprint
    actual, expected = (model.sources[0].infer([load_speech()])["transformer"] for model in (moved, probe))
    np.testing.assert_array_equal(actual, expected)


def test_each_precision_has_a_cache_of_its_own(tmp_path, monkeypatch, waves):
    save_encoder(tmp_path, **WAV2VEC)
    current, features_by_fingerprint = SpeechEncoder(str(tmp_path), 2), {}
    for fast in (True, False):
        monkeypatch.setattr(encoder, "has_fast_bfloat16", lambda _, fast=fast: fast)
        released = SpeechEncoder(str(tmp_path), 2, current.weights)
        features_by_fingerprint[released.fingerprint] = flatten_outputs(released.infer(waves.detach().numpy()))
    assert 1e-5 < compute_relative_error(*features_by_fingerprint.values()) < 0.1
    assert torch.equal(
        features_by_fingerprint[current.fingerprint], flatten_outputs(current.infer(waves.detach().numpy()))
    )


def test_an_encoder_whose_keys_do_not_match_is_refused(tmp_path):
    weights = save_encoder(tmp_path, **WAV2VEC).state_dict()
    safetensors.torch.save_file({f"ssl.{key}": value for key, value in weights.items()}, tmp_path / "model.safetensors")
    with pytest.raises(CuratorError, match="would be random"):
        SpeechEncoder(str(tmp_path), 2)
    weights["feature_projection.projection.bias"] = torch.zeros(5)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(CuratorError, match=r"1 tensor would be random, such as `feature_projection\.projection\.bias`"):
        SpeechEncoder(str(tmp_path), 2)


def test_pickled_encoder_omits_its_loaded_weights(tmp_path):
    save_encoder(tmp_path, **WAV2VEC)
    assert len(pickle.dumps(SpeechEncoder(str(tmp_path), 2))) < 5000


def test_a_hub_encoder_is_pinned_to_its_commit():
    name, _, commit = fetch_default_encoder().partition("@")
    assert name == "openai/whisper-base" and len(commit) == 40


@pytest.fixture
def hub_errors(tmp_path, monkeypatch):
    """Serve a local encoder as the Hub's. Return the errors that each download stage raises before it succeeds."""
    save_encoder(tmp_path / "commit", **WHISPER)
    monkeypatch.setattr(pretrained, "_RETRY_DELAY_SECONDS", 0)
    errors_by_stage = {"config": [], "weights": []}

    def download(repository, file_name, *, revision):
        if errors := errors_by_stage["config" if file_name == "config.json" else "weights"]:
            raise errors.pop()
        return tmp_path / "commit" / file_name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return errors_by_stage


def test_huge_hub_timeout_is_capped_to_what_poll_accepts(hub_errors, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    pretrained.pin_revision("example/encoder")
    assert 3600 < huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT < 2**31 / 1000


@pytest.mark.parametrize("stage", ["config", "weights"])
def test_transient_download_error_is_retried(hub_errors, stage):
    hub_errors[stage] += [OverflowError("timeout is too large")] * 3
    assert SpeechEncoder("example/encoder", 1).source == "example/encoder@commit"
    assert not hub_errors[stage]


@pytest.mark.parametrize("stage", ["config", "weights"])
@pytest.mark.parametrize(("error_type", "attempt_count"), [(OverflowError, 4), (FileNotFoundError, 1)])
def test_persistent_download_error_becomes_a_curator_error(hub_errors, stage, error_type, attempt_count):
    hub_errors[stage] += [error_type("the cause")] * 10
    with pytest.raises(CuratorError, match=r"Cannot load 'example/encoder': the cause\. Set probe\.encoder"):
        SpeechEncoder("example/encoder", 1)
    assert len(hub_errors[stage]) == 10 - attempt_count


def test_concatenated_clips_give_the_features_of_each_clip_alone(tmp_path):
    save_encoder(tmp_path, **WHISPER)
    extractor, clips = SpeechEncoder(str(tmp_path), 2), [load_speech(index)[997 * index :] for index in range(12)]
    expected = np.concatenate([extractor.infer([clip])["transformer"] for clip in clips])
    np.testing.assert_allclose(extractor.infer(clips)["transformer"], expected, atol=1e-5)


def test_prepared_graphs_load_without_the_onnx_package(tmp_path, monkeypatch):
    save_encoder(tmp_path, **WHISPER)
    first, second = (SpeechEncoder(str(tmp_path), 2) for _ in range(2))
    first.prepare(tmp_path / "scratch")
    monkeypatch.setattr(onnx_runtime, "onnx", None)
    second.prepare(tmp_path / "scratch")
    np.testing.assert_array_equal(*(extractor.infer([load_speech()])["transformer"] for extractor in (first, second)))
