"""The resolver returns exactly the referenced audio, or raises an error."""

import unicodedata
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curator import CuratorError
from curator.trials.references import AudioReference, to_file_stem
from curator.trials.resolver import AmbiguousNameError, NameResolver, UnknownNameError, load_resolver
from curator.types import Span, Trial, compute_content_key, format_channel_name, format_segment_name
from kit.sounds import load_speech, write_audio, write_clips

DIRECTORIES, FILES = ["mon", "tue", "x/mon", "é"], ["0.wav", "0.flac", "10.wav", "0.1.wav", "é.wav"]
SEGMENT_SECONDS = 4

recordings = st.dictionaries(
    st.tuples(st.sampled_from(DIRECTORIES), st.sampled_from(FILES)).map("/".join),
    st.tuples(st.sampled_from([[None], [0, 1]]), st.integers(1, 4)),
    min_size=1,
    max_size=8,
)


def build_trials(files):
    trials = []
    for path, (channels, count) in files.items():
        for channel in channels:
            for start in range(0, count * SEGMENT_SECONDS, SEGMENT_SECONDS):
                span = Span(f"/nowhere/{path}", channel, start, start + SEGMENT_SECONDS)
                name = format_segment_name(format_channel_name(f"in/{path}", channel), *span[2:])
                content_key, recording = compute_content_key(path, *span[1:]), f"in/{path}"
                trials.append(
                    Trial(len(trials), name, "pool", recording, content_key, span, 4, digest=path, recording=recording)
                )
    return trials


@settings(max_examples=150)
@given(recordings, st.data())
def test_a_name_resolves_to_exactly_its_audio_or_raises(files, data):
    trials = build_trials(files)
    resolver, path = NameResolver(trials), data.draw(st.sampled_from(sorted(files)))
    channels, count = files[path]
    channel = data.draw(st.sampled_from([None, *channels]))
    start = data.draw(st.integers(0, count * SEGMENT_SECONDS - 1))
    end = data.draw(st.integers(start + 1, count * SEGMENT_SECONDS))
    suffix = "/".join(f"/nowhere/{path}".split("/")[data.draw(st.integers(-3, 0)) :])
    normalized = unicodedata.normalize(data.draw(st.sampled_from(["NFC", "NFD"])), suffix)
    text = normalized.replace("/", data.draw(st.sampled_from("/\\")))
    column = data.draw(st.sampled_from(["name", "path"]))
    reference = AudioReference(**{column: text}, channel=channel, start=start, end=end)

    if sum(f"/nowhere/{other}".endswith(suffix if suffix[0] == "/" else f"/{suffix}") for other in files) > 1:
        with pytest.raises(AmbiguousNameError, match="matches several recordings: /nowhere/"):
            resolver.resolve(reference)
        return
    matches = resolver.resolve(reference)
    assert {trial.digest for trial in matches} == {path}
    covered_seconds = sorted(
        (trial.span.channel or 0, second)
        for trial in matches
        for second in range(int(trial.span.start), int(trial.end))
    )
    assert covered_seconds == [
        (index or 0, second) for index in channels if channel in (None, index) for second in range(start, end)
    ]


@given(recordings, st.sampled_from(DIRECTORIES), st.sampled_from(FILES))
def test_every_id_resolves_to_itself_and_no_path_resolves_to_another_directory(files, directory, file):
    trials = build_trials(files)
    resolver = NameResolver(trials)
    assert all(
        resolver.resolve(trial.name) == resolver.resolve(AudioReference(path=trial.name)) == [trial] for trial in trials
    )
    with suppress(CuratorError):
        assert all(f"/{directory}/" in trial.span.location for trial in resolver.resolve(f"{directory}/{file}"))


def test_bare_names_match_with_or_without_directory_extension_and_composed_accents():
    resolver = NameResolver.from_names(["0", "flac/1.flac", "e\u0301.wav", "call-ch0@0.00-3.00", "call-ch1@3.00-6.00"])
    matches = {
        name: [trial.id for trial in resolver.resolve_or_empty(name)]
        for name in ("0.wav", "1", "\xe9", "call", "call-ch1", "2")
    }
    assert matches == {"0.wav": [0], "1": [1], "\xe9": [2], "call": [3, 4], "call-ch1": [4], "2": []}


@pytest.fixture
def resolve_directories(empty_workspace, tmp_path, monkeypatch):
    """Monday's and Tuesday's 001.wav are in the pool. Wednesday's is not."""
    write_clips(tmp_path, ["monday/001.wav", "tuesday/001.wav", "wednesday/001.wav"])
    empty_workspace.add(tmp_path / "monday")
    empty_workspace.add(tmp_path / "tuesday")
    monkeypatch.chdir(tmp_path)

    def resolve(*args, **fields):
        reference = AudioReference(*args, **fields)
        with empty_workspace._context.db.read() as tx:
            matches = load_resolver(empty_workspace._context, tx, [reference]).resolve(reference)
        return [trial.span.location.split("/")[-2] for trial in matches]

    return resolve


def test_files_of_the_same_name_resolve_by_path_and_copies_by_digest(resolve_directories, tmp_path):
    (tmp_path / "copy.wav").write_bytes((tmp_path / "tuesday" / "001.wav").read_bytes())
    assert resolve_directories("001") == resolve_directories("monday/001") == ["monday"]
    assert (
        resolve_directories("tuesday/001.wav")
        == resolve_directories("001", "tuesday/001.wav")
        == resolve_directories("copy.wav")
        == ["tuesday"]
    )
    assert resolve_directories(path="D:\\calls\\tuesday\\001.wav") == ["tuesday"]
    with pytest.raises(AmbiguousNameError, match=r"monday/001\.wav.*tuesday/001\.wav"):
        resolve_directories("001.wav")
    with pytest.raises(AmbiguousNameError, match="is different audio"):
        resolve_directories("tuesday/001.wav", "monday/001.wav")


@pytest.mark.parametrize("names", [["wednesday/001.wav"], ["thursday/001.wav"], ["001", "wednesday/001.wav"]])
def test_a_file_that_was_never_added_does_not_match_by_file_name(resolve_directories, names):
    with pytest.raises(UnknownNameError, match=r"Files of that name: .*monday"):
        resolve_directories(*names)


def test_long_ids_give_distinct_valid_file_stems():
    stems = {to_file_stem(name) for name in ("a" + "я" * 150, "b" + "я" * 150, "я" * 150 + "a", "я" * 150 + "b")}
    assert len(stems) == 4 and max(len(stem.encode()) for stem in stems) <= 180


def test_a_channel_is_a_mix_only_if_the_channels_are_the_same(resolve_directories, empty_workspace, tmp_path):
    empty_workspace.add(write_audio(tmp_path / "both" / "twice.wav", np.stack([load_speech(5), load_speech(5)], 1)))
    assert (resolve_directories("001", channel=0), resolve_directories("twice", channel=1)) == (["monday"], ["both"])
    with pytest.raises(UnknownNameError, match="No trial matches '001', channel 1"):
        resolve_directories("001", channel=1)
