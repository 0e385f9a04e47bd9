"""Tiny speech encoders with random weights, saved in the `transformers` format, and the default Hub encoder."""

from functools import cache

import torch
import transformers

from curator.config import ProbeConfig
from curator.models.extractors.encoder import SpeechEncoder

WAV2VEC = {
    "kind": "wav2vec2",
    "conv_dim": [24] * 7,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
WHISPER = {
    "kind": "whisper",
    "d_model": 24,
    "encoder_layers": 3,
    "encoder_ffn_dim": 32,
    "decoder_layers": 1,
    "decoder_ffn_dim": 8,
    "max_source_positions": 50,
}


@cache
def fetch_default_encoder():
    """Download the default encoder once, with the product's retries, and return its `NAME@COMMIT`."""
    return SpeechEncoder(ProbeConfig().encoder, 1).source


def save_encoder(directory, kind, **options):
    torch.manual_seed(0)
    network = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options))
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)  # a new network's norms and biases are identities
    network.save_pretrained(directory)
    return network.eval()
