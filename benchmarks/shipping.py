"""The trade-off between error and cost, after five rounds of 100 labels from a simulated annotator.

python -m benchmarks.shipping [calls] [field] [wild] [lcnn]
"""

import runpy
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import soundfile
import torch

from benchmarks import rare_spoofs
from benchmarks.data import CHECKPOINT, SHARED, copy_corpus_workspace, label_round, print_table, simulate_cold_cache
from benchmarks.timing import measure_python, measure_seconds, run_benchmarks
from curator import Detector, Workspace, load_model, read_audio
from curator.audio.inspection import read_segments
from curator.config import read_preset
from curator.types import SAMPLE_RATE, Floats

ROUNDS, BUDGET = 5, 100
QUICK_STEPS = 1000
TIMED_CLIPS = 100


def run_round(workspace: Workspace, corpus: Path) -> None:
    workspace.select(BUDGET, heatmaps=False)
    label_round(workspace, corpus)
    workspace.retrain()


def format_eers(workspace: Workspace, model: str | None = None) -> list[str]:
    return [f"{100 * workspace.evaluate(name, model=model).eer:.1f} %" for name in ("test", "la")]


def measure_milliseconds(scorers: Sequence[Callable[[Floats], object]], waves: Sequence[Floats]) -> Floats:
    """Return each scorer's mean CPU time per clip. Calls are interleaved, so that all see the same load."""
    cpu_seconds = np.zeros(len(scorers))
    for wave in waves:
        for column, score in enumerate(scorers):
            start_time = time.process_time()
            score(wave)
            cpu_seconds[column] += time.process_time() - start_time
    return 1000 * cpu_seconds / len(waves)


def measure_costs(workspace: Workspace, name: str, corpus: Path) -> list[str]:
    """Measure single-threaded scoring in curator and as an ONNX file, relative to the baseline LCNN."""
    clips = pd.read_csv(corpus / "test.csv").set_index("trial").path[:TIMED_CLIPS]
    waves = [read_audio(str(corpus / path)) for path in clips]
    model = load_model(workspace.export_model(name, workspace.root / "shipped.safetensors"))
    model.prepare(workspace.root / "cache" / model.fingerprint)
    graph, options = workspace.export_model(name, workspace.root / "shipped.onnx"), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options)
    reference = runpy.run_path(str(SHARED / "bench" / "baseline.py"))
    network = reference["Countermeasure"](CHECKPOINT).eval().requires_grad_(False)
    onnx_scores = []
    torch.set_num_threads(1)
    baseline, *model_times = measure_milliseconds(
        [
            lambda wave: network(reference["log_power"](torch.from_numpy(wave)[None])),
            lambda wave: model.infer([wave]),
            lambda wave: onnx_scores.append(session.run(["score"], {"wave": wave[None]})[0].item()),
        ],
        waves,
    )
    scores = workspace.score("test", model=name).table.set_index("filename")["cm-score"][clips.index]
    return [
        *(f"{milliseconds / baseline:.2f} ({milliseconds:.1f} ms)" for milliseconds in model_times),
        f"{graph.stat().st_size / 1e6:.1f} MB",
        f"{(scores - onnx_scores).abs().max():.4f}",
    ]


def print_trade_off(corpus: Path) -> None:
    workspace = copy_corpus_workspace(corpus.name, f"shipping-{corpus.name}")
    names = [workspace.status().model]
    with simulate_cold_cache():
        for _ in range(ROUNDS):
            run_round(workspace, corpus)
    names.append(workspace.status().model)
    for name, steps in (("quick", QUICK_STEPS), ("small", None)):
        print(f"{name}: {workspace.using(training={'compress_steps': steps}).compress_model(name).seconds:.0f} s")
        names.append(name)
    header = [corpus.name, "Test", "LA dev + eval", "Cost in curator", "As ONNX", "File", "Largest gap"]
    print_table(
        header,
        [[name, *format_eers(workspace, name), *measure_costs(workspace, name, corpus)] for name in names if name],
    )


def print_predict_time(model_path: Path, calls: Sequence[Path]) -> None:
    """Compare `predict`, start-up included, with the baseline on ready-cut segments, whose start-up is excluded."""
    with tempfile.TemporaryDirectory() as directory:
        segment_paths = []
        for _, wave in (segment for call in calls for segment in read_segments(str(call))):
            segment_paths.append(f"{directory}/{len(segment_paths)}.flac")
            soundfile.write(segment_paths[-1], wave, SAMPLE_RATE)
        reference = runpy.run_path(str(SHARED / "bench" / "baseline.py"))
        score_paths = partial(reference["score"], reference["Countermeasure"](CHECKPOINT).eval())
        score_paths(segment_paths[:1])
        start_cpu_time = time.process_time()
        seconds = measure_seconds(partial(score_paths, segment_paths))
        rows = [["Baseline", str(len(calls)), f"{seconds:.1f} s", f"{time.process_time() - start_cpu_time:.1f} s", ""]]
        for paths in (calls, calls[: len(calls) // 10]):
            cost = measure_python("-m", "curator", "predict", model_path, *paths, "-o", f"{directory}/out.tsv")
            times = f"{cost.seconds:.1f} s", f"{cost.cpu_seconds:.1f} s"
            rows.append(["predict", str(len(paths)), *times, f"{cost.megabytes:.0f} MB"])
    print_table(["Job", "Calls", "Wall time", "CPU time", "Peak memory"], rows)


def print_predict_agreement(workspace: Workspace, name: str, model_path: Path) -> None:
    expected = workspace.score("test", model=name, by_recording=True).table
    scores = [prediction.score for prediction in Detector(model_path).predict(list(expected.path))]
    print(f"predict is within {(expected['cm-score'] - scores).abs().max():.4f} of score on {len(scores)} calls")


def print_call_results(workspace: Workspace, names: Sequence[str]) -> None:
    rows = []
    for name, windows in product(names, (False, True)):
        result = workspace.evaluate(model=name, by_recording=True, windows=windows)
        point = result.at_model_threshold
        assert point
        rates = result.eer, point.real_rejected, point.spoofs_accepted
        rows.append([name, "yes" if windows else "no", *(f"{100 * rate:.1f} %" for rate in rates)])
    print_table(["Model", "Windows", "Call EER", "Bona fide rejected", "Spoofs accepted"], rows)


def benchmark_calls() -> None:
    workspace = rare_spoofs.run_rounds("calls", "shipping", 0)
    print_call_results(workspace, [workspace.compress_model("small").parent, "small"])
    model_path = workspace.export_model("small", workspace.root / "small.onnx")
    print_predict_agreement(workspace, "small", model_path)
    print_predict_time(model_path, sorted((SHARED / "data" / "calls" / "audio").iterdir()))


def benchmark_field() -> None:
    print_trade_off(SHARED / "data" / "field")


def benchmark_wild() -> None:
    print_trade_off(SHARED / "data" / "wild")


def benchmark_lcnn() -> None:
    corpus = SHARED / "data" / "field"
    workspace = copy_corpus_workspace("field", "shipping-lcnn").using(**read_preset("lcnn").model_dump())
    rows = [["0", *format_eers(workspace)]]
    for round_number in range(1, ROUNDS + 1):
        run_round(workspace, corpus)
        rows.append([str(round_number * BUDGET), *format_eers(workspace)])
    print_table(["Labels", "Test", "LA dev + eval"], rows)


if __name__ == "__main__":
    run_benchmarks([benchmark_calls, benchmark_field, benchmark_wild, benchmark_lcnn])
