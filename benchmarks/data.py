"""The reference data, and workspaces built on it."""

import hashlib
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from pydantic_core import to_json

from curator import Workspace
from curator.context import Context
from curator.inference import outputs
from curator.models.base import Extractor
from curator.rounds import shortlist

REPOSITORY = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("CURATOR_SHARED", REPOSITORY.parent / "shared"))
WORK = REPOSITORY / "benchmarks" / "work"
FIELD, LA = SHARED / "data" / "field", SHARED / "data" / "asvspoof2019"
CHECKPOINT = SHARED / "data" / "models" / "nii-lfcc-lcnn-lstm.pt"
LA_TRAIN, LA_DEV, LA_EVAL = (LA / f"ASVspoof2019.LA.cm.{part}.txt" for part in ("train.trn", "dev.trl", "eval.trl"))
FEATURE_CODE = "curator/audio/*.py", "curator/models/**/*.py", "curator/config.py"


def create_empty_workspace(name: str, preset: str = "probe") -> Workspace:
    shutil.rmtree(WORK / name, ignore_errors=True)
    return Workspace.init(WORK / name, preset)


@cache
def hash_source_files(*patterns: str) -> str:
    """Return a cache key, so that a change to the files matching `patterns` invalidates cached results."""
    files = sorted(path for pattern in patterns for path in REPOSITORY.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def create_corpus_workspace(name: str, corpus: Path, preset: str = "probe") -> Workspace:
    """Create a workspace on the field or the wild corpus, with LA and the released LCNN."""
    workspace = create_empty_workspace(name, preset)
    workspace.add(LA_TRAIN, "train")
    for role in ("pool", "dev", "test"):
        workspace.add(corpus / f"{role}.csv", role)
    for protocol in (LA_DEV, LA_EVAL):
        workspace.add(protocol, "test", name="la")
    workspace.import_model(CHECKPOINT)
    return workspace


def open_corpus_workspace(corpus: str) -> Workspace:
    """Reuse the corpus's workspace, with its cached features, or create it."""
    name = f"{corpus}-{hash_source_files(*FEATURE_CODE)}"
    if (WORK / name / "models").exists():
        return Workspace(WORK / name)
    return create_corpus_workspace(name, SHARED / "data" / corpus)


def copy_corpus_workspace(corpus: str, name: str) -> Workspace:
    shutil.rmtree(WORK / name, ignore_errors=True)
    return Workspace(
        shutil.copytree(open_corpus_workspace(corpus).root, WORK / name, ignore=shutil.ignore_patterns(".*"))
    )


@contextmanager
def simulate_cold_cache() -> Iterator[None]:
    """Hide the features that other runs cached, since a round considers every cached trial."""
    requested_ids, compute_outputs = defaultdict(set), outputs.compute_missing_outputs

    def record_request(
        context: Context, extractor: Extractor, keys: outputs.TrialKeys, view: int = 0
    ) -> outputs.CacheLookup:
        requested_ids[extractor.fingerprint, view].update(keys.ids.tolist())
        return compute_outputs(context, extractor, keys, view)

    def is_cached(_: Context, extractor: Extractor, keys: outputs.TrialKeys) -> np.ndarray:
        return np.isin(keys.ids, list(requested_ids[extractor.fingerprint, 0]))

    with (
        mock.patch.object(outputs, "compute_missing_outputs", record_request),
        mock.patch.object(shortlist, "is_cached", is_cached),
    ):
        yield


def label_round(workspace: Workspace, corpus: Path) -> None:
    truth = pd.read_csv(corpus / "pool_truth.csv").set_index("trial").label
    truth[[entry.trial for entry in workspace.queue()]].to_csv(workspace.root / "answers.csv")
    workspace.label(workspace.root / "answers.csv", annotator="simulated annotator")


def get_or_measure(name: str, measure: Callable[[], object]) -> Any:
    """Cache the result of `measure`, so that an interrupted benchmark resumes. A code change invalidates it."""
    path = WORK / f"results-{hash_source_files('curator/**/*.py', 'benchmarks/*.py')}" / f"{name}.json"
    if not path.exists():
        result = to_json(measure(), inf_nan_mode="null")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(result)
    return json.loads(path.read_text())


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
