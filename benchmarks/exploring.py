"""Detection of near-duplicates, new generators and similar clips. `copies` needs the ffmpeg program.

python -m benchmarks.exploring [copies] [drift] [similar]
"""

import subprocess
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.data import SHARED, create_corpus_workspace, open_corpus_workspace, print_table
from benchmarks.timing import run_benchmarks
from curator import Workspace
from curator.analysis.novel_clusters import find_novel_clusters
from curator.analysis.similarity import FeatureGroups, SimilaritySpace
from curator.analysis.similarity_features import get_feature_extractors, load_feature_groups
from curator.audio.encode import encode_audio
from curator.audio.trials import read_trial
from curator.demo.vocoders import VOCODERS
from curator.inference import stored_models
from curator.inference.outputs import CachedFeatures, TrialKeys
from curator.labels.splits import sample_trials
from curator.trials.leakage import find_matching_references
from curator.types import Trial

COPIED_CLIP_COUNT = 30  # Test clips that are copied with each treatment.
BATCH_SIZE = 1000  # Trials in a drift batch.
REFERENCE_SIZE = 1500  # Trials in its reference.
INJECTED_COUNT = 20  # Batch trials from the generator that the reference lacks: 2 % of the batch.
NULL_BATCH_COUNT = 10  # Batches with no new generator, to count false alarms.
MATCH_COUNT = 20  # Nearest neighbours of each query.
TREATMENTS = {
    "quiet.wav": "-af volume=0.05 -ar 44100",
    "telephone.wav": "-af highpass=300,lowpass=3400 -ar 8000 -c:a pcm_mulaw",
    "gsm.wav": "-ar 8000 -c:a libgsm_ms",
    "32k.mp3": "-b:a 32k",
    "8k.mp3": "-ar 8000 -b:a 8k",
    "16k.m4a": "-b:a 16k",
    "12k.opus": "-b:a 12k",
    "6k.opus": "-b:a 6k -application voip",
    "one-second.mp3": "-ss 0.37 -t 1 -b:a 32k",
}


def list_set_trials(workspace: Workspace, *names: str) -> list[Trial]:
    with workspace._context.db.read() as tx:
        trials = workspace._context.catalog.list_with_role(tx, "pool", "dev", "test")
    return [trial for trial in trials if trial.set in names]


def write_copies(trials: list[Trial], directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    for trial in trials:
        wave, command = read_trial(trial), ["ffmpeg", "-v", "error", "-y", "-i", "-"]
        for treatment, options in TREATMENTS.items():
            command += [*options.split(), directory / f"{trial.name}_{treatment}"]
        subprocess.run(command, input=encode_audio(wave), check=True)
        for name, vocoder in VOCODERS.items():
            vocoded = vocoder(torch.from_numpy(wave), np.random.default_rng(0)).numpy()
            (directory / f"{trial.name}_vocoded-{name}.flac").write_bytes(encode_audio(vocoded))


def copies() -> None:
    for corpus in ("field", "wild"):
        workspace = create_corpus_workspace(f"copies-{corpus}", SHARED / "data" / corpus)
        held_out, pool = list_set_trials(workspace, "dev", "test"), list_set_trials(workspace, "pool")
        originals = find_matching_references(workspace._context, pool, held_out)
        pairs = [(trial.name, originals[trial.content_key].name) for trial in pool if trial.content_key in originals]
        print(f"{corpus}: {len(pairs)} of {len(pool):,} pool clips match one of {len(held_out):,}: {pairs}")
        write_copies(sample_trials(list_set_trials(workspace, "test"), COPIED_CLIP_COUNT), workspace.root / "copies")
        workspace.add(workspace.root / "copies", name="copies")
        copied_trials = list_set_trials(workspace, "copies")
        originals = find_matching_references(workspace._context, copied_trials, held_out)
        match_counts = Counter(
            trial.name.partition("_")[2] for trial in copied_trials if trial.content_key in originals
        )
        sizes = Counter(trial.name.partition("_")[2] for trial in copied_trials)
        print_table(
            ["Treatment", "Taken for a copy"], [[name, f"{match_counts[name]} of {n}"] for name, n in sizes.items()]
        )


@cache
def load_pool_features(corpus: str) -> tuple[FeatureGroups, np.ndarray]:
    """Return the default preset's features, and each clip's generator."""
    workspace = open_corpus_workspace(corpus)
    context, pool = workspace._context, list_set_trials(workspace, "pool")
    features = CachedFeatures(
        context,
        get_feature_extractors(context, stored_models.load_stored_model(context)[1]),
        TrialKeys.from_trials(pool),
    )
    truth = pd.read_csv(SHARED / "data" / corpus / "pool_truth.csv", index_col="trial").attack
    truth = truth.replace("world-shift", "world")  # one vocoder, with and without a change of pitch
    return load_feature_groups(features, np.arange(len(pool))), np.array([truth[trial.parent] for trial in pool])


def list_common_generators(generators: np.ndarray) -> list[str]:
    return [name for name, count in sorted(Counter(generators).items()) if name != "-" and count >= INJECTED_COUNT]


def find_batch_clusters(corpus: str, generator: str | None, seed: int) -> list[tuple[int, int]]:
    """Return each cluster's size and its number of trials from `generator`, which the reference lacks."""
    (groups, generators), rng = load_pool_features(corpus), np.random.default_rng(seed)
    injected, others = (
        rng.permutation(np.flatnonzero(mask)) for mask in (generators == generator, generators != generator)
    )
    rows = np.concatenate([injected[:INJECTED_COUNT], others])[: BATCH_SIZE + REFERENCE_SIZE]
    groups, indices = [group[rows] for group in groups], np.arange(len(rows))
    clusters = find_novel_clusters(
        SimilaritySpace(groups).project_features(groups), indices < BATCH_SIZE, indices, np.ones(len(rows), bool)
    )
    return [(len(members), int((generators[rows[members]] == generator).sum())) for members in clusters]


def drift() -> None:
    for corpus in ("field", "wild"):
        names = list_common_generators(load_pool_features(corpus)[1])
        rows = [[name, str(find_batch_clusters(corpus, name, seed))] for seed, name in enumerate(names, 100)]
        print_table([f"Left out of {corpus}", "Clusters (size, from it)"], rows)
        alarms = sum(bool(find_batch_clusters(corpus, None, seed)) for seed in range(200, 200 + NULL_BATCH_COUNT))
        print(f"False alarms: {alarms} of {NULL_BATCH_COUNT} null batches\n")


def similar() -> None:
    for corpus in ("field", "wild"):
        groups, generators = load_pool_features(corpus)
        points, rows = SimilaritySpace([group[:600] for group in groups]).project_features(groups), []
        for name in list_common_generators(generators):
            nearest = np.argsort(-points[generators == name][:INJECTED_COUNT] @ points.T)[:, 1 : MATCH_COUNT + 1]
            rows.append([name, f"{(generators == name).mean():.1%}", f"{(generators[nearest] == name).mean():.0%}"])
        print_table([f"Generator in {corpus}", "Of the pool", f"Of the {MATCH_COUNT} nearest"], rows)


if __name__ == "__main__":
    run_benchmarks([copies, drift, similar])
