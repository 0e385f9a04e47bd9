"""A Hugging Face audio-classification model."""

import json
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from curator.errors import CuratorError
from curator.manifests.text import normalize_label
from curator.models.adapters.declared import ModelAdapter
from curator.models.base import standardize_waveform
from curator.models.pretrained import load_network, load_pretrained, use_transformers

_KALDI_FRAME_SECONDS = 0.025  # Kaldi's default, which AST's preprocessor uses
_KALDI_HOP_SECONDS = 0.01  # likewise


class HuggingFaceClassifier(ModelAdapter):
    kind = "hugging-face"

    def __init__(self, declaration: dict[str, Any], config: dict[str, Any], preprocessor: dict[str, Any]) -> None:
        super().__init__(declaration)
        self._settings = {"config": config, "preprocessor": preprocessor}
        with use_transformers(config["model_type"]) as transformers:
            architecture = transformers.AutoConfig.for_model(**config)
            self.network = transformers.AutoModelForAudioClassification.from_config(architecture, dtype=torch.float32)
            preprocessor_class: Any = getattr(transformers, preprocessor["feature_extractor_type"], None)
            if transformers.SequenceFeatureExtractor not in getattr(preprocessor_class, "__mro__", ()):
                raise CuratorError(f"'{preprocessor['feature_extractor_type']}' is not an audio feature extractor.")
            self.preprocessor = preprocessor_class.from_dict(dict(preprocessor))
        # Spectrogram preprocessors run in NumPy, which gradients cannot pass through.
        self.has_gradients = preprocessor_class.__name__ == "Wav2Vec2FeatureExtractor"

    @classmethod
    def from_hub(cls, name: str, declaration: dict[str, Any]) -> Self:
        """Load `name`, taking the output kind, the sample rate and, if named, the bona fide class from its config."""
        with use_transformers(name) as transformers:
            network = load_network(transformers.AutoModelForAudioClassification, name)
            preprocessor = load_pretrained(transformers.AutoFeatureExtractor, name)
        if "bonafide_is" not in declaration:
            declaration = declaration | {"bonafide_is": infer_bonafide_index(network.config.id2label)}
        declaration |= {"output": "logits", "sample_rate": preprocessor.sampling_rate}
        model = cls(declaration, json.loads(network.config.to_json_string()), json.loads(preprocessor.to_json_string()))
        model.network.load_state_dict(network.state_dict())
        return model

    def complete_declaration(self) -> None:
        if not self.declaration.window and (window := _get_native_window(self.preprocessor)):
            self.set_native_window(window)
        self.run_smoke_test()

    def get_spec(self) -> dict[str, Any]:
        return super().get_spec() | self._settings

    def run_model(self, wave: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.has_gradients:
            inputs = {"input_values": standardize_waveform(wave) if self.preprocessor.do_normalize else wave}
        else:
            rate = self.declaration.sample_rate
            features = self.preprocessor(list(wave.cpu().numpy()), sampling_rate=rate, return_tensors="pt")
            inputs = features.to(wave.device)
        result = self.network(**inputs, output_hidden_states=True)
        early_states, last_states = result.hidden_states[len(result.hidden_states) // 4], result.hidden_states[-1]
        return result.logits, torch.cat([early_states.mean(1), last_states.mean(1)], 1)


def infer_bonafide_index(class_names: Mapping[int, str]) -> int:
    """Return `Declaration.bonafide_is` from a config's `id2label`. A single logit rises with its named class."""
    labels = {index: normalize_label(name) for index, name in class_names.items()}
    if list(labels.values()) in (["bonafide"], ["spoof"]):
        return int("bonafide" in labels.values())
    bonafide_indices = [index for index, label in labels.items() if label == "bonafide"]
    if len(bonafide_indices) != 1:
        raise CuratorError(
            f"The model's classes are {dict(class_names)}. Give the bona fide index with --bonafide-is "
            "(for a single output, 1 if higher means bona fide)."
        )
    return bonafide_indices[0]


def _get_native_window(preprocessor: Any) -> int:
    """Return the length in samples at which `preprocessor` truncates, or 0. AST's `max_length` counts frames."""
    if type(preprocessor).__name__ == "ASTFeatureExtractor":
        seconds = (preprocessor.max_length - 1) * _KALDI_HOP_SECONDS + _KALDI_FRAME_SECONDS
        return round(seconds * preprocessor.sampling_rate)
    return getattr(preprocessor, "n_samples", 0)
