"""Whisper's encoder layers, read from a checkpoint without `transformers`, which takes seconds to import."""

from collections.abc import Mapping, Sequence
from typing import Any

import safetensors
import torch
from torch import Tensor, nn
from torch.nn import functional

from curator.models.pretrained import fetch_file, import_transformers, load_network, reject_invalid_weights


def split_clips(frames: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
    """Split (batch, time, d) into the clips that are concatenated in time. Empty `lengths` means one clip."""
    return frames.split(list(lengths), 1) if lengths else [frames]


class _Attention(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.q_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(3))
        self.k_proj = nn.Linear(width, width, bias=False)
        self.head_count = head_count

    def forward(self, frames: Tensor, logit_bias: Tensor | None, lengths: Sequence[int]) -> Tensor:
        projections = [projection(frames) for projection in (self.q_proj, self.k_proj, self.v_proj)]
        clips = zip(*(split_clips(projected, lengths) for projected in projections), strict=True)
        return self.out_proj(torch.cat([self._attend(clip, logit_bias) for clip in clips], 1))

    def _attend(self, projections: Sequence[Tensor], logit_bias: Tensor | None) -> Tensor:
        query, key, value = (frames.unflatten(2, (self.head_count, -1)).transpose(1, 2) for frames in projections)
        # On clips of a few seconds, plain matmuls are faster than the fused kernel, especially for gradients.
        logits = (query * query.shape[3] ** -0.5) @ key.mT
        weights = (logits if logit_bias is None else logits + logit_bias).softmax(3)
        return (weights @ value).transpose(1, 2).flatten(2)


class _TransformerLayer(nn.Module):
    def __init__(self, width: int, hidden_width: int, head_count: int) -> None:
        super().__init__()
        self.self_attn = _Attention(width, head_count)
        self.self_attn_layer_norm, self.final_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, hidden_width), nn.Linear(hidden_width, width)

    def forward(self, frames: Tensor, logit_bias: Tensor | None, lengths: Sequence[int]) -> Tensor:
        frames = frames + self.self_attn(self.self_attn_layer_norm(frames), logit_bias, lengths)
        return frames + self.fc2(functional.gelu(self.fc1(self.final_layer_norm(frames))))


class WhisperLayers(nn.Module):
    """The first `layer_count` layers. Attribute names are the checkpoint's, and the weights' digest depends on them."""

    def __init__(self, config: Mapping[str, Any], layer_count: int) -> None:
        super().__init__()
        width = config["d_model"]
        self.conv1 = nn.Conv1d(config["num_mel_bins"], width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.embed_positions = nn.Embedding.from_pretrained(torch.empty(config["max_source_positions"], width))
        sizes = width, config["encoder_ffn_dim"], config["encoder_attention_heads"]
        self.layers = nn.ModuleList(_TransformerLayer(*sizes) for _ in range(layer_count))


def load_whisper_layers(source: str, config: Mapping[str, Any], layer_count: int) -> WhisperLayers:
    with torch.random.fork_rng(devices=[]):
        network = WhisperLayers(config, layer_count)
    expected = network.state_dict()
    if path := fetch_file(source, "model.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            keys = {key.removeprefix("model.").removeprefix("encoder."): key for key in file.keys()}  # noqa: SIM118
            weights = {name: file.get_tensor(keys[name]) for name in expected.keys() & keys}
    else:  # a sharded or pickled checkpoint
        options = {"encoder_layers": layer_count, "decoder_layers": 0, "dtype": torch.float32}
        model = load_network(import_transformers().AutoModel, source, prefix="encoder.", **options)
        weights = model.encoder.state_dict()
    invalid = [name for name in expected if name not in weights or weights[name].shape != expected[name].shape]
    reject_invalid_weights(source, invalid)
    network.load_state_dict({name: weights[name] for name in expected})
    return network
