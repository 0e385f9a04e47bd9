"""The speed targets of a round, under default settings, beside the baseline or beside release 0.2 in the same run.

python -m benchmarks.rounds [calls] [two_rounds] [large_round] [beside_release]

Times are wall times, so the machine must be idle. All four take about 16 minutes on two cores.
"""

import csv
import runpy
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import CHECKPOINT, FIELD, LA_DEV, LA_TRAIN, REPOSITORY, SHARED, WORK, create_empty_workspace
from benchmarks.timing import ProcessCost, measure_command, measure_python, run_benchmarks
from curator import Workspace, read_audio
from curator.audio.encode import encode_audio
from curator.manifests.labels import read_keys
from curator.manifests.tables import write_table

CALLS, RELEASE = SHARED / "data" / "calls", "0a96531"
BASELINE_CLIPS, CALL_COUNT, BUDGET, LARGE_BUDGET, START_REPEATS = 300, 100, 100, 500, 3


@cache
def read_field_truth() -> dict[str, str]:
    return {row.trial: row.label for row in read_keys(FIELD / "pool_truth.csv")}


@cache
def write_baseline_clips() -> list[Path]:
    """The baseline reads only what `soundfile` does, so it gets a uniform sample of the field pool as FLAC."""
    (directory := WORK / "baseline-sample").mkdir(parents=True, exist_ok=True)
    trials = np.random.default_rng(0).choice(list(read_field_truth()), BASELINE_CLIPS, replace=False)
    for trial in trials:
        if not (path := directory / f"{trial}.flac").exists():
            path.write_bytes(encode_audio(read_audio(FIELD / "audio" / f"{trial}.opus")))
    return [directory / f"{trial}.flac" for trial in trials]


def measure_baseline_seconds_per_clip() -> float:
    output = measure_python(SHARED / "bench" / "baseline.py", "score", CHECKPOINT, *write_baseline_clips()).output
    return 1 / float(output.split()[0])


def print_target(job: str, result: str, target: str, details: object) -> None:
    print(f"| {job} | {result} | {target} | {details} |", flush=True)


def format_costs(costs: dict[str, ProcessCost]) -> str:
    return "; ".join(f"{name} {cost}" for name, cost in costs.items())


def create_base_workspace(name: str) -> Workspace:
    workspace = create_empty_workspace(name)
    workspace.add(LA_TRAIN, "train")
    workspace.import_model(CHECKPOINT)
    return workspace


@cache
def create_field_template() -> Path:
    workspace = create_base_workspace("speed-field")
    workspace.add(FIELD / "pool.csv")
    return workspace.root


def copy_field_template(name: str) -> Workspace:
    shutil.rmtree(WORK / name, ignore_errors=True)
    return Workspace(shutil.copytree(create_field_template(), WORK / name))


def measure_two_rounds(workspace: Workspace, get_label: Callable[[Any], str]) -> dict[str, ProcessCost]:
    costs = {"select": measure_command(workspace, "select", "--budget", BUDGET)}
    answers = workspace.root / "answers.csv"
    write_table(answers, ("trial", "label"), ((entry.trial, get_label(entry)) for entry in workspace.queue()))
    workspace.label(answers)
    costs["retrain"] = measure_command(workspace, "retrain", "--adopt")  # so that the second round runs the probe
    return costs | {"select again": measure_command(workspace, "select", "--budget", BUDGET)}


def benchmark_calls() -> None:
    workspace, truth = create_base_workspace("speed-calls"), runpy.run_path(str(SHARED / "bench" / "call_truth.py"))
    get_row = truth["CallTruth"](CALLS).get_segment_row
    with (CALLS / "pool.csv").open() as file:
        paths = [[CALLS / row["path"]] for row in csv.DictReader(file)][:CALL_COUNT]
    write_table(workspace.root / "calls.csv", ["path"], paths)
    costs = {"add": measure_command(workspace, "add", workspace.root / "calls.csv")}
    costs |= measure_two_rounds(workspace, lambda e: get_row(e.path, e.audio_channel, e.start, e.end)["label"])
    seconds, clip_seconds = sum(cost.seconds for cost in costs.values()), measure_baseline_seconds_per_clip()
    details = f"{format_costs(costs)}; baseline {1000 * clip_seconds:.1f} ms a clip"
    print_target("100 calls, two rounds", f"{seconds:.0f} s, {seconds / clip_seconds:,.0f} clips", "4,500", details)


def benchmark_two_rounds() -> None:
    costs = measure_two_rounds(copy_field_template("speed-two-rounds"), lambda entry: read_field_truth()[entry.trial])
    seconds = sum(cost.seconds for cost in costs.values())
    pass_seconds = measure_baseline_seconds_per_clip() * len(read_field_truth())
    details = f"{format_costs(costs)}; a pass {pass_seconds:.0f} s"
    print_target("Field, two rounds", f"{seconds:.0f} s, {seconds / pass_seconds:.2f} passes", "1.3", details)


def benchmark_large_round() -> None:
    workspace = copy_field_template("speed-large-round")
    start_time, cost = time.time(), measure_command(workspace, "select", "--budget", LARGE_BUDGET)
    first_seconds = min(entry.heatmap.stat().st_mtime for entry in workspace.queue() if entry.heatmap) - start_time
    pass_seconds = measure_baseline_seconds_per_clip() * len(read_field_truth())
    result = f"{cost.seconds:.0f} s, {cost.seconds / pass_seconds:.2f} passes"
    print_target("Field, `select --budget 500`", result, "1.0", f"{cost}; a pass {pass_seconds:.0f} s")
    print_target("Its first task", f"{first_seconds:.0f} s, {first_seconds / pass_seconds:.2f} passes", "0.2", "")


def unpack_release() -> Path:
    """Return a directory from which `import curator` gives the release."""
    if not (directory := WORK / f"release-{RELEASE}").exists():
        archive = WORK / "release.tar"
        subprocess.run(["git", "archive", "-o", archive, RELEASE], cwd=REPOSITORY, check=True)
        shutil.unpack_archive(archive, directory)
        for package in ("configs", "migrations"):  # as in its wheel
            (directory / package).rename(directory / "curator" / package)
    return directory


# Prepares a workspace whose probe has encoded the whole pool, and prints the CPU time of its second round.
_CACHED_ROUND_SCRIPT = """
import csv, sys, time
from pathlib import Path
import threadpoolctl, torch
from curator import Workspace

root, pool, truth_path, train, test, checkpoint, *caches = map(Path, sys.argv[1:])
truth = {row["trial"]: row["label"] for row in csv.DictReader(truth_path.open())}
if not root.exists():
    workspace = Workspace.init(root)
    workspace.add(train, "train")
    workspace.add(pool)
    workspace.import_model(checkpoint)
workspace = Workspace(root)
for shard in (shard for cache in caches for shard in cache.glob("*/[0-9]*-*/")):
    (link := root / "cache" / shard.parent.name / shard.name).parent.mkdir(parents=True, exist_ok=True)
    if not link.exists():  # copies of one template share its shards
        link.symlink_to(shard.resolve())

def label_trials(trials):
    (root / "answers.csv").write_text("trial,label\\n" + "".join(f"{trial},{truth[trial]}\\n" for trial in trials))
    workspace.label(root / "answers.csv")

label_trials(list(truth)[:100])
workspace.retrain(adopt=True)
workspace.score("pool")
workspace.select(100, heatmaps=False)
label_trials(entry.trial for entry in workspace.queue())
torch.set_num_threads(1)
with threadpoolctl.threadpool_limits(1):
    start_time = time.process_time()
    workspace.retrain(adopt=True)
    workspace.select(100, heatmaps=False)
    print(time.process_time() - start_time)
workspace.add(test, "test")
"""


def measure_cached_round(source: Path, root: Path, caches: list[Path]) -> float:
    data = FIELD / "pool.csv", FIELD / "pool_truth.csv", LA_TRAIN, LA_DEV, CHECKPOINT
    output = measure_python("-c", _CACHED_ROUND_SCRIPT, root, *data, *caches, cwd=source).output
    return float(output.splitlines()[-1])


def benchmark_beside_release() -> None:
    """Time `retrain` and `select` on cached features, then start-up. Features of the earlier benchmarks are reused."""
    root, release_root = copy_field_template("speed-cached").root, WORK / "speed-release"
    shutil.rmtree(release_root, ignore_errors=True)
    release, caches = unpack_release(), [WORK / name / "cache" for name in ("speed-two-rounds", "speed-large-round")]
    seconds = measure_cached_round(REPOSITORY, root, caches)
    release_seconds = measure_cached_round(release, release_root, [root / "cache"])
    trials = [row.trial for row in read_keys(LA_DEV)[:START_REPEATS]]  # not cached, so that the encoder loads
    for command in ("score", "explain"):
        costs = [
            [
                measure_python("-m", "curator", "-C", workspace_root, command, trial, cwd=source).seconds
                for source, workspace_root in ((REPOSITORY, root), (release, release_root))
            ]
            for trial in trials
        ]
        current, released = np.median(costs, axis=0)
        result = f"{current:.1f} s, {current / released:.2f} of the release"
        print_target(f"`{command}` on one clip", result, "0.33", f"release {released:.1f} s")
    result = f"{seconds:.1f} CPU s, {release_seconds / seconds:.1f} times as fast"
    print_target("Cached `retrain` and `select`", result, "3", f"release {release_seconds:.1f} CPU s")


if __name__ == "__main__":
    if sys.flags.dont_write_bytecode:
        sys.exit("Unset PYTHONDONTWRITEBYTECODE: each command would compile its modules again.")
    run_benchmarks(
        [benchmark_calls, benchmark_two_rounds, benchmark_large_round, benchmark_beside_release],
        header="| Job | Result | Target | Details |\n|---|---|---|---|",
    )
