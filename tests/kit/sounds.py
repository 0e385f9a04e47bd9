"""Generators of audio files and label tables for tests."""

from functools import cache

import av
import numpy as np
import soundfile

from curator.demo.corpus import read_speaker_clips
from curator.labels.state import read_label_state
from curator.manifests.tables import write_table

RATE = 16_000
_load_speech = cache(read_speaker_clips)


def load_speech(index=0, speaker="june"):
    """1.8 s of real speech."""
    return _load_speech(speaker)[index].copy()


def make_tone(hertz, seconds=1.0, rate=RATE):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def make_noise(seconds=1.0, seed=0, level=0.02):
    return (level * np.random.default_rng(seed).standard_normal(round(seconds * RATE))).astype(np.float32)


def write_audio(path, wave, rate=RATE, subtype=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, wave, rate, subtype)
    return path


def write_encoded_audio(path, wave, rate, codec):
    """`wave` is (channels, samples)."""
    layout = "stereo" if len(wave) == 2 else "mono"
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(wave), format="fltp", layout=layout)
    frame.sample_rate = rate
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_clips(directory, names, first=0, speaker="june"):
    return [write_audio(directory / name, load_speech(first + index, speaker)) for index, name in enumerate(names)]


def make_call(indices, pause=1.0):
    """Return sentences separated by `pause` seconds, over low-level noise."""
    wave = np.concatenate([np.pad(load_speech(index), (0, round(pause * RATE))) for index in indices])
    return wave + make_noise(len(wave) / RATE, level=0.0005)


def make_stereo_call(turns):
    """Return (samples, 2), with `turns` alternating between the left and right channels."""
    return np.concatenate([np.outer(turn, np.eye(2)[index % 2]) for index, turn in enumerate(turns)])


def read_consensus_labels(workspace):
    return {label.votes[0].trial: label.outcome for label in read_label_state(workspace._context).consensus.values()}


def submit_labels(workspace, truth, trials=None, **options):
    """Label trials, by default the latest round's, as a simulated annotator who knows `truth`."""
    trials = [entry.trial for entry in workspace.queue()] if trials is None else trials
    path = workspace.root / "answers.csv"
    write_table(path, ("trial", "label"), ((trial, truth[trial]) for trial in trials))
    return workspace.label(path, **options)
