"""The loop at every prevalence, through `select`, `label` and `retrain`, with defaults and simulated annotators.

python -m benchmarks.rare_spoofs [--jobs N] [--seeds N] [--strategies NAME ...] [CASE ...]

Each finished run is appended to a JSON-lines file, so an interrupted benchmark resumes. Delete the file to start again.
"""

import argparse
import json
import multiprocessing
import os
import runpy
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock

from benchmarks.data import CHECKPOINT, LA_DEV, LA_EVAL, LA_TRAIN, SHARED, WORK, print_table, simulate_cold_cache
from curator import Workspace
from curator.figures.learning_curves import draw_learning_curves
from curator.metrics.intervals import compute_mean_interval

ROOT, DATA = WORK / "rare-spoofs", SHARED / "data"
ANSWER_COUNT = 500
WORSE_MARGIN = 0.05  # of test EER, by which a candidate counts as worse than the active model


@dataclass(frozen=True)
class Case:
    corpus: str
    rounds: int = 5
    """0 for no listeners: the agents' side is trusted, and the spoofed calls' outcomes are known."""
    spoof_count: int | None = None
    """Spoofs kept in a pool of clips, which then has no dev set. None keeps the corpus as it is."""
    listeners: bool = False
    train_corpus: str | None = None


CASES = {
    "calls": Case("calls"),
    "calls-one-round": Case("calls", rounds=1),
    "calls-outcomes": Case("calls", rounds=0),
    "calls-wild-train": Case("calls", train_corpus="wild"),
    "field-2": Case("field", spoof_count=53),
    "wild-2": Case("wild", spoof_count=29),
    "field-2-listeners": Case("field", spoof_count=53, listeners=True),
    "field-0": Case("field", spoof_count=0),
    "field-0.5": Case("field", spoof_count=13),
    "field-10": Case("field", spoof_count=289),
    "field-50": Case("field"),
    "field-50-one-round": Case("field", rounds=1),
    "wild-50": Case("wild"),
    "field-50-listeners": Case("field", listeners=True),
    "wild-50-listeners": Case("wild", listeners=True),
}


def read_truth(corpus: str) -> pd.DataFrame:
    table = pd.read_csv(DATA / corpus / "pool_truth.csv")
    return table.assign(path=[str(DATA / corpus / path) for path in table.path])


def add_pool_rows(workspace: Workspace, rows: pd.DataFrame, name: str) -> None:
    rows[["trial", "path"]].to_csv(workspace.root / f"{name}.csv", index=False)
    workspace.add(workspace.root / f"{name}.csv", name=name)


def get_template(corpus: str, train_corpus: str | None) -> Path:
    """Return a workspace without a clip corpus's spoofs and dev set. All workspaces share one feature cache."""
    root = ROOT / f"template-{corpus}-{train_corpus or 'la'}"
    with FileLock(f"{root}.lock"):
        if (root / "complete").exists():
            return root
        shutil.rmtree(root, ignore_errors=True)
        if train_corpus:
            workspace = Workspace(shutil.copytree(get_template(corpus, None), root, symlinks=True))
            workspace.add(DATA / train_corpus / "pool_truth.csv", "train", name=train_corpus)
        else:
            workspace = Workspace.init(root)
            (ROOT / "cache").mkdir(exist_ok=True)
            shutil.rmtree(root / "cache", ignore_errors=True)
            (root / "cache").symlink_to(ROOT / "cache")
            workspace.add(LA_TRAIN, "train")
            if corpus == "calls":
                workspace.add(DATA / corpus / "pool.csv")
            else:
                add_pool_rows(workspace, read_truth(corpus).query("label != 'spoof'"), "pool")
            workspace.add(DATA / corpus / "test.csv", "test", name="new")
            workspace.import_model(CHECKPOINT)
        (root / "complete").touch()
    return root


def create_workspace(case: Case, name: str, seed: int) -> Workspace:
    shutil.rmtree(ROOT / name, ignore_errors=True)
    workspace = Workspace(shutil.copytree(get_template(case.corpus, case.train_corpus), ROOT / name, symlinks=True))
    if case.corpus == "calls" or case.spoof_count == 0:
        return workspace
    spoofs = read_truth(case.corpus).query("label == 'spoof'")
    add_pool_rows(workspace, spoofs.sample(case.spoof_count or len(spoofs), random_state=seed), "more")
    if case.spoof_count is None:
        workspace.add(DATA / case.corpus / "dev.csv", "dev")
        for protocol in (LA_DEV, LA_EVAL):
            workspace.add(protocol, "test", name="la")
    return workspace


@cache
def get_truth_lookup(corpus: str) -> Callable[[Any], dict[str, str]]:
    """Return a function from a queue entry to its row of the truth."""
    if corpus != "calls":
        rows = read_truth(corpus).set_index("trial", drop=False).to_dict("index")
        return lambda entry: rows[entry.trial]
    truth = runpy.run_path(str(SHARED / "bench" / "call_truth.py"))["CallTruth"](DATA / corpus)
    return lambda entry: truth.get_segment_row(entry.path, entry.audio_channel, entry.start, entry.end)


def answer_round(workspace: Workspace, case: Case, seed: int, rng: np.random.Generator) -> set[str]:
    """Label the queue, and return the files in which it holds a true spoof."""
    listeners = runpy.run_path(str(SHARED / "bench" / "listeners.py"))
    entries, answers = workspace.queue(), []
    rows = list(map(get_truth_lookup(case.corpus), entries))
    for entry, row in zip(entries, rows, strict=True):
        name = str(rng.choice(listeners["LISTENERS"])) if case.listeners else "simulated annotator"
        answers.append((entry.trial, name, listeners["answer"](row, name, seed) if case.listeners else row["label"]))
    pd.DataFrame(answers, columns=["trial", "annotator", "label"]).to_csv(workspace.root / "answers.csv", index=False)
    workspace.label(workspace.root / "answers.csv")
    return {entry.path for entry, row in zip(entries, rows, strict=True) if row["label"] == "spoof"}


def run_rounds(case_name: str, workspace_name: str, seed: int) -> Workspace:
    """Return a workspace after the case's rounds, with the default strategy."""
    case, rng = CASES[case_name], np.random.default_rng(seed)
    workspace = create_workspace(case, workspace_name, seed)
    with simulate_cold_cache():
        for _ in range(case.rounds):
            workspace.select(ANSWER_COUNT // case.rounds, seed=seed, heatmaps=False)
            answer_round(workspace, case, seed, rng)
            workspace.retrain()
    return workspace


def label_outcomes(workspace: Workspace) -> None:
    workspace.label(where="audio_channel = 0", label="bonafide", trusted=True, confirm=True)
    read_truth("calls").query("label == 'spoof'")[["path", "label"]].to_csv(workspace.root / "cases.csv", index=False)
    workspace.label(workspace.root / "cases.csv", trusted=True, confirm=True)


def measure_run(name: str, strategy: str, seed: int) -> dict[str, Any]:
    case, rng, start_time = CASES[name], np.random.default_rng(seed), time.process_time()
    workspace, found, rounds = create_workspace(case, f"{name}-{strategy}-{seed}", seed), set[str](), []
    with simulate_cold_cache():
        for _ in range(case.rounds or 1):
            if case.rounds:
                workspace.select(ANSWER_COUNT // case.rounds, strategy=strategy, seed=seed, heatmaps=False)
                found |= answer_round(workspace, case, seed, rng)
            else:
                label_outcomes(workspace)
            result = workspace.retrain()
            rounds.append({key: getattr(result, key) for key in ("model", "parent", "adopted", "reason")})
            rounds[-1]["found"] = len(found)
    names = {each[key] for each in rounds for key in ("model", "parent")}
    eers = {model: workspace.evaluate("new", model=model).eer for model in names}
    final = workspace.evaluate("new")
    assert final.at_model_threshold
    record = {
        "case": name,
        "strategy": strategy,
        "seed": seed,
        "found": len(found) if case.rounds else None,
        "eer": final.eer,
        "rejected": final.at_model_threshold.real_rejected,
        "accepted": final.at_model_threshold.spoofs_accepted,
        "la_eer": workspace.evaluate("la").eer if case.spoof_count is None and case.corpus != "calls" else None,
        "rounds": [each | {"eer": eers[each["model"]], "parent_eer": eers[each["parent"]]} for each in rounds],
        "cpu_seconds": round(time.process_time() - start_time),
    }
    if seed:  # the first seed's workspace is kept for inspection
        shutil.rmtree(workspace.root)
    return record


def append_run(path: Path, name: str, strategy: str, seed: int) -> None:
    line = json.dumps(measure_run(name, strategy, seed))
    with path.open("a") as file:
        file.write(f"{line}\n")


def read_runs(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def print_results(runs: list[dict[str, Any]]) -> None:
    rows = []
    for (name, strategy), group in pd.DataFrame(runs).groupby(["case", "strategy"], sort=False):
        first_adoptions = [[*(each["adopted"] for each in rounds), True].index(True) + 1 for rounds in group.rounds]
        found, *rates = (group[key].astype(float).mean() for key in ("found", "eer", "rejected", "accepted", "la_eer"))
        cells = [f"{found:.1f}", str(max(first_adoptions)), *(f"{100 * rate:.1f} %" for rate in rates)]
        rows.append([name, strategy, str(len(group)), *("" if "nan" in cell else cell for cell in cells)])
    header = ["Case", "Strategy", "Seeds", "Found", "Adopted by round", "EER", "Real rejected", "Spoofs accepted", "LA"]
    print_table(header, rows)
    rounds = pd.DataFrame([each for run in runs for each in run["rounds"]])
    is_worse = rounds.eer > rounds.parent_eer + WORSE_MARGIN
    print(
        f"{rounds.adopted.sum()} of {len(rounds)} candidates were adopted. {is_worse.sum()} were 5 points worse than "
        f"the active model, and {(is_worse & rounds.adopted).sum()} of those were adopted."
    )


def draw_case_curves(runs: list[dict[str, Any]], name: str) -> bytes:
    """Return a PNG of the active model's EER after each round of the case `name`, for each strategy."""
    curves = {}
    for strategy, group in pd.DataFrame(runs).query("case == @name").groupby("strategy"):
        eers = np.array(
            [[each["eer" if each["adopted"] else "parent_eer"] for each in rounds] for rounds in group.rounds]
        )
        curves[str(strategy)] = eers.mean(0), [compute_mean_interval(column) for column in eers.T]
    budget = ANSWER_COUNT // CASES[name].rounds
    return draw_learning_curves(range(budget, ANSWER_COUNT + 1, budget), curves, "Test EER (%), simulated annotator")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of: {', '.join(CASES)}")
    parser.add_argument("--strategies", nargs="+", default=["frontier"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--output", type=Path, default=ROOT / "runs.jsonl")
    parser.add_argument("--figure", type=Path, help="a PNG file for the learning curves of the first case")
    arguments = parser.parse_args()
    ROOT.mkdir(parents=True, exist_ok=True)
    finished = {(run["case"], run["strategy"], run["seed"]) for run in read_runs(arguments.output)}
    pending = [
        (name, strategy, seed)
        for strategy in arguments.strategies
        for seed in range(arguments.seeds)
        for name in arguments.cases
        # Without rounds, neither the strategy nor the seed has any effect.
        if (name, strategy, seed) not in finished and (CASES[name].rounds or (strategy, seed) == ("frontier", 0))
    ]
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as executor:
        for future in [executor.submit(append_run, arguments.output, *run) for run in pending]:
            future.result()
    print_results(runs := read_runs(arguments.output))
    if arguments.figure:
        arguments.figure.write_bytes(draw_case_curves(runs, arguments.cases[0]))


if __name__ == "__main__":
    main()
