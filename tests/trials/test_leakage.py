"""A copy of dev or test audio is detected acoustically. A vocoded version does not count as a copy."""

import numpy as np
import pytest
import torch
from scipy.signal import butter, resample_poly, sosfilt

from curator.audio.fingerprint import compute_fingerprint, is_same_recording
from curator.demo.vocoders import VOCODERS
from curator.trials.leakage import compute_leakage_mask
from kit.sounds import RATE, load_speech, make_noise, make_tone, write_audio, write_encoded_audio


def find_leaked_names(workspace, role="pool"):
    context = workspace._context
    with context.db.read() as tx:
        trials = context.catalog.list_with_role(tx, role)
    return {
        trial.name
        for trial, is_copy in zip(trials, compute_leakage_mask(context, [trial.id for trial in trials]), strict=True)
        if is_copy
    }


def test_copies_are_found_after_transcoding_or_cropping_in_any_order_of_sets(empty_workspace, tmp_path):
    for index in range(8):
        write_audio(tmp_path / "test" / f"{index}.flac", load_speech(index))
    pool = tmp_path / "pool"
    write_audio(pool / "quiet.wav", resample_poly(load_speech(0), 441, 160) / 20, 44_100)
    telephone = sosfilt(butter(4, (300, 3400), "band", fs=RATE, output="sos"), load_speech(1))
    write_audio(pool / "telephone.wav", resample_poly(telephone, 1, 2), 8000, "GSM610")
    write_encoded_audio(pool / "mp3.mp3", load_speech(2)[None], RATE, "libmp3lame")
    write_audio(pool / "excerpt.wav", -load_speech(3)[5003:21_000])
    write_audio(pool / "inside.wav", np.concatenate([load_speech(20)[:9001], load_speech(4), load_speech(21)]))
    copies = {path.stem for path in pool.iterdir()}
    for name, vocoder in VOCODERS.items():
        write_audio(pool / f"{name}.wav", vocoder(torch.from_numpy(load_speech(5)), np.random.default_rng(0)).numpy())
    write_audio(pool / "other.wav", load_speech(22))
    empty_workspace.add(pool)
    assert find_leaked_names(empty_workspace) == set()
    empty_workspace.add(tmp_path / "test", "test", label="bonafide")
    assert find_leaked_names(empty_workspace) == copies
    (tmp_path / "test").rename(tmp_path / "gone")
    assert find_leaked_names(empty_workspace) == copies


def test_the_segment_of_a_call_that_contains_a_dev_clip_is_a_copy(empty_workspace, tmp_path):
    pause = np.zeros(2 * RATE, np.float32)
    call = np.concatenate([part for index in range(9) for part in (load_speech(index), pause)])
    empty_workspace.add(write_audio(tmp_path / "dev.wav", load_speech(3)), "dev", label="bonafide")
    empty_workspace.add(write_audio(tmp_path / "call.wav", resample_poly(call, 1, 2), 8000, "ULAW"))
    (name,) = find_leaked_names(empty_workspace)
    assert float(name.split("@")[1].split("-")[0]) == pytest.approx(3 * 3.8, abs=0.5)


@pytest.mark.parametrize("background", [make_noise(1.8, level=0.01), make_tone(440, 1.8) / 3])
def test_a_shared_background_is_not_a_match(background):
    assert not is_same_recording(load_speech(0) + background, load_speech(1) + background)


def test_silence_matches_nothing():
    silence = np.zeros(RATE, np.float32)
    assert not compute_fingerprint(silence).patches.any()
    assert not is_same_recording(silence, silence)
