"""Directories and archives as sources of audio."""

import os

import numpy as np
import pytest

from curator import CuratorError, read_audio
from curator.audio import tar
from curator.manifests.entries import ManifestOptions, read_manifest
from kit.manifests import read_entries, write_archive, write_json_lines
from kit.sounds import RATE, load_speech, write_encoded_audio


def test_directory_lists_decodable_files_and_counts_other_files(tmp_path, clip_paths):
    directory = tmp_path / "audio"
    for name, codec in {"c.mp4": "aac", "d.caf": "pcm_s16le", "e.au": "pcm_s16be", "f.ts": "mp2"}.items():
        write_encoded_audio(directory / name, load_speech()[None], RATE, codec)
    (directory / "call.2024.01").write_bytes(clip_paths[0].read_bytes())
    for name in ("notes.txt", "more.txt", "index.dat", ".DS_Store"):
        (directory / name).write_text("not audio")
    manifest = read_manifest(directory, ManifestOptions())
    expected_paths = ["a.wav", "b.wav", "c.mp4", "call.2024.01", "d.caf", "e.au", "f.ts"]
    assert [entry.relative_path for entry in manifest.entries] == expected_paths
    assert manifest.skipped_file_counts == {".txt": 2, ".dat": 1, "hidden": 1}


def test_a_latin_1_file_name_is_added_and_read(workspace_with_model, tmp_path, clip_paths):
    directory = tmp_path / os.fsdecode("été".encode("latin-1"))
    directory.mkdir()
    clip_paths[0].rename(directory / os.fsdecode("café.wav".encode("latin-1")))
    workspace_with_model.add(directory)
    assert list(workspace_with_model.score().table.filename) == ["café"]


@pytest.mark.parametrize("name", ["calls.zip", "calls.tar", "calls.tar.gz"])
def test_archive_is_read_as_a_directory(tmp_path, clip_paths, name):
    files = {
        "spoof/b.wav": clip_paths[1].read_bytes(),
        "real/a.wav": clip_paths[0].read_bytes(),
        "list.csv": b"path\nspoof/b.wav",
    }
    archive = write_archive(tmp_path / name, files)
    manifest = read_manifest(archive, ManifestOptions())
    assert ([entry.label for entry in manifest.entries], manifest.skipped_file_counts) == (
        ["bonafide", "spoof"],
        {".csv": 1},
    )
    for entry, clip in zip(manifest.entries, clip_paths, strict=True):
        np.testing.assert_array_equal(read_audio(entry.span.location, None, 1.1, 1.5), read_audio(clip, None, 1.1, 1.5))
    assert [entry.span.location for entry in read_entries(archive / "list.csv")] == [f"{archive}/spoof/b.wav"]


def test_a_manifest_finds_its_audio_in_the_shards_beside_it(workspace_with_model, tmp_path, clip_paths):
    shards = tmp_path / "shards"
    shards.mkdir()
    for number, clip in enumerate(clip_paths):
        write_archive(shards / f"audio_{number}.tar", {clip.name: clip.read_bytes()})
    (shards / "ids.txt").write_text("b\na\n")
    write_json_lines(shards / "nemo.json", [{"audio_filepath": name, "duration": 1.8} for name in ("b.wav", "a.wav")])
    for manifest in ("ids.txt", "nemo.json"):
        actual = [entry.span for entry in read_entries(shards / manifest)]
        assert actual == [
            (f"{shards}/{member}", None, 0, None) for member in ("audio_1.tar/b.wav", "audio_0.tar/a.wav")
        ]
    assert workspace_with_model.add(shards).added == workspace_with_model.score().scored == 2


def test_corrupt_or_oversized_archive_is_rejected(tmp_path, clip_paths, monkeypatch):
    (tmp_path / "broken.zip").write_bytes(b"PK\x03\x04 and no more")
    with pytest.raises(CuratorError, match=r"broken\.zip is damaged"):
        read_entries(tmp_path / "broken.zip")
    monkeypatch.setattr(tar, "MAX_DECOMPRESSED_BYTES", 10_000)
    with pytest.raises(CuratorError, match="Unpack it"):
        read_entries(write_archive(tmp_path / "bomb.tar.gz", {"a.wav": bytes(100_000)}))
