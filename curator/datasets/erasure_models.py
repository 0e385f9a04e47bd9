"""Per-clip data in model files: rows of precomputed outputs, which are erased, and a probe's landmarks."""

import json
from collections.abc import Sequence

import numpy as np
import torch

from curator.context import Context
from curator.errors import CuratorError
from curator.inference.outputs import CachedFeatures, TrialKeys
from curator.models.adapters.precomputed import Precomputed
from curator.models.networks.probe import KernelHead, Probe
from curator.models.serialization import load_model, read_header, save_model
from curator.store import lineage
from curator.types import Keys, Trial

_LANDMARK_TOLERANCE = 0.05  # heuristic relative distance; features that are computed again differ by under 0.01


def erase_precomputed_rows(context: Context, keys: Keys) -> None:
    """Drop `keys` from each table of precomputed outputs, in its own model file and in those of probes on it."""
    with context.db.read() as tx:
        records = lineage.list_models(tx)
    for record in records:
        path = context.get_model_path(record.name)
        header = read_header(path)
        if header is None or json.dumps(Precomputed.kind) not in json.dumps(header):
            continue
        model = load_model(path, trust_code=True)
        for name, module in list(model.named_modules()):
            if isinstance(module, Precomputed) and name:
                model.set_submodule(name, module.drop_rows(keys))
        if isinstance(model, Precomputed):
            model = model.drop_rows(keys)
        if model.fingerprint != record.fingerprint:
            save_model(model, path, header.get("notes"))
            with context.db.write() as tx:
                lineage.set_fingerprint(tx, record.name, model.fingerprint)


def find_probes_with_landmarks(context: Context, trials: Sequence[Trial]) -> list[str]:
    """Return the probes that store the features of any of `trials`, or for which that cannot be ruled out."""
    with context.db.read() as tx:
        names = [record.name for record in lineage.list_models(tx) if record.kind == Probe.kind]
    keys = TrialKeys.from_trials([trial for trial in trials if trial.content_key])
    return [name for name in names if len(keys) and _may_have_landmarks(context, name, keys)]


def _may_have_landmarks(context: Context, name: str, keys: TrialKeys) -> bool:
    try:
        probe = load_model(context.get_model_path(name), trust_code=True)
        if not isinstance(probe, Probe) or not isinstance(head := probe.head, KernelHead):
            return False
        features = CachedFeatures(context, probe.sources, keys)
    except CuratorError:
        return True
    if not features.available.all():
        return True
    points = head.standardize(features.read_matrix(np.arange(len(keys)))) @ head.axes
    return bool((torch.cdist(points, head.landmarks).amin(1) <= _LANDMARK_TOLERANCE * points.norm(dim=1)).any())
