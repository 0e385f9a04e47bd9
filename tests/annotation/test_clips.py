"""Gold items, their acoustic conditions, and the context of a call's segment."""

import numpy as np
import pytest

from curator.annotation.clips import load_clips, read_side, read_turns
from curator.annotation.connection import compute_media_stem
from curator.annotation.delivery import _load_clips
from curator.annotation.heatmaps import HeatmapStore
from curator.annotation.matching import match_conditions
from curator.labels.state import read_label_state
from kit.sounds import RATE, load_speech, make_call, make_noise, make_stereo_call, submit_labels, write_audio


def measure_lead_in(wave):
    return np.argmax(np.abs(wave) > 0.2 * np.abs(wave).max()) / RATE


def measure_high_band_db(wave):
    """Return the power above 4.2 kHz, relative to the total."""
    power = np.abs(np.fft.rfft(wave)) ** 2
    return 10 * np.log10(power[np.fft.rfftfreq(len(wave), 1 / RATE) > 4200].sum() / power.sum())


def limit_to_telephone_band(wave):
    spectrum, frequencies = np.fft.rfft(wave), np.fft.rfftfreq(len(wave), 1 / RATE)
    return np.fft.irfft(spectrum * ((frequencies > 300) & (frequencies < 3400)), len(wave))


@pytest.mark.parametrize(("lead_in", "noise_level"), [(1.0, 0.002), (0.0, 0.0)])  # as bona fide and spoof in ASVspoof
def test_a_matched_clip_has_the_level_silence_noise_and_bandwidth_of_its_reference(lead_in, noise_level):
    call = np.pad(load_speech(1, "carlo"), (RATE // 2, RATE // 4))
    reference = limit_to_telephone_band(0.2 * call / np.abs(call).max() + make_noise(len(call) / RATE, level=0.001))
    wave = np.pad(load_speech(), (round(lead_in * RATE), 0))
    wave = wave / np.abs(wave).max() + make_noise(len(wave) / RATE, level=noise_level)
    matched = match_conditions(wave, reference)
    assert np.abs(matched).max() == pytest.approx(np.abs(reference).max(), rel=0.3)
    assert measure_lead_in(matched) == pytest.approx(measure_lead_in(reference), abs=0.1)
    assert matched[: RATE // 4].std() == pytest.approx(reference[: RATE // 4].std(), rel=0.3)
    assert measure_high_band_db(matched) < -60 < -40 < measure_high_band_db(wave)


@pytest.mark.parametrize("wave", [np.zeros(RATE), np.ones(100), make_noise()], ids=["silent", "short", "noise"])
def test_matching_accepts_audio_without_speech(wave):
    assert all(np.isfinite(match_conditions(*pair)).all() for pair in [(wave, load_speech()), (load_speech(), wave)])


def test_trusted_pool_trials_are_gold_before_train_trials_and_keep_their_labels(workspace, corpus, truth):
    pool_names = sorted(path.stem for path in (corpus / "pool").rglob("*.flac"))
    trusted = [name for name in pool_names if truth[name] == "bonafide"][:5]
    submit_labels(workspace, truth, trusted, trusted=True, annotator="records")
    assert workspace.select(4, known=6, heatmaps=False).known == 6
    gold = [entry for entry in workspace.queue() if entry.kind == "known"]
    assert {entry.status for entry in gold} == {"pending"}
    assert sorted((truth[entry.trial], entry.trial in trusted) for entry in gold) == (
        [("bonafide", True)] * 3 + [("spoof", False)] * 3
    )

    state = read_label_state(workspace._context)
    for clip in _load_clips(workspace._context, state, state.items):
        assert (clip.reference and clip.reference.set) == ("pool" if clip.trial.set == "train" else None)

    submit_labels(workspace, dict.fromkeys(truth, "spoof"), [entry.trial for entry in gold], annotator="anna")
    status = workspace.status()
    assert {person.annotator: (person.known_items, person.accuracy) for person in status.annotators} == {
        "anna": (6, 0.5),
        "records": (0, None),
    }
    assert (status.labels["bonafide"], status.labels["spoof"]) == (5, 0)


def test_a_segment_has_the_adjacent_turns_and_its_side_as_context(empty_workspace, tmp_path):
    call = make_stereo_call([make_call([index], pause=1.5) for index in range(7)])
    empty_workspace.add(write_audio(tmp_path / "call.wav", call))
    empty_workspace.add(write_audio(tmp_path / "single.wav", load_speech(8)))
    empty_workspace.add(write_audio(tmp_path / "train.wav", load_speech(9)), "train", label="spoof")
    context = empty_workspace._context
    with context.db.read() as tx:
        *segments, single, train = context.catalog.list_with_role(tx, "pool", "train")
    segments.sort(key=lambda trial: trial.span.start)
    trials = [segments[3], segments[5], single, train]
    middle, later, alone, gold = load_clips(context, trials, [None] * 4, [segments[0].id])
    assert (middle.turns, middle.side) == (segments[1:6], segments[1::2])
    assert not (alone.turns or alone.side)
    for wave, parts in [(read_turns(middle), middle.turns), (read_side(middle), middle.side)]:
        assert 0 < len(wave) / RATE - sum(part.seconds for part in parts) < 2.5  # pauses and beeps

    middle_names, later_names, gold_names = (
        HeatmapStore(context).get_media(c).file_names for c in (middle, later, gold)
    )
    assert middle_names["side"] == later_names["side"] and gold_names.keys() == middle_names.keys()
    erased_stems = {compute_media_stem(context.workspace_key, segment.content_key) for segment in segments}
    assert {name.partition(".")[0] for name in middle_names.values()} <= erased_stems
