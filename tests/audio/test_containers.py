"""Files whose header or layout hides audio from a plain decoder."""

import struct

import av
import numpy as np
import pytest

from curator import read_audio
from curator.audio.decode import open_audio
from curator.audio.inspection import inspect_recording, read_segments
from curator.errors import AudioError
from kit.sounds import RATE, load_speech, make_call, make_stereo_call, make_tone, write_audio, write_encoded_audio

LIST_CHUNK = b"LIST" + struct.pack("<I", 9004) + b"INFO" + b"x" * 9000


def to_pcm(wave):
    return np.round(wave * 32768).astype("<i2").tobytes()


def build_wav(pcm, data_size=None, rate=RATE):
    data_size = len(pcm) if data_size is None else data_size
    fields = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16)
    riff = struct.pack("<4sI4s", b"RIFF", min(data_size + 36, 2**32 - 1), b"WAVE")
    return riff + fields + struct.pack("<4sI", b"data", data_size) + pcm


def assert_file_has_samples(tmp_path, content, pcm):
    path, expected = tmp_path / "a.wav", np.frombuffer(pcm, "<i2") / 32768
    path.write_bytes(content)
    assert inspect_recording(str(path)).seconds == len(expected) / RATE
    np.testing.assert_array_equal(read_audio(path), expected)
    np.testing.assert_array_equal(read_audio(path, None, 1.5), expected[24_000:])


@pytest.mark.parametrize("data_size", [0, 2, 3200, 9999, 10**6, 2**24 - 36, 2 * 10**9, 2**31 - 1, 2**32 - 1])
def test_a_wav_with_a_placeholder_or_fixed_size_is_read_whole(tmp_path, data_size):
    pcm = to_pcm(load_speech())
    assert_file_has_samples(tmp_path, build_wav(pcm, data_size), pcm)


@pytest.mark.parametrize(
    ("data_size", "trailer"), [(None, b""), (None, LIST_CHUNK), (0, b""), (2**32 - 1, b"")], ids=range(4)
)
def test_concatenated_wavs_are_read_as_one(tmp_path, data_size, trailer):
    parts = [to_pcm(load_speech(index)) for index in range(3)]
    content = b"".join(build_wav(part, data_size) + trailer for part in parts)
    assert_file_has_samples(tmp_path, content, b"".join(parts))


def test_a_second_data_chunk_is_read(tmp_path):
    first, second = to_pcm(load_speech(0)), to_pcm(load_speech(1))
    content = build_wav(first) + LIST_CHUNK + b"data" + struct.pack("<I", len(second)) + second
    assert_file_has_samples(tmp_path, content, first + second)


@pytest.mark.parametrize(
    "trailer",
    [LIST_CHUNK, bytes(50_000), b"ID3\3\0\0" + bytes(9000), b"<x a='1'/>" * 900, np.random.default_rng(0).bytes(9000)],
    ids=["chunk", "padding", "tag", "text", "random"],
)
def test_bytes_after_a_wav_that_are_not_audio_are_ignored(tmp_path, trailer):
    pcm = to_pcm(load_speech())
    assert_file_has_samples(tmp_path, build_wav(pcm) + trailer, pcm)


def test_concatenated_wavs_with_different_rates_are_rejected(tmp_path):
    pcm = to_pcm(load_speech())
    (tmp_path / "a.wav").write_bytes(build_wav(pcm) + build_wav(pcm, rate=8000))
    with pytest.raises(AudioError, match="different formats are concatenated"):
        inspect_recording(str(tmp_path / "a.wav"))


@pytest.mark.parametrize("suffix", ["aiff", "au", "w64", "rf64", "nist", "flac", "m4a", "webm", "aac"])
def test_other_concatenated_files_are_read_whole_or_rejected(tmp_path, suffix):
    path, codec = tmp_path / f"a.{suffix}", {"m4a": "aac", "aac": "aac", "webm": "libopus"}.get(suffix)
    write_encoded_audio(path, load_speech()[None], RATE, codec) if codec else write_audio(path, load_speech())
    seconds = inspect_recording(str(path)).seconds
    path.write_bytes(path.read_bytes() * 2)
    try:
        assert inspect_recording(str(path)).seconds == pytest.approx(2 * seconds, abs=0.1)
    except AudioError as error:
        assert "concatenated" in error.detail or "damaged" in error.detail


@pytest.mark.parametrize(("gain", "expected_gain"), [(1, 1), (8, 8), (2**15, 1), (2**23, 1), (2**31, 1)])
def test_a_float_wav_is_divided_by_its_full_scale_in_every_span(tmp_path, gain, expected_gain):
    wave = np.append(load_speech(), np.full(RATE, 2.0**-15, np.float32))
    path = write_audio(tmp_path / "a.wav", wave * gain, subtype="FLOAT")
    np.testing.assert_array_equal(read_audio(path), wave * expected_gain)
    np.testing.assert_array_equal(read_audio(path, None, 2.0), wave[2 * RATE :] * expected_gain)
    assert inspect_recording(str(path)).frame_features.max() < 20


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "pcm_s16le"), ("a.mp4", "aac"), ("a.ogg", "libopus")])
def test_each_track_becomes_a_channel(tmp_path, name, codec):
    path, tracks = tmp_path / name, [(440, 3, RATE), (1000, 4, 48_000)]
    with av.open(str(path), "w") as container:
        streams = [container.add_stream(codec, rate=rate, layout="mono") for _, _, rate in tracks]
        for stream, track in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(make_tone(*track)[None], format="fltp", layout="mono")
            frame.sample_rate = track[2]
            container.mux([*stream.encode(frame), *stream.encode(None)])
    info = inspect_recording(str(path))
    assert (info.distinct_channels, info.seconds) == ([0, 1], pytest.approx(4, abs=0.1))
    for channel, (hertz, _, _) in enumerate(tracks):
        assert np.abs(np.fft.rfft(read_audio(path, channel, 1.5, 2.5))).argmax() == hertz
    np.testing.assert_allclose(read_audio(path), (read_audio(path, 0) + read_audio(path, 1)) / 2, atol=1e-6)


@pytest.mark.parametrize(("name", "codec"), [("a.opus", "libopus"), ("a.m4a", "aac"), ("a.mp3", "libmp3lame")])
def test_a_span_does_not_depend_on_earlier_reads(tmp_path, name, codec):
    path = write_encoded_audio(tmp_path / name, make_call([0, 1])[None], RATE, codec)
    with open_audio(path) as decoder:
        for start in (3.0, 0.0, 0.5):
            np.testing.assert_array_equal(decoder.read(0, start, start + 1), read_audio(path, 0, start, start + 1))


def test_one_pass_gives_the_segments_and_samples_of_separate_reads(tmp_path):
    call = make_stereo_call([make_call([index]) for index in range(8)])
    path = str(write_audio(tmp_path / "a.flac", call, 22_050))
    segments, waves = zip(*read_segments(path), strict=True)
    assert list(segments) == inspect_recording(path).find_segments() and len(segments) > 2
    for segment, wave in zip(segments, waves, strict=True):
        np.testing.assert_array_equal(wave, read_audio(path, *segment[:3]))
