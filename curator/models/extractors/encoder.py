"""Frozen features from the first layers of a pretrained speech encoder."""

import copy
import json
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from curator.config import ProbeConfig
from curator.errors import CuratorError
from curator.models.base import Outputs, compute_weights_digest
from curator.models.extractors.base import FeatureExtractor
from curator.models.extractors.encoder_layers import FrozenLinear
from curator.models.extractors.wav2vec import Wav2VecFeatures
from curator.models.extractors.whisper import WhisperFeatures
from curator.models.hardware import has_fast_bfloat16
from curator.models.pretrained import fetch_config_path, pin_revision, translate_load_errors
from curator.models.relocation import locate_directory

EncoderFeatures = Wav2VecFeatures | WhisperFeatures

_LOAD_FAILURE_HINT = 'Set probe.encoder in curator.toml to a directory, or to "" to work without one.'
_load_lock = threading.Lock()


class SpeechEncoder(FeatureExtractor):
    """Statistics over time of an encoder's first `layers` layers.

    The weights stay on the Hub or in their directory, and load on first use. `source` is their location, with the
    Hub's commit, and `weights` is their digest. Both are resolved from `name` if `weights` is empty.
    """

    def __init__(self, name: str, layers: int, weights: str = "", source: str = "") -> None:
        super().__init__()
        self.name, self.layers, self.weights, self.source = name, layers, weights, source
        self.register_buffer("anchor", torch.zeros(()), persistent=False)  # follows `.to(device)`
        self.export_network: EncoderFeatures | None = None
        self._networks_by_device: dict[torch.device, EncoderFeatures] = {}
        if not weights:
            self.source = pin_revision(name, _LOAD_FAILURE_HINT)
        self._location = locate_directory(self.source or name, "config.json")
        if not weights:
            self._get_network()

    @classmethod
    def get_options(cls, settings: ProbeConfig, workspace_root: Path) -> dict[str, Any]:
        directory = workspace_root / settings.encoder  # relative to the config file that names it
        return {"name": str(directory) if directory.is_dir() else settings.encoder, "layers": settings.layers}

    def describe_features(self) -> str:
        return f"{self.layers} layers of {self.name}"

    def get_spec(self) -> dict[str, Any]:
        spec = {"name": self.name, "layers": self.layers, "weights": self.weights}
        return spec | {"source": self.source} if self.source else spec

    @property
    def identity(self) -> str:
        return self.weights

    @property
    def precision(self) -> torch.dtype:
        """Release 0.1 stored no source, and used bfloat16 where that was fast. Its probes keep their scores."""
        return torch.bfloat16 if not self.source and has_fast_bfloat16(self.device) else torch.float32

    def get_cache_conditions(self) -> str:
        return "" if self.precision == torch.bfloat16 else "float32"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_networks_by_device": {}}

    def prepare(self, scratch: Path) -> None:
        for name, layer in self._get_network().named_modules():
            if isinstance(layer, FrozenLinear) and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
                layer.load_session(scratch / f"{name}.onnx")

    def make_exportable(self) -> Self:
        exportable = copy.deepcopy(self)
        exportable.export_network = self._load_network()
        return exportable

    def forward(self, wave: Tensor) -> Outputs:
        return self._get_network()(wave)

    def infer_sequentially(self, clips: Sequence[Tensor]) -> Outputs:
        network = self._get_network()
        if isinstance(network, WhisperFeatures):
            return network.infer_sequentially(clips)
        return super().infer_sequentially(clips)

    def infer_batch(self, clips: Sequence[Tensor]) -> Outputs:
        return self._get_network().infer_batch(clips)

    def _get_network(self) -> EncoderFeatures:
        if self.export_network is not None:
            return self.export_network
        with _load_lock, torch.inference_mode(False):
            if self.device not in self._networks_by_device:
                features = self._load_network()
                features.optimize_layers(self.precision)
                self._networks_by_device[self.device] = features.to(self.device)
            return self._networks_by_device[self.device]

    def _load_network(self) -> EncoderFeatures:
        source = self._location
        with translate_load_errors(self.name, _LOAD_FAILURE_HINT):
            config = json.loads(fetch_config_path(source).read_bytes())
            families = (WhisperFeatures, Wav2VecFeatures)
            family = next((family for family in families if config["model_type"] in family.model_types), None)
            if family is None:
                raise CuratorError(
                    f"probe.encoder='{self.name}' is a {config['model_type']} model; "
                    "expected a Whisper, wav2vec 2.0, XLS-R, HuBERT or WavLM encoder."
                )
            if self.layers > (layer_count := config[family.layer_count_key]):
                raise CuratorError(f"probe.layers is {self.layers}, but '{self.name}' has {layer_count}.")
            network = family.load_network(source, config, self.layers)
        digest = compute_weights_digest(network.state_dict())
        if self.weights not in ("", digest):
            raise CuratorError(
                f"The weights of '{self.name}' are not those that this probe was fitted on. "
                "Restore them, or go back to the probe's base with `curator model use` and retrain."
            )
        self.weights = digest
        return family(network).eval().requires_grad_(False)
