"""Calls assembled from ASVspoof 2019 LA clips, scored by the released LCNN: `python -m benchmarks.calls`.

Half of the calls are real, and in each of the others one sentence is spoofed. Every pair of the two is compared.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from benchmarks.data import CHECKPOINT, LA
from curator import Workspace, read_audio
from curator.manifests.labels import read_keys
from curator.types import SAMPLE_RATE, Floats

CALLS_BY_SECONDS = {10: 60, 60: 30, 600: 15}
GAP_SAMPLES = SAMPLE_RATE // 2
NOISE_LEVEL = 1e-3  # -60 dB


def read_clips() -> dict[str, list[Floats]]:
    rows = [row for protocol in sorted(LA.glob("*.txt")) for row in read_keys(protocol)]
    return {
        label: [read_audio(str(LA / "flac" / f"{row.trial}.flac")) for row in rows if row.label == label]
        for label in ("bonafide", "spoof")
    }


def assemble_call(
    clips: dict[str, list[Floats]], seconds: int, gap: str, spoofed: bool, rng: np.random.Generator
) -> Floats:
    """Sentences in random order until the call is long enough. None repeats before all have been used."""
    sentences = [clips["spoof"][rng.integers(len(clips["spoof"]))]] if spoofed else []
    unused: list[int] = []
    while sum(map(len, sentences)) < seconds * SAMPLE_RATE:
        unused = unused or rng.permutation(len(clips["bonafide"])).tolist()
        sentences.append(clips["bonafide"][unused.pop()])
    pause = {
        "none": np.zeros(0),
        "silence": np.zeros(GAP_SAMPLES),
        "noise": NOISE_LEVEL * rng.standard_normal(GAP_SAMPLES),
    }[gap]
    return np.concatenate([part for index in rng.permutation(len(sentences)) for part in (pause, sentences[index])][1:])


def measure_call_scores(gap: str, seed: int) -> pd.DataFrame:
    clips, rng, rows = read_clips(), np.random.default_rng(seed), []
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace.init(Path(directory) / "workspace", "probe-offline")
        workspace.import_model(CHECKPOINT)
        for seconds, count in CALLS_BY_SECONDS.items():
            calls = Path(directory) / f"{seconds}s"
            calls.mkdir()
            for number in range(2 * count):
                wave = assemble_call(clips, seconds, gap, number >= count, rng)
                soundfile.write(calls / f"{number:03}.wav", wave, SAMPLE_RATE)
            workspace.add(calls, name=calls.name)
            segments = workspace.score(calls.name, timeline=True).table.groupby("recording")["cm-score"]
            pooled = workspace.score(calls.name, by_recording=True).table["cm-score"]
            for rule, scores in {"recording score": pooled, "minimum": segments.min()}.items():
                real, spoofed = np.split(scores.to_numpy(), 2)
                rows.append(
                    {
                        "seconds": seconds,
                        "rule": rule,
                        "pairs right": (real[:, None] > spoofed).mean(),
                        "real rejected": (real <= 0).mean(),
                        "spoofed accepted": (spoofed > 0).mean(),
                        "median real": np.median(real),
                        "median spoofed": np.median(spoofed),
                    }
                )
    return pd.DataFrame(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    seed = parser.parse_args().seed
    for gap in ("none", "noise", "silence"):
        print(f"Between sentences: {gap}", measure_call_scores(gap, seed).round(3).to_string(index=False), sep="\n")
