"""Partial spoofs: 0.7 s of a spoof inside a real sentence, against the same sentences with a real insert.

    python -m benchmarks.partial_spoofs [--tune] [--seed N] [--calls MODEL... | --field]

The model is the released LCNN, with the ASVspoof 2019 LA train clips as its train set. The reported sentences and
inserts are the LA dev and eval clips, whose speakers are new, as are eval's attacks. `--tune` uses the train clips
alone, with half of their speakers as the train set and the others as sentences, and then the reverse.

`--calls` measures exported models on callers' turns from the call corpus's test calls or, with `--tune`, its pool.
`python -m benchmarks.shipping calls` trains such models.

`--field` measures the probe after five rounds of 100 labels, on the field corpus's test clips or, with `--tune`, dev.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from benchmarks import rare_spoofs
from benchmarks.data import CHECKPOINT, FIELD, LA, LA_DEV, LA_EVAL, LA_TRAIN, SHARED, print_table
from curator import Detector, Workspace, read_audio
from curator.audio.inspection import read_segments
from curator.audio.speech import compute_frame_levels
from curator.metrics.detection import compute_eer
from curator.types import SAMPLE_RATE, Floats

INSERT_SAMPLES = round(0.7 * SAMPLE_RATE)
FRAME_SAMPLES = FADE_SAMPLES = SAMPLE_RATE // 100
INSERTS_PER_SENTENCE = 2
MAX_REGION_SECONDS = 1.5
CALLS, CALLER_CHANNEL = SHARED / "data" / "calls", 1
MAX_REAL_CALLS, MAX_FIELD_SENTENCES = 100, 120
MIN_DONOR_SECONDS = 1.0


def read_clip_table(*protocols: Path) -> pd.DataFrame:
    names = ["speaker", "trial", "unused", "attack", "label"]
    table = pd.concat(pd.read_csv(protocol, sep=" ", names=names) for protocol in protocols)
    return table.assign(path=[str(LA / "flac" / f"{trial}.flac") for trial in table.trial]).drop(columns="unused")


def choose_speech_offset(wave: Floats, rng: np.random.Generator) -> int:
    levels = compute_frame_levels(wave, FRAME_SAMPLES)
    counts = np.convolve(levels > levels.max() - 25, np.ones(INSERT_SAMPLES // FRAME_SAMPLES), "valid")
    return FRAME_SAMPLES * int(rng.choice(np.flatnonzero(counts >= 0.9 * counts.max())))


def splice_insert(sentence: Floats, donor: Floats, rng: np.random.Generator) -> tuple[Floats, float]:
    """Replace speech in `sentence` by speech from `donor`, at the same level. Return it and the centre in seconds."""
    start, donor_start = choose_speech_offset(sentence, rng), choose_speech_offset(donor, rng)
    spliced, insert = sentence.copy(), donor[donor_start : donor_start + INSERT_SAMPLES]
    replaced, positions = spliced[start : start + INSERT_SAMPLES], np.arange(INSERT_SAMPLES)
    fade = np.minimum(1, np.minimum(positions, positions[::-1]) / FADE_SAMPLES)
    replaced += fade * (insert * replaced.std() / insert.std() - replaced)
    return spliced.clip(-1, 1), (start + INSERT_SAMPLES / 2) / SAMPLE_RATE


def read_caller_turns(table_name: str) -> dict[str, list[Floats]]:
    """Return by label the longest turn of each real caller, and every synthetic turn that can supply an insert."""
    calls, spans = pd.read_csv(CALLS / table_name), pd.read_csv(CALLS / "spoof_spans.csv")
    real_paths = calls.path[calls.label == "bonafide"][:MAX_REAL_CALLS]
    turns = ([wave for _, wave in read_segments(str(CALLS / path), channel=CALLER_CHANNEL)] for path in real_paths)
    spans = spans[spans.path.isin(calls.path) & (spans.end - spans.start >= MIN_DONOR_SECONDS)]
    return {
        "bonafide": [max(waves, key=len) for waves in turns],
        "spoof": [
            read_audio(str(CALLS / span.path), channel=span.audio_channel, start=span.start, end=span.end)
            for span in spans.itertuples()
        ],
    }


def write_sentences(waves: dict[str, list[Floats]], directory: Path, seed: int) -> pd.DataFrame:
    """Write each real sentence unchanged, with real inserts and with spoofed inserts. Return their truth."""
    rng, rows = np.random.default_rng(seed), []
    directory.mkdir()
    for index, sentence in enumerate(waves["bonafide"]):
        donors = {"bonafide": waves["bonafide"][:index] + waves["bonafide"][index + 1 :], "spoof": waves["spoof"]}
        versions = [("none", sentence, np.nan)] + [
            (label, *splice_insert(sentence, donors[label][rng.integers(len(donors[label]))], rng))
            for label in list(donors) * INSERTS_PER_SENTENCE
        ]
        for label, wave, centre in versions:
            rows.append({"filename": f"s{len(rows)}", "insert": label, "centre": centre})
            soundfile.write(directory / f"{rows[-1]['filename']}.flac", wave, SAMPLE_RATE)
    return pd.DataFrame(rows)


def score_sentences(train: pd.DataFrame, clips: pd.DataFrame, directory: Path, seed: int) -> pd.DataFrame:
    workspace = Workspace.init(directory / "workspace", "probe-offline")
    workspace.add(train, "train")
    workspace.import_model(CHECKPOINT, threshold=0.0)
    waves = {label: list(map(read_audio, group.path)) for label, group in clips.groupby("label")}
    truth = write_sentences(waves, directory / "sentences", seed)
    workspace.add(directory / "sentences", "test")
    return pd.concat(
        workspace.score("test", by_recording=True, windows=windows).table.merge(truth).assign(windows=windows)
        for windows in (False, True)
    )


def predict_sentences(model_path: Path, truth: pd.DataFrame, directory: Path) -> pd.DataFrame:
    """Return the same table as `score_sentences`, with scores relative to the model's threshold."""
    tables = []
    for windows in (False, True):
        detector = Detector(model_path, windows=windows)
        predictions = detector.predict([directory / f"{name}.flac" for name in truth.filename])
        table = pd.DataFrame(map(vars, predictions)).join(truth).dropna(subset="score")
        tables.append(table.assign(windows=windows, **{"cm-score": table.score - detector.threshold}))
    return pd.concat(tables)


def summarize_scores(table: pd.DataFrame) -> list[str]:
    """An insert is located if the most suspect region holds its centre and lasts at most `MAX_REGION_SECONDS`."""
    unchanged, control, spoofed = (table[table["insert"] == label] for label in ("none", "bonafide", "spoof"))
    is_located = spoofed.centre.between(spoofed.start, spoofed.end) & (
        spoofed.end - spoofed.start <= MAX_REGION_SECONDS
    )
    return [
        f"{100 * compute_eer(control['cm-score'].to_numpy(), spoofed['cm-score'].to_numpy()):.1f} %",
        f"{100 * is_located.mean():.0f} %",
        *(f"{(rows['cm-score'] <= 0).sum()} of {len(rows)}" for rows in (spoofed, control, unchanged)),
    ]


def print_summary(title: str, table: pd.DataFrame) -> None:
    print_table(
        [title, "EER", "Located", "Spoofed insert rejected", "Real insert rejected", "Unchanged rejected"],
        [["windows" if windows else "none", *summarize_scores(rows)] for windows, rows in table.groupby("windows")],
    )


def benchmark_sentences(tune: bool, seed: int) -> None:
    train = read_clip_table(LA_TRAIN)
    is_first_half = train.speaker.rank(method="dense") % 2 == 0
    halves = train[is_first_half], train[~is_first_half]
    splits = [halves, halves[::-1]] if tune else [(train, read_clip_table(LA_DEV, LA_EVAL))]
    tables = []
    for split in splits:
        with tempfile.TemporaryDirectory() as directory:
            tables.append(score_sentences(*split, Path(directory), seed))
    print_summary("The released LCNN", pd.concat(tables))


def benchmark_caller_turns(model_paths: list[Path], tune: bool, seed: int) -> None:
    with tempfile.TemporaryDirectory() as parent:
        directory = Path(parent, "turns")
        truth = write_sentences(read_caller_turns("pool_truth.csv" if tune else "test.csv"), directory, seed)
        for path in model_paths:
            print_summary(path.name, predict_sentences(path, truth, directory))


def benchmark_field_probe(tune: bool, seed: int) -> None:
    clips = pd.read_csv(FIELD / ("dev.csv" if tune else "test.csv")).sample(frac=1, random_state=seed)
    waves = {
        label: [wave for path in group.path if len(wave := read_audio(FIELD / path)) >= 2 * INSERT_SAMPLES]
        for label, group in clips.groupby("label")
    }
    waves["bonafide"] = waves["bonafide"][:MAX_FIELD_SENTENCES]
    workspace = rare_spoofs.run_rounds("field-50", "partial-spoofs", seed)
    model_path = workspace.export_model(output=workspace.root / "probe.safetensors")
    truth = write_sentences(waves, directory := workspace.root / "sentences", seed)
    print_summary("The probe", predict_sentences(model_path, truth, directory))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=Path, nargs="+", metavar="MODEL")
    parser.add_argument("--field", action="store_true")
    arguments = parser.parse_args()
    if arguments.field:
        benchmark_field_probe(arguments.tune, arguments.seed)
    elif arguments.calls:
        benchmark_caller_turns(arguments.calls, arguments.tune, arguments.seed)
    else:
        benchmark_sentences(arguments.tune, arguments.seed)
