"""Commands on 20 and on 2,000 calls, through the CLI and through a `Workspace` in a running process.

python -m benchmarks.commands [cli_20] [python_20] [cli_2000] [python_2000]

The calls are distinct cuts of the call corpus, as two-sided G.711 files. The LCNN is active. On 2,000 calls its outputs
are synthetic and already cached, and the commands that would run the encoder or decode every call again are left out.
"""

import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from benchmarks.data import CHECKPOINT, LA_DEV, LA_TRAIN, SHARED, WORK, create_empty_workspace
from benchmarks.scale import fill_score_cache
from benchmarks.timing import measure_python, run_benchmarks
from curator import Detector, Workspace, read_audio
from curator.manifests.tables import write_table

CALL_RATE, SOURCE_COUNT, SHIFT_SAMPLES = 8000, 40, 331
MAX_FULL_PASS_CALLS = 100


class Command(NamedTuple):
    arguments: str
    """Separated by spaces. Paths are relative to the workspace."""
    call: Callable[[], object]


@cache
def read_source_call(index: int) -> np.ndarray:
    path = sorted((SHARED / "data" / "calls" / "audio").iterdir())[index]
    return np.stack([read_audio(path, channel)[::2] for channel in (0, 1)], 1)  # the corpus has nothing above 4 kHz


def make_calls(count: int) -> Path:
    (directory := WORK / f"calls-{count}").mkdir(parents=True, exist_ok=True)
    for index in range(count):
        if not (path := directory / f"call{index}.wav").exists():
            cut = read_source_call(index % SOURCE_COUNT)[index // SOURCE_COUNT * SHIFT_SAMPLES :]
            soundfile.write(path, cut.clip(-1, 1), CALL_RATE, "ULAW")
    return directory


def iter_commands(workspace: Workspace, call_count: int) -> Iterator[Command]:
    """Each command must have run before the next is requested."""
    root, calls, is_small = workspace.root, make_calls(call_count), call_count <= MAX_FULL_PASS_CALLS
    (root / "calls").symlink_to(calls)
    yield Command("add calls", lambda: workspace.add(root / "calls"))
    if not is_small:
        fill_score_cache(workspace)
    yield Command("score --set pool -o scores.tsv", lambda: workspace.score("pool", output=root / "scores.tsv"))
    yield Command("select --budget 100 --no-heatmaps", lambda: workspace.select(100, heatmaps=False))
    yield Command("queue", workspace.queue)
    trials = [entry.trial for entry in workspace.queue()]
    answers = ((trial, "bonafide" if index % 5 else "spoof") for index, trial in enumerate(trials))
    write_table(root / "answers.csv", ("trial", "label"), answers)
    yield Command("label answers.csv", lambda: workspace.label(root / "answers.csv"))
    rule: dict[str, Any] = {"where": "audio_channel=0", "label": "bonafide", "trusted": True, "confirm": True}
    yield Command("label --where audio_channel=0 --as bonafide --trusted --yes", lambda: workspace.label(**rule))
    yield Command("status", workspace.status)
    yield Command("show call0", lambda: workspace.show("call0"))
    yield Command("score call0 --timeline", lambda: workspace.score(recordings="call0", timeline=True))
    by_recording: dict[str, Any] = {"by_recording": True, "windows": False, "output": root / "calls.csv"}
    yield Command(
        "score --set pool --by-recording --no-windows -o calls.csv", lambda: workspace.score("pool", **by_recording)
    )
    yield Command("evaluate", workspace.evaluate)
    yield Command("prevalence", workspace.prevalence)
    yield Command("report", workspace.report)
    yield Command("export -o curated.csv", lambda: workspace.export(root / "curated.csv"))
    yield Command(f"explain {trials[0]}", lambda: workspace.explain(trials[0]))
    yield Command("model list", lambda: workspace.models(compare=True))
    yield Command("model show", workspace.show_model)
    yield Command("relink calls", lambda: workspace.relink(root / "calls"))
    if is_small:
        yield Command(f"similar {trials[0]}", lambda: workspace.similar(trials[0]))
        yield Command("drift --set pool", lambda: workspace.drift("pool"))
        yield Command("check", workspace.check)
        yield Command("export --format asvspoof -o la", lambda: workspace.export(root / "la", format="asvspoof"))
        yield Command("retrain --adopt --name probe", lambda: workspace.retrain(adopt=True, name="probe"))
        yield Command("model diff lcnn probe", lambda: workspace.diff_models("lcnn", "probe"))
        model = root / "lcnn.safetensors"
        yield Command("model export lcnn -o lcnn.safetensors", lambda: workspace.export_model("lcnn", model))
        yield Command("predict lcnn.safetensors calls", lambda: Detector(model).predict(calls))
    yield Command(
        "forget call1 --yes --no-find-copies", lambda: workspace.forget("call1", confirm=True, find_copies=False)
    )


def print_costs(call_count: int, *, use_cli: bool) -> None:
    workspace = create_empty_workspace(f"commands-{call_count}")
    workspace.add(LA_TRAIN, "train")
    workspace.add(LA_DEV, "test")
    workspace.import_model(CHECKPOINT, name="lcnn")
    print(f"\n| {call_count:,} calls, {'CLI' if use_cli else 'Python'} | CPU time | Peak memory |\n|---|---|---|")
    for command in iter_commands(workspace, call_count):
        if use_cli:
            cost = measure_python("-m", "curator", *command.arguments.split(), cwd=workspace.root)
            print(f"| `{command.arguments}` | {cost.cpu_seconds:.1f} s | {cost.megabytes:,.0f} MB |", flush=True)
        else:
            start_time = time.process_time()
            command.call()
            print(f"| `{command.arguments}` | {time.process_time() - start_time:.1f} s | |", flush=True)


def benchmark_cli_20() -> None:
    print_costs(20, use_cli=True)


def benchmark_python_20() -> None:
    print_costs(20, use_cli=False)


def benchmark_cli_2000() -> None:
    print_costs(2000, use_cli=True)


def benchmark_python_2000() -> None:
    print_costs(2000, use_cli=False)


if __name__ == "__main__":
    run_benchmarks([benchmark_cli_20, benchmark_python_20, benchmark_cli_2000, benchmark_python_2000])
