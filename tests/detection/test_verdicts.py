import numpy as np
import pytest

from curator import CuratorError
from curator.audio.windows import HOP_SAMPLES, WINDOW_SAMPLES, select_windows
from curator.detection.region_files import open_region_writer
from curator.detection.settings import DetectorSettings
from curator.detection.verdicts import Region, judge_recording
from curator.detection.windows import MAX_WINDOW_COUNT, WindowHead, smooth_window_outputs
from curator.evaluation.window_heads import _TAIL_SCALE, _fit_window_threshold
from curator.trials.recordings import compute_recording_score
from kit.sounds import RATE, load_speech, make_noise

HEAD = WindowHead([1.0], scale=1.0, offset=0.0, typical_score=10.0, length_penalty=0.0)


def pad_windows(*rows):
    return np.array(
        [np.pad(np.array(row, float), (0, MAX_WINDOW_COUNT - len(row)), constant_values=np.inf) for row in rows]
    )


def test_windows_cover_speech_and_not_the_silence_around_it():
    wave = np.pad(load_speech(), 2 * RATE) + make_noise(5.8, level=0.0005)
    centres = (select_windows(wave) * HOP_SAMPLES + WINDOW_SAMPLES / 2) / RATE
    assert len(centres) > 1 and centres.min() > 2 and centres.max() < 3.8


@pytest.mark.parametrize("sample_count", [1, 3000, WINDOW_SAMPLES, WINDOW_SAMPLES + HOP_SAMPLES - 1, 30 * RATE])
def test_any_clip_has_a_window_and_no_window_passes_its_end(sample_count):
    indices = select_windows(np.zeros(sample_count, np.float32))
    assert len(indices) == 1 + max(0, sample_count - WINDOW_SAMPLES) // HOP_SAMPLES <= MAX_WINDOW_COUNT


def test_smoothing_uses_only_scored_neighbours():
    smoothed = smooth_window_outputs(np.array([4.0, 1.0, 7.0]), np.array([0, 1, 5]))
    assert smoothed[:7].tolist() == [3, 2, np.inf, np.inf, np.inf, 7, np.inf]


def test_without_windows_the_score_is_the_aggregate_and_the_region_a_segment():
    segments = [Region(0, 0, 2, 9.0), Region(1, 2, 4, -3.0), Region(0, 4, 6, 8.0), Region(1, 6, 8, -5.0)]
    verdict = judge_recording(segments, pad_windows(), None, 0.0)
    assert verdict.score == compute_recording_score(np.array([9, -3, 8, -5.0]), [0, 1, 0, 1])
    assert (verdict.most_suspect, verdict.spoofed) == (segments[3], [segments[1], segments[3]])


def test_low_windows_reject_a_recording_and_locate_each_insert():
    windows = pad_windows([11] * 9, [10, 10, -2, -6, -3, 10, 10, 10, 10, 10, -1, 10])
    verdict = judge_recording([Region(0, 0, 3, 12.0), Region(1, 10, 14, 12.0)], windows, HEAD, 0.0)
    assert verdict.score == -6
    assert verdict.spoofed == [Region(1, 10.72, 11.44, -6), Region(1, 12.4, 13.12, -1)]
    assert verdict.most_suspect == verdict.spoofed[0]


def test_a_wholly_spoofed_segment_is_one_region():
    verdict = judge_recording([Region(0, 0, 3, -9.0)], pad_windows([-5, -8, 3, -7, -6]), HEAD, 0.0)
    assert verdict.spoofed == [Region(0, 0, 3, -9.0)]


def test_an_accepted_recording_has_no_spoofed_region_even_below_the_threshold():
    segments = [Region(0, index, index + 1, score) for index, score in enumerate([-0.5, 2, 4, 6, 8])]
    verdict = judge_recording(segments, pad_windows(), None, 0.0)
    assert (verdict.score > 0, verdict.spoofed, verdict.most_suspect) == (True, [], segments[0])


def test_region_files_keep_recordings_with_one_name_apart(tmp_path):
    with open_region_writer(tmp_path / "out.rttm", tmp_path / "labels") as write_regions:
        write_regions("monday/my call.wav", [Region(1, 10.72, 11.44, -6)])
        write_regions("monday/real.wav", [])
        write_regions("tuesday/my call.wav", [Region(0, 1, 2, -1)])
    assert (tmp_path / "out.rttm").read_text().splitlines() == [
        "SPEAKER my_call 2 10.72 0.72 <NA> <NA> spoof <NA> <NA>",
        "SPEAKER my_call-2 1 1.00 1.00 <NA> <NA> spoof <NA> <NA>",
    ]
    assert {path.name: path.read_text() for path in (tmp_path / "labels").iterdir()} == {
        "my_call.labels.txt": "10.720000\t11.440000\tspoof, channel 1, score -6.00\n",
        "my_call-2.labels.txt": "1.000000\t2.000000\tspoof, channel 0, score -1.00\n",
    }


def test_settings_from_another_aggregation_are_refused():
    settings = DetectorSettings("cm", 1.5, 0.01, None, HEAD)
    assert DetectorSettings.from_metadata(settings.to_metadata(), "cm.onnx") == settings
    with pytest.raises(CuratorError, match="export the model again"):
        DetectorSettings.from_metadata(settings.to_metadata() | {"aggregation": {"revision": 0}}, "cm.onnx")


@pytest.mark.parametrize("segment_count", [1, 15])
def test_windows_reject_few_recordings_at_any_length_if_their_tail_is_heavy(segment_count):
    rng = np.random.default_rng(0)
    _, deviation, limit = _fit_window_threshold(list(rng.logistic(size=(2000, 1))), [])
    minima = rng.logistic(size=(100_000, segment_count)).min(1) + _TAIL_SCALE * deviation * np.log(segment_count)
    assert 0.0005 < np.mean(minima <= limit) < 0.002
