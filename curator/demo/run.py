"""The demo itself, through the public API alone."""

from dataclasses import dataclass
from pathlib import Path

import torch

from curator import limits
from curator.demo.corpus import SPLITS, write_split
from curator.errors import CuratorError
from curator.learners.training import TrainingResult
from curator.manifests.labels import read_keys
from curator.manifests.tables import write_table
from curator.progress import log_info
from curator.workspace import Workspace

# Far less training and data than a real CM needs, so that the demo ends within two minutes on two cores.
_TRAINING_SETTINGS = {"epochs": 4, "batch_size": 8, "learning_rate": 1e-3, "decay_epochs": 2}
_CLIPS_PER_SPEAKER = {"train": 64, "pool": 100, "test": 80}
_AUDIT_FRACTION = 0.15  # the random sample that validates the retrained model, since the demo has no dev set


@dataclass(frozen=True)
class DemoResult:
    workspace: Path
    eer_before: float
    eer_after: float
    retrained: TrainingResult
    report: Path


def run_demo(directory: Path, budget: int, seed: int) -> DemoResult:
    limits.check_budget(budget)
    limits.check_seed(seed)
    if directory.exists() and any(directory.iterdir()):
        raise CuratorError(f"{directory} is not empty. Name a new directory: `curator demo DIR`.")
    # The batches are too small to gain from threads, which on a busy machine spin while they wait for each other.
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _run_round(directory, budget, seed)
    finally:
        torch.set_num_threads(thread_count)


def _run_round(directory: Path, budget: int, seed: int) -> DemoResult:
    workspace = Workspace.init(directory, "probe-offline", training=_TRAINING_SETTINGS)
    log_info("1/6 Making a corpus from four real speakers, four vocoders and three channels.")
    counts = _CLIPS_PER_SPEAKER | {"pool": max(budget, _CLIPS_PER_SPEAKER["pool"])}  # a larger budget, a larger pool
    tables = {name: write_split(workspace.root / "data", name, SPLITS[name], seed, counts[name]) for name in SPLITS}
    workspace.add(tables["train"], "train")
    workspace.add(tables["test"], "test")
    workspace.add(workspace.root / "data" / "pool")
    log_info("2/6 Training a first CM on one speaker's clean speech and two of the vocoders.")
    workspace.train(seed=seed, name="first")
    before = workspace.evaluate()
    log_info(f"3/6 Its test EER is {100 * before.eer:.1f} %. Selecting {budget:,} trials, with heatmaps.")
    workspace.select(budget, seed=seed, audit=_AUDIT_FRACTION)
    log_info("4/6 A simulated annotator, which knows how each clip was made, answers the queue.")
    truth = {row.trial: row.label for row in read_keys(tables["pool"])}
    answers = workspace.root / "data" / "answers.csv"
    write_table(answers, ("trial", "label"), ((entry.trial, truth[entry.trial]) for entry in workspace.queue()))
    workspace.label(answers, annotator="simulated annotator")
    log_info("5/6 Retraining.")
    retrained = workspace.retrain(seed=seed, name="retrained")
    log_info("6/6 Writing the report.")
    return DemoResult(workspace.root, before.eer, workspace.evaluate().eer, retrained, workspace.report())
