"""`prevalence` on the call corpus, after five rounds of 100 true labels or of simulated listeners' answers."""

import argparse
import importlib
import sys

import numpy as np
import pandas as pd

from benchmarks.data import CHECKPOINT, LA_TRAIN, SHARED, create_empty_workspace
from curator import Workspace
from curator.metrics.intervals import compute_wilson_interval

CALLS = SHARED / "data" / "calls"
ROUND_COUNT, ROUND_BUDGET = 5, 100


def measure_rounds(workspace: Workspace, seed: int, *, has_listeners: bool) -> None:
    """Label the pool of `workspace` in rounds, and print both intervals beside the truth after each."""
    sys.path.append(str(SHARED / "bench"))
    truth, listeners = importlib.import_module("call_truth").CallTruth(CALLS), importlib.import_module("listeners")
    rng, context = np.random.default_rng(seed), workspace._context
    with context.db.read() as tx:
        trials = context.catalog.list_with_role(tx, "pool")
    rows = {t.name: truth.get_segment_row(t.span.location, t.span.channel, t.span.start, t.end) for t in trials}
    is_spoof = pd.Series([rows[trial.name]["label"] == "spoof" for trial in trials], [t.recording for t in trials])
    for number in range(1, ROUND_COUNT + 1):
        workspace.select(ROUND_BUDGET, seed=seed, heatmaps=False, push=False)
        answers = []
        for entry in workspace.queue():
            row, name = rows[entry.trial], str(rng.choice(listeners.LISTENERS))
            answers.append((entry.trial, name, listeners.answer(row, name, seed) if has_listeners else row["label"]))
        workspace.label(pd.DataFrame(answers, columns=["trial", "annotator", "label"]))
        workspace.retrain()
        for by_recording, fraction in ((False, is_spoof.mean()), (True, is_spoof.groupby(level=0).any().mean())):
            result = workspace.prevalence(by_recording=by_recording)
            # A call's label costs the segments of its caller.
            size = number * ROUND_BUDGET * (2 * result.total / len(trials) if by_recording else 1)
            reference = compute_wilson_interval(fraction * size, size)
            print(
                f"| {seed} | {number} | {result.unit} | {fraction:.2%} | {result.estimate:.2%} | "
                f"{result.low:.2%} to {result.high:.2%} | {(result.high - result.low) / np.ptp(reference):.2f} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--listeners", action="store_true")
    arguments = parser.parse_args()
    print("| Seed | Round | Unit | Truth | Estimate | 95 % | Width / a random sample's |")
    for seed in range(arguments.seeds):
        workspace = create_empty_workspace("prevalence")
        workspace.add(LA_TRAIN, "train")
        workspace.add(CALLS / "pool.csv")
        workspace.import_model(CHECKPOINT)
        measure_rounds(workspace, seed, has_listeners=arguments.listeners)


if __name__ == "__main__":
    main()
