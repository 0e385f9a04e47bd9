"""Audio jobs with default settings, compared with reference implementations on the same files.

python -m benchmarks.speed [scoring] [scoring_on_all_cores] [explaining] [probe_heatmaps] [training] [encoders]
"""

import hashlib
import runpy
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import soundfile
import torch
import transformers

from benchmarks.data import CHECKPOINT, FIELD, LA, LA_TRAIN, SHARED, WORK, create_empty_workspace, print_table
from benchmarks.timing import (
    measure_cpu_seconds,
    measure_interleaved,
    measure_python,
    measure_seconds,
    run_benchmarks,
)
from curator import Workspace, load_model, read_audio
from curator.config import ExplainConfig
from curator.explain.values import explain_wave
from curator.manifests.labels import read_keys
from curator.manifests.tables import write_table
from curator.models.base import Countermeasure
from curator.models.extractors import encoder_layers
from curator.models.extractors.encoder import SpeechEncoder
from curator.models.hardware import has_fast_bfloat16
from curator.models.onnx_runtime import OnnxGraphBuilder, OnnxSession
from curator.types import SAMPLE_RATE, Floats

BASELINE = SHARED / "bench" / "baseline.py"
LA_CLIPS = sorted((LA / "flac").iterdir())
REFERENCE_STEPS = 64


@cache
def load_speech() -> np.ndarray:
    return np.concatenate([soundfile.read(path, dtype="int16")[0] for path in LA_CLIPS])


def make_clips(count: int, min_seconds: float = 1.0, max_seconds: float = 6.0) -> list[Path]:
    """Write distinct FLAC files of random lengths, cut from the LA clips, in one directory per label."""
    rng = np.random.default_rng(count)
    lengths = (SAMPLE_RATE * rng.uniform(min_seconds, max_seconds, count)).astype(int)
    starts = rng.integers(len(load_speech()) - lengths)
    digest = hashlib.sha256(b"".join(array.tobytes() for array in (load_speech(), starts, lengths))).hexdigest()[:16]
    paths = [WORK / f"clips-{digest}" / ("spoof", "bonafide")[index % 2] / f"{index}.flac" for index in range(count)]
    for path, start, length in zip(paths, starts, lengths, strict=True):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, load_speech()[start : start + length], SAMPLE_RATE)
    return paths


@cache
def load_baseline() -> SimpleNamespace:
    return SimpleNamespace(**runpy.run_path(str(BASELINE)))


def create_single_core_workspace(preset: str = "probe") -> Workspace:
    torch.set_num_threads(1)
    return create_empty_workspace("speed", preset).using(compute={"workers": 1, "device": "cpu"})


def import_model(workspace: Workspace, source: Path = CHECKPOINT) -> Countermeasure:
    return load_model(workspace._context.get_model_path(workspace.import_model(source).name))


def iter_precisions() -> Iterator[str]:
    """Yield once with this CPU's bfloat16 support, if any, and once with that support disabled."""
    if has_fast_bfloat16(torch.device("cpu")):
        yield "bfloat16"
    with mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", lambda: False):
        yield "float32"


def score_without_cache(workspace: Workspace) -> None:
    for shard in (workspace.root / "cache").glob("*/*/"):
        shutil.rmtree(shard)
    workspace.score()


def print_ratios(rows: list[tuple[str, float, float]]) -> None:
    """Each row is (job, reference seconds, curator seconds)."""
    cells = [
        [job, *(f"{1000 * seconds:,.1f} ms" for seconds in durations), f"{durations[0] / durations[1]:.1f}"]
        for job, *durations in rows
    ]
    print_table(["Job", "Reference", "curator", "Ratio"], cells)


def benchmark_scoring() -> None:
    paths, workspace, reference = (
        make_clips(400),
        create_single_core_workspace(),
        load_baseline().Countermeasure(CHECKPOINT).eval(),
    )
    workspace.import_model(CHECKPOINT)
    workspace.add(paths[0].parents[1])
    reference_seconds, curator_seconds = measure_interleaved(
        lambda: load_baseline().score(reference, paths), lambda: score_without_cache(workspace), repeats=2
    )
    print_ratios([("Scoring", reference_seconds / len(paths), curator_seconds / len(paths))])


def benchmark_scoring_on_all_cores() -> None:
    """Measures wall time, so it needs an idle machine."""
    paths, workspace = make_clips(1000), create_empty_workspace("speed")
    workspace.import_model(CHECKPOINT)
    workspace.add(paths[0].parents[1])
    curator_seconds = min(measure_seconds(lambda: score_without_cache(workspace)) for _ in range(2)) / len(paths)
    print_ratios(
        [
            (
                "Scoring",
                1 / float(measure_python(BASELINE, "score", CHECKPOINT, *paths).output.split()[0]),
                curator_seconds,
            )
        ]
    )


def print_fidelity(model: Countermeasure, waves: list[Floats], references: list[Floats]) -> float:
    """Print the attributions' agreement with `references`, and return the CPU seconds per clip."""
    explanations: list = []
    explain_wave(model, waves[0][:SAMPLE_RATE], ExplainConfig())
    elapsed = measure_cpu_seconds(
        lambda: explanations.extend(explain_wave(model, wave, ExplainConfig()) for wave in waves)
    )
    correlations = [
        np.corrcoef(result.values.ravel(), expected.ravel())[0, 1]
        for result, expected in zip(explanations, references, strict=True)
    ]
    print(
        f"Correlation with {REFERENCE_STEPS} steps: median {np.median(correlations):.3f}, "
        f"lowest {min(correlations):.3f}."
    )
    print(f"Sum error: median {np.median([result.sum_error for result in explanations]):.1%}.")
    return elapsed / len(waves)


def compute_reference_attributions(model: Countermeasure, waves: list[Floats]) -> list[Floats]:
    return [explain_wave(model, wave, ExplainConfig(steps=REFERENCE_STEPS)).values for wave in waves]


def benchmark_explaining() -> None:
    paths, model, reference = (
        LA_CLIPS[::32],
        import_model(create_single_core_workspace()),
        load_baseline().Countermeasure(CHECKPOINT).eval(),
    )
    waves = list(map(read_audio, paths))
    references = compute_reference_attributions(model, waves)
    load_baseline().explain(reference, make_clips(1, 1, 1))
    reference_seconds = measure_cpu_seconds(lambda: load_baseline().explain(reference, paths)) / len(paths)
    print_ratios(
        [
            (f"SHAP, {precision}", reference_seconds, print_fidelity(model, waves, references))
            for precision in iter_precisions()
        ]
    )


def activate_probe(workspace: Workspace) -> Countermeasure:
    """Activate a default probe, fitted on the field corpus's dev clips as its pool."""
    keys = read_keys(FIELD / "dev.csv")
    write_table(
        WORK / "pool.csv", ("trial", "path"), ((row.trial, FIELD / "audio" / f"{row.trial}.opus") for row in keys)
    )
    write_table(WORK / "labels.csv", ("trial", "label"), ((row.trial, row.label) for row in keys[:100]))
    workspace.add(LA_TRAIN, "train")
    workspace.add(WORK / "pool.csv")
    workspace.import_model(CHECKPOINT)
    workspace.label(WORK / "labels.csv")
    return load_model(
        workspace._context.get_model_path(workspace.using(probe={"augment": False}).retrain(adopt=True).model)
    )


def benchmark_probe_heatmaps() -> None:
    model, rows = activate_probe(create_single_core_workspace()), read_keys(FIELD / "test.csv")[::260]
    waves = [read_audio(FIELD / "audio" / f"{row.trial}.opus") for row in rows]
    references = compute_reference_attributions(model, waves)
    for precision in iter_precisions():
        print(f"A probe's heatmap, {precision}: {1000 * print_fidelity(model, waves, references):.0f} ms.\n")


def benchmark_training() -> None:
    paths, workspace, epochs, rows = make_clips(96, 4, 4), create_single_core_workspace("lcnn"), 3, []
    workspace.add(paths[0].parents[1], "train")
    workspace.add(make_clips(4, 1, 1)[0].parents[1], "dev")  # so that no training clip is held out
    reference = load_baseline().Countermeasure(CHECKPOINT)
    load_baseline().train(reference, paths[:2])
    reference_seconds = measure_cpu_seconds(lambda: load_baseline().train(reference, paths)) / len(paths)
    workspace.using(training={"epochs": 1}).train()
    for seed, precision in enumerate(iter_precisions(), 1):
        curator_seconds = measure_cpu_seconds(lambda: workspace.using(training={"epochs": epochs}).train(seed=seed))
        rows.append((f"Training, {precision}", reference_seconds, curator_seconds / len(paths) / epochs))
    print_ratios(rows)


def quantize_to_int8(layer: encoder_layers.FrozenLinear) -> OnnxSession:
    """Return `layer` under ONNX Runtime's dynamic quantisation, with a scale for each output."""
    graph, scale = OnnxGraphBuilder(), layer.weight.abs().amax(1) / 127
    weight = (layer.weight.T / scale).round().to(torch.int8)
    rows = graph.add_input("rows", ["frames", len(weight)])
    product = graph.DynamicQuantizeMatMul(rows, weight, scale, "", layer.bias, domain="com.microsoft")
    return OnnxSession(graph.serialize(product))


def benchmark_encoders() -> None:
    torch.set_num_threads(1)
    waves = list(map(read_audio, LA_CLIPS[::64]))
    whisper = SpeechEncoder("openai/whisper-base", 2)
    front_end = transformers.AutoFeatureExtractor.from_pretrained(whisper.name)
    padded = transformers.AutoModel.from_pretrained(whisper.name, encoder_layers=2).encoder
    unpadded, wav2vec = whisper.make_exportable(), SpeechEncoder("facebook/wav2vec2-base-960h", 4)
    plain = transformers.AutoModel.from_pretrained(wav2vec.name, num_hidden_layers=4)
    pairs = {
        "Whisper": (lambda wave: padded(**front_end(wave, sampling_rate=SAMPLE_RATE, return_tensors="pt")), whisper),
        "Whisper, unpadded": (lambda wave: unpadded.infer([wave]), whisper),
        "wav2vec 2.0": (lambda wave: plain(torch.from_numpy(wave)[None]), wav2vec),
    }
    rows = []
    for name, (reference, encoder) in pairs.items():
        with torch.inference_mode():
            reference_seconds, elapsed = measure_interleaved(
                lambda: list(map(reference, waves)), lambda: encoder.infer(waves)
            )
        rows.append((name, reference_seconds / len(waves), elapsed / len(waves)))
    for encoder, (name, reference_seconds, _) in zip((whisper, wav2vec), rows[1:], strict=True):
        exact = encoder.infer(waves)["transformer"]
        for layer in encoder._get_network().modules():
            if isinstance(layer, encoder_layers.FrozenLinear):
                layer._session = quantize_to_int8(layer)
        error = np.abs(encoder.infer(waves)["transformer"] - exact).mean() / exact.std(0, ddof=1).mean()
        print(f"{name}: int8 moves a feature by {error:.1%} of its spread between clips.")
        rows.append(
            (f"{name}, int8", reference_seconds, measure_interleaved(lambda: encoder.infer(waves))[0] / len(waves))
        )
    print_ratios(rows)


if __name__ == "__main__":
    run_benchmarks(
        [
            benchmark_scoring,
            benchmark_scoring_on_all_cores,
            benchmark_explaining,
            benchmark_probe_heatmaps,
            benchmark_training,
            benchmark_encoders,
        ]
    )
