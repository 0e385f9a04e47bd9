"""The demo's corpus: a clean base set, and a pool and test set with other speakers, channels and vocoders."""

from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np
import torch

from curator.audio.decode import read_audio
from curator.audio.encode import encode_audio
from curator.demo.vocoders import VOCODERS
from curator.manifests.tables import write_table
from curator.models.augmentation import CHANNELS, apply_random_channel
from curator.progress import create_progress_bar
from curator.types import SAMPLE_RATE, Floats

CLIP_SAMPLES = int(1.8 * SAMPLE_RATE)
_CHANNEL_NAMES = ("telephone", "noise", "room")  # in the order of `CHANNELS`
COLUMNS = ("trial", "path", "label", "attack", "channel", "speaker")


@dataclass(frozen=True)
class Split:
    speakers: tuple[str, ...]
    vocoders: dict[str, float]
    """Each vocoder's fraction of the spoofs."""
    channel_fraction: float


SPLITS = {
    "train": Split(("allison",), {"pulse": 0.5, "whisper": 0.5}, 0.0),
    "pool": Split(("june", "carlo"), {"griffin-lim": 0.5, "smoothed": 0.25, "pulse": 0.2, "whisper": 0.05}, 0.4),
    "test": Split(("ivrvoice",), dict.fromkeys(VOCODERS, 0.25), 0.5),
}


def read_speaker_clips(speaker: str) -> Floats:
    """Return a (clips, samples) array. Each speaker's clips are stored end to end in one file."""
    wave = read_audio(str(resources.files("curator.demo") / "speech" / f"{speaker}.opus"))
    return wave[: len(wave) // CLIP_SAMPLES * CLIP_SAMPLES].reshape(-1, CLIP_SAMPLES)


def write_split(directory: Path, name: str, split: Split, seed: int, max_clips: int | None = None) -> Path:
    """Write each clip once as it is and once spoofed, and return their labelled table."""
    rng, rows = np.random.default_rng([seed, *name.encode()]), []
    clips = [(speaker, clip) for speaker in split.speakers for clip in read_speaker_clips(speaker)[:max_clips]]
    (directory / name).mkdir(parents=True, exist_ok=True)
    with create_progress_bar(f"Making the {name} set", len(clips)) as progress:
        for speaker, clip in clips:
            for attack in ("-", str(rng.choice(list(split.vocoders), p=list(split.vocoders.values())))):
                wave = torch.from_numpy(clip) if attack == "-" else VOCODERS[attack](torch.from_numpy(clip), rng)
                wave = wave * (0.05 / wave.std())  # so that the level does not predict the label
                channel = int(rng.integers(len(CHANNELS))) if rng.random() < split.channel_fraction else None
                trial = rng.bytes(5).hex()
                (directory / name / f"{trial}.flac").write_bytes(
                    encode_audio((wave if channel is None else apply_random_channel(wave, rng, channel)).numpy())
                )
                channel_name = "clean" if channel is None else _CHANNEL_NAMES[channel]
                rows.append(
                    (
                        trial,
                        f"{name}/{trial}.flac",
                        "bonafide" if attack == "-" else "spoof",
                        attack,
                        channel_name,
                        speaker,
                    )
                )
            progress.update()
    write_table(directory / f"{name}.csv", COLUMNS, rows)
    return directory / f"{name}.csv"
