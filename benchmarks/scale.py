"""Large pools. The trials are spans of real recordings; their cached outputs are synthetic, at the LCNN's sizes.

python -m benchmarks.scale [arrays] [workspaces]
"""

import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.data import CHECKPOINT, FIELD, LA_TRAIN, WORK, create_empty_workspace, print_table
from benchmarks.speed import make_clips
from benchmarks.timing import measure_command, measure_python, measure_seconds, run_benchmarks
from curator import Workspace
from curator.audio.inspection import inspect_recording
from curator.inference import stored_models
from curator.inference.pool import PoolIndex
from curator.manifests.entries import ManifestOptions, read_manifest
from curator.manifests.tables import write_table
from curator.parallel.threads import map_in_threads
from curator.store.arrays import ArrayCache

SHARD_ROWS = 4096


def make_outputs(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return scores, and 96-d embeddings in 50 clusters."""
    centres = np.random.default_rng(0).standard_normal((50, 96), np.float32)
    embeddings = centres[rng.integers(50, size=count)] + rng.standard_normal((count, 96), np.float32)
    return 3 * embeddings[:, 0], embeddings


def benchmark_arrays() -> None:
    scores, embeddings = make_outputs(100_000, np.random.default_rng(0))
    np.savez(WORK / "arrays.npz", scores=scores, embeddings=embeddings)
    names = ("scikit-activeml", "frontier", "badge", "herding")
    costs = {name: measure_python("-m", "benchmarks.badge_rival", WORK / "arrays.npz", name) for name in names}
    reference_seconds = float(costs[names[0]].output)
    rows = [
        [n, f"{float(c.output):.2f} s", f"{reference_seconds / float(c.output):.0f}", f"{c.megabytes:,.0f} MB"]
        for n, c in costs.items()
    ]
    print_table(["500 from 100,000 x 96", "Time", "Ratio", "Peak memory"], rows)


def fill_score_cache(workspace: Workspace) -> None:
    context, rng = workspace._context, np.random.default_rng(0)
    model, keys = stored_models.load_stored_model(context)[1], rng.permutation(PoolIndex.read(context).trial_keys.keys)
    cache = ArrayCache(context.get_cache_directory(model.fingerprint))
    width = model.infer([np.zeros(16_000, np.float32)])["layers"].shape[1]
    layers = (make_outputs(SHARD_ROWS, rng)[1] @ rng.standard_normal((96, width))).astype(np.float16)
    for start in range(0, len(keys), SHARD_ROWS):
        shard_keys = keys[start : start + SHARD_ROWS]
        scores, embeddings = make_outputs(len(shard_keys), rng)
        logits = np.stack([-scores, scores], 1) / 2
        cache.append_shard(shard_keys, {"logits": logits, "embedding": embeddings, "layers": layers[: len(shard_keys)]})


def measure_audio_reading(table: Path) -> float:
    """Time the audio processing of `add`: inspecting each file, and detecting the speech in each of its spans."""
    spans = defaultdict(list)
    for entry in read_manifest(str(table), ManifestOptions()).entries:
        spans[entry.span.location].append(entry.span[2:])

    def read_spans() -> None:
        for recording, file_spans in zip(map_in_threads(inspect_recording, spans, 0), spans.values(), strict=True):
            for span in file_spans:
                recording.find_segments(*span)

    return measure_seconds(read_spans)


def benchmark_workspaces() -> None:
    files, columns = make_clips(1000, 4, 4), {}
    for count in (100_000, 1_000_000):
        workspace, table = create_empty_workspace("scale"), WORK / "spans.csv"
        spans = ((f"t{row}", files[row % 1000], row // 1000 / 1000, 3) for row in range(count))
        write_table(table, ("trial", "path", "start", "end"), spans)
        costs: dict[str, object] = {"`add`": measure_command(workspace, "add", table)}
        costs["Reading its audio and finding speech, alone"] = f"{measure_audio_reading(table):.2f} s"
        workspace.add(LA_TRAIN, "train")
        workspace.add(FIELD / "dev.csv", "dev")
        workspace.import_model(CHECKPOINT)
        fill_score_cache(workspace)
        costs["`select --budget 500 --no-heatmaps`"] = measure_command(
            workspace, "select", "--budget", 500, "--no-heatmaps"
        )
        costs["`Workspace.select`"] = f"{measure_seconds(lambda: workspace.select(500, heatmaps=False)):.2f} s"
        for command in ("--help", "status", "queue"):
            costs[f"`{command}`"] = sorted(measure_command(workspace, command) for _ in range(5))[2]
        costs["`report`"] = measure_command(workspace, "report")
        columns[f"{count:,} trials"] = costs
    print_table(["", *columns], [[name, *(str(column[name]) for column in columns.values())] for name in costs])
    shutil.rmtree(workspace.root / "cache")  # 5 GB


if __name__ == "__main__":
    run_benchmarks([benchmark_arrays, benchmark_workspaces])
