import tracemalloc

import av
import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

from curator import limits, read_audio
from curator.audio.decode import open_audio
from curator.audio.encode import encode_audio
from curator.audio.inspection import inspect_recording
from curator.audio.integrity import open_verified_audio
from curator.errors import AudioError
from curator.types import Span
from kit.sounds import RATE, load_speech, make_noise, make_tone, write_audio, write_encoded_audio

CODECS = [
    ("a.wav", "pcm_s24le", 44_100),
    ("a.wav", "pcm_u8", 22_050),
    ("a.wav", "pcm_f64le", 96_000),
    ("a.wav", "pcm_mulaw", 8000),
    ("a.flac", "flac", 48_000),
    ("a.mp3", "libmp3lame", 44_100),
    ("a.opus", "libopus", 48_000),
    ("a.opus", "libopus", 16_000),
    ("a.m4a", "aac", 32_000),
]


def find_peak_frequency(wave):
    return np.abs(np.fft.rfft(wave)).argmax() * RATE / len(wave)


@pytest.mark.parametrize(("name", "codec", "rate"), CODECS)
def test_each_format_keeps_pitch_level_duration_and_channels(tmp_path, name, codec, rate):
    path = str(
        write_encoded_audio(tmp_path / name, np.stack([make_tone(440, 2, rate), make_tone(1000, 2, rate)]), rate, codec)
    )
    left, right, mixed = (read_audio(path, channel) for channel in (0, 1, None))
    assert (find_peak_frequency(left), find_peak_frequency(right)) == pytest.approx((440, 1000), abs=2)
    assert left.std() == pytest.approx(0.3 / 2**0.5, rel=0.1)
    assert len(left) / RATE == pytest.approx(2, abs=0.06)
    np.testing.assert_allclose(mixed, (left + right) / 2, atol=1e-4)


def test_ogg_vorbis(tmp_path):
    assert find_peak_frequency(
        read_audio(str(write_audio(tmp_path / "a.ogg", make_tone(700, 1, 44_100), 44_100)))
    ) == pytest.approx(700, abs=2)


@pytest.mark.parametrize(("name", "codec", "rate"), CODECS)
def test_span_matches_slice_of_full_decode(tmp_path, name, codec, rate):
    wave = resample_poly(np.concatenate([load_speech(index) for index in range(4)]), rate, RATE).astype(np.float32)
    path = str(write_encoded_audio(tmp_path / name, wave[None], rate, codec))
    whole, part = read_audio(path)[4 * RATE : 6 * RATE], read_audio(path, None, 4.0, 6.0)
    assert np.corrcoef(whole, part)[0, 1] > 0.99


@pytest.mark.parametrize(("name", "codec", "rate"), [*CODECS[:5], *CODECS[6:], ("a.mp3", "libmp3lame", 22_050)])
def test_spans_that_share_a_pass_equal_those_read_alone(tmp_path, name, codec, rate):
    wave = resample_poly(np.concatenate([load_speech(index) for index in range(7)]), rate, RATE).astype(np.float32)
    path = str(write_encoded_audio(tmp_path / name, np.stack([wave, wave[::-1]]), rate, codec))
    times = [(0, 4.51, 6.0), (1, 0.0, 1.5), (0, 1.23, 3.07), (None, 5.01, 5.99), (1, 5.5, None), (0, 11.01, 12.0)]
    spans = [Span(path, *span) for span in times]
    with open_audio(path) as decoder:
        waves = dict(decoder.iter_spans(spans))
    for span in spans:
        np.testing.assert_allclose(waves[span], read_audio(*span), atol=2e-3)


def test_16_khz_audio_is_unchanged_and_other_rates_keep_the_top_of_the_band(tmp_path):
    path = write_audio(tmp_path / "a.flac", load_speech())
    np.testing.assert_array_equal(read_audio(str(path)), soundfile.read(path, dtype="float32")[0])
    high = read_audio(str(write_audio(tmp_path / "b.wav", make_tone(7900, 1, 48_000), 48_000)))
    assert high.std() == pytest.approx(0.3 / 2**0.5, rel=0.01)


def test_awkward_flacs(shared):
    intact_paths = sorted((shared / "awkward").glob("LA_E_*.flac"))
    assert len(intact_paths) == 4
    for path in intact_paths:
        assert inspect_recording(str(path)).seconds == len(read_audio(str(path))) / RATE > 0.5
    with pytest.raises(AudioError, match="cut"):
        inspect_recording(str(shared / "awkward" / "cut-in-half.flac"))


@pytest.mark.parametrize(("name", "codec", "rate"), CODECS)
def test_truncated_file_is_rejected(tmp_path, name, codec, rate):
    path = write_encoded_audio(tmp_path / name, make_noise(6 * rate / RATE)[None], rate, codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(AudioError, match=r"cut|unreadable"):
        inspect_recording(str(path))


@pytest.mark.parametrize("invalid_sample", [np.nan, np.inf])
def test_samples_that_are_not_finite_are_rejected(tmp_path, invalid_sample):
    with pytest.raises(AudioError, match="not finite"):
        inspect_recording(
            str(write_audio(tmp_path / "a.wav", np.append(make_tone(300), invalid_sample), subtype="FLOAT"))
        )


@pytest.mark.parametrize(
    "script", ["ffconcat version 1.0\nfile real.wav\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.wav\n"]
)
def test_a_playlist_is_not_followed(tmp_path, script):
    write_audio(tmp_path / "real.wav", load_speech())
    (tmp_path / "list.wav").write_text(script)
    with pytest.raises(AudioError, match="not a supported audio file"):
        read_audio(str(tmp_path / "list.wav"))


def test_a_recording_over_the_duration_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORDING_HOURS", 1 / 3600)
    with pytest.raises(AudioError, match="too long"):
        inspect_recording(str(write_audio(tmp_path / "a.wav", load_speech())))


def test_an_hour_long_call_is_segmented_in_bounded_memory(tmp_path):
    minute = np.stack([make_noise(30, seed, 0.001) for seed in (1, 2)], 1)
    for channel, second in ((0, 10), (1, 40)):
        minute[second * 8000 :][:14_400, channel] += resample_poly(load_speech(channel), 1, 2)
    with soundfile.SoundFile(tmp_path / "call.wav", "w", 8000, 2, "ULAW") as file:
        for _ in range(60):
            file.write(minute)
    tracemalloc.start()
    segments = inspect_recording(str(tmp_path / "call.wav")).find_segments()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25e6  # one channel as float32 is 115 MB
    for channel, second in enumerate((10, 40)):
        channel_segments = [segment for segment in segments if segment.channel == channel]
        assert len(channel_segments) == 60
        assert all(second - 1.3 < segment.start % 60 < segment.end % 60 < second + 2.5 for segment in channel_segments)


def test_speech_is_distinguished_from_silence_noise_and_beeps(tmp_path):
    beeps = make_tone(800, 2) * (np.arange(2 * RATE) % 8000 < 4000)
    waves = {"speech": load_speech(), "silence": np.zeros(RATE), "noise": make_noise(2), "beeps": beeps}
    speech_fractions = {
        name: inspect_recording(str(write_audio(tmp_path / f"{name}.wav", waves[name])))
        .find_segments()[0]
        .speech_fraction
        for name in waves
    }
    assert speech_fractions.pop("speech") > 0.5
    assert max(speech_fractions.values()) < 0.05


def test_tags_in_a_legacy_encoding_do_not_prevent_decoding(tmp_path):
    path = tmp_path / "tagged.wav"
    with soundfile.SoundFile(path, "w", 16_000, 1, "FLOAT") as file:
        file.title = "cafX"
        file.write(load_speech())
    path.write_bytes(path.read_bytes().replace(b"cafX", "café".encode("cp1252")))
    assert np.array_equal(read_audio(str(path)), load_speech())


def read_verified_duration(path):
    with path.open("rb") as file, open_verified_audio(file) as decoder:
        return sum(map(len, decoder.iter_mono_blocks(None))) / decoder.rate


def make_speech(first, rate=RATE):
    """3.6 s of speech, as (1, samples)."""
    return resample_poly(np.concatenate([load_speech(first), load_speech(first + 1)]), rate, RATE).astype(np.float32)[
        None
    ]


def assert_spans_match_full_decode(path, seconds):
    whole = read_audio(path)
    assert read_verified_duration(path) == pytest.approx(seconds, abs=0.2)
    for start in (5, 2):
        assert np.corrcoef(whole[start * RATE :][:RATE], read_audio(path, None, start, start + 1))[0, 1] > 0.99


@pytest.mark.parametrize("second_rate", [16_000, 48_000])
@pytest.mark.parametrize(("name", "codec"), [("a.opus", "libopus"), ("a.mp3", "libmp3lame")])
def test_concatenated_files_decode_as_one(tmp_path, name, codec, second_rate):
    path = tmp_path / name
    first = write_encoded_audio(path, make_speech(0), RATE, codec).read_bytes()
    path.write_bytes(first + write_encoded_audio(path, make_speech(2, second_rate), second_rate, codec).read_bytes())
    assert_spans_match_full_decode(path, 7.2)


@pytest.mark.parametrize(("name", "codec"), [("a.webm", "libopus"), ("a.opus", "libopus"), ("a.m4a", "aac")])
def test_a_gap_in_the_timestamps_has_no_duration(tmp_path, name, codec):
    plain = write_encoded_audio(
        tmp_path / f"plain-{name}", np.concatenate([make_speech(0), make_speech(2)], 1), RATE, codec
    )
    with av.open(str(plain)) as source, av.open(str(tmp_path / name), "w") as gapped:
        stream = gapped.add_stream_from_template(source.streams.audio[0])
        for packet in (packet for packet in source.demux() if packet.size):
            if packet.pts * packet.time_base > 3:
                packet.pts = packet.dts = packet.pts + int(2 / packet.time_base)
            packet.stream = stream
            gapped.mux(packet)
    assert_spans_match_full_decode(tmp_path / name, 7.2)


@pytest.mark.parametrize("padding", [bytes(300), bytes(30_000), np.random.default_rng(0).bytes(2000)], ids=len)
def test_a_padded_mp3_passes_verification(tmp_path, padding):
    path = write_encoded_audio(tmp_path / "a.mp3", make_speech(0), RATE, "libmp3lame")
    path.write_bytes(path.read_bytes() + padding)
    assert read_verified_duration(path) == pytest.approx(3.6, abs=0.1)


def test_a_gsm_wav_that_counts_its_pad_byte_as_data_passes_verification(tmp_path):
    path = write_audio(tmp_path / "a.wav", make_speech(0, 8000)[0, : 89 * 320], 8000, "GSM610")
    head, _, data = path.read_bytes().partition(b"data")
    path.write_bytes(head + b"data" + (89 * 65 + 1).to_bytes(4, "little") + data[4 : 4 + 89 * 65] + b"\0")
    assert read_verified_duration(path) == 89 * 320 / 8000


def test_headerless_telephone_audio_is_8_khz(tmp_path):
    soundfile.write(tmp_path / "a.ul", make_tone(700, 1, 8000), 8000, "ULAW", format="RAW")
    assert find_peak_frequency(read_audio(tmp_path / "a.ul")) == pytest.approx(700, abs=2)


@pytest.mark.parametrize(
    ("name", "codec", "zeroed_bytes"),
    [("a.flac", "flac", 1), ("a.flac", "flac", 4096), ("a.opus", "libopus", 4), ("a.mp3", "libmp3lame", 2048)],
)
def test_corrupt_file_is_rejected(tmp_path, name, codec, zeroed_bytes):
    path = write_encoded_audio(tmp_path / name, make_speech(0), RATE, codec)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2] + bytes(zeroed_bytes) + content[len(content) // 2 + zeroed_bytes :])
    with pytest.raises(AudioError, match="damaged"):
        read_verified_duration(path)


def test_a_vorbis_chain_whose_quality_changes(tmp_path):
    path, links = tmp_path / "a.ogg", []
    for first, level in ((0, 0.9), (2, 0.1)):
        soundfile.write(path, make_speech(first)[0], RATE, compression_level=level)
        links.append(path.read_bytes())
    path.write_bytes(b"".join(links))
    assert np.corrcoef(read_audio(path), np.concatenate([make_speech(0), make_speech(2)], 1)[0])[0, 1] > 0.95


@pytest.mark.parametrize("seconds", [2, 17])
def test_reading_a_span_stops_decoding_at_its_end(tmp_path, seconds):
    path = tmp_path / "long.flac"
    path.write_bytes(encode_audio(np.random.default_rng(0).uniform(-0.5, 0.5, 60 * RATE)))
    with open_audio(path) as decoder:
        wave = decoder.read(None, 10, 10 + seconds)
        assert decoder.tracks[0].decoded_samples < (seconds + 2) * RATE
    np.testing.assert_array_equal(wave, read_audio(path)[10 * RATE : (10 + seconds) * RATE])
