"""Timing calls and commands."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from curator import Workspace


class ProcessCost(NamedTuple):
    seconds: float
    megabytes: float
    """Peak resident memory."""
    output: str
    cpu_seconds: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.0f} CPU s), {self.megabytes:,.0f} MB"


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def measure_interleaved(*jobs: Callable[[], object], repeats: int = 3) -> list[float]:
    """Return each job's minimum CPU time. Runs are interleaved, so that load and warm-up affect all jobs equally."""
    times = [[measure_cpu_seconds(job) for job in jobs] for _ in range(repeats)]
    return [min(job_times) for job_times in zip(*times, strict=True)]


def measure_python(*arguments: object, cwd: Path | None = None) -> ProcessCost:
    # A child inherits its parent's peak memory, so measure from a small intermediate process.
    process = subprocess.run(
        [sys.executable, "-c", _MEASURE_SCRIPT, *map(str, arguments)], stdout=subprocess.PIPE, check=True, cwd=cwd
    )
    *output, elapsed, kilobytes, cpu = process.stdout.decode().splitlines()
    return ProcessCost(float(elapsed), int(kilobytes) / 1024, "\n".join(output), float(cpu))


_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - started, usage.ru_maxrss, usage.ru_utime + usage.ru_stime, sep="\\n")
"""


def measure_command(workspace: Workspace, *arguments: object) -> ProcessCost:
    return measure_python("-m", "curator", "-C", workspace.root, *arguments)


def run_benchmarks(benchmarks: Sequence[Callable[[], None]], header: str = "") -> None:
    """Run the functions named on the command line (without their `benchmark_` prefix), or all of them."""
    print(f"{len(os.sched_getaffinity(0))} cores\n\n{header}", flush=True)
    by_name = {benchmark.__name__.removeprefix("benchmark_"): benchmark for benchmark in benchmarks}
    for name in sys.argv[1:] or by_name:
        by_name[name]()
