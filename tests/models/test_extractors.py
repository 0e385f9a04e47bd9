"""The excitation statistics, and feature extractors that a user registers."""

import numpy as np
import pytest
import torch

from curator import CuratorError, load_model, read_audio
from curator.models.extractors import EXTRACTORS
from curator.models.extractors.base import FeatureExtractor
from curator.models.extractors.excitation import Excitation
from kit.sounds import submit_labels
from kit.toys import compute_band_levels


class ProjectedBands(FeatureExtractor):
    """Its weights are random, so a probe reproduces its scores only if the file stores them."""

    def __init__(self, width=6):
        super().__init__()
        self.projection = torch.nn.Linear(8, width)

    def get_spec(self):
        return {"width": self.projection.out_features}

    def forward(self, wave):
        return {"embedding": self.projection(compute_band_levels(wave).mean(1))}


def test_registered_extractor_is_fitted_saved_and_loaded(workspace, corpus, truth, tmp_path, monkeypatch):
    monkeypatch.setattr(EXTRACTORS, "_parts", dict(EXTRACTORS._parts))
    EXTRACTORS.register("projected-bands", ProjectedBands)
    workspace = workspace.using(probe={"extractors": ["projected-bands"]})
    workspace.select(20, heatmaps=False)
    submit_labels(workspace, truth)
    workspace.retrain(adopt=True)
    table = workspace.score("dev").table
    path = workspace.export_model(output=tmp_path / "probe.safetensors")

    probe = load_model(path)
    assert [type(source) for source in probe.sources[1:]] == [ProjectedBands]
    assert probe.head.weight[-6:].abs().min() > 0
    assert probe.fingerprint == load_model(path).fingerprint
    spoof, bonafide = probe.infer([read_audio(str(corpus / "dev" / f"{table.filename[0]}.flac"))])["logits"][0]
    assert bonafide - spoof == pytest.approx(table["cm-score"][0], abs=0.01)
    assert workspace.explain(table.filename[0])[0].sum_error < 0.1
    assert workspace.export_model(output=tmp_path / "probe.onnx").exists()

    monkeypatch.undo()
    with pytest.raises(CuratorError, match="no feature extractor 'projected-bands'"):
        load_model(path)


@pytest.mark.parametrize("is_exporting", [False, True])
def test_excitation_features_keep_the_values_that_stored_probes_were_fitted_on(monkeypatch, is_exporting):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: is_exporting)
    wave = 0.05 * np.random.RandomState(0).randn(8001).astype(np.float32)
    wave[::100] += 0.5
    checksums = {name: row @ np.cos(np.arange(len(row))) for name, (row,) in Excitation().infer([wave]).items()}
    assert checksums == pytest.approx({"timing": 8.956, "pulses": 13.546, "harmonics": 1.949}, abs=0.005)
