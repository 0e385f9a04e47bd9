import bz2
import gzip
import io
import lzma
import ntpath
import os
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curator import read_audio
from curator.audio import archives, file_views, locations
from curator.errors import AudioError
from kit.sounds import RATE, load_speech, write_clips

MEMBERS = {f"{name}.wav": name.encode() * 700 for name in "abc"}
SECOND_HEADER = 3 * tarfile.BLOCKSIZE


def build_tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def read_file(location):
    with locations.open_location(location) as file:
        return file.read()


def read_members(archive):
    return {name: read_file(f"{archive}/{name}") for name in locations.list_files(str(archive))}


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_tar_compressed_in_several_streams_is_read_whole(tmp_path, suffix, codec):
    content, path = build_tar(MEMBERS.items()), tmp_path / f"a.tar.{suffix}"
    path.write_bytes(codec.compress(content[:SECOND_HEADER]) + codec.compress(content[SECOND_HEADER:]))
    assert read_members(path) == MEMBERS


def test_concatenated_tars_are_read_whole(tmp_path):
    (tmp_path / "a.tar").write_bytes(b"".join(build_tar([member]) for member in MEMBERS.items()))
    assert read_members(tmp_path / "a.tar") == MEMBERS


@pytest.mark.parametrize("damage", ["changed byte", "zeroed header", "truncated header", "truncated member"])
def test_a_damaged_tar_is_not_listed_but_earlier_members_stay_readable(tmp_path, damage):
    content, path = build_tar(MEMBERS.items()), tmp_path / "a.tar"
    head, tail = content[:SECOND_HEADER], content[SECOND_HEADER:]
    tails = {"changed byte": b"x" + tail[1:], "zeroed header": bytes(512) + tail[512:]}
    path.write_bytes(head + (tails | {"truncated header": tail[:100], "truncated member": tail[:600]})[damage])
    with pytest.raises(AudioError, match="damaged"):
        read_members(path)
    assert read_file(f"{path}/a.wav") == MEMBERS["a.wav"]


def test_a_bad_gzip_checksum_is_detected(tmp_path):
    (tmp_path / "a.tgz").write_bytes(gzip.compress(build_tar(MEMBERS.items()), 0).replace(b"bbbb", b"bbxb", 1))
    with pytest.raises(AudioError, match="CRC"):
        read_file(f"{tmp_path}/a.tgz/b.wav")


def test_one_damaged_shard_is_set_aside_and_the_others_are_added(empty_workspace, tmp_path):
    content = build_tar((path.name, path.read_bytes()) for path in write_clips(tmp_path, ["a.wav", "b.wav"]))
    (shards := tmp_path / "shards").mkdir()
    (shards / "good.tar").write_bytes(content)
    (shards / "bad.tar").write_bytes(content.replace(b"b.wav", b"x.wav"))
    result = empty_workspace.add(shards)
    assert (result.added, [(file.path, "damaged" in file.detail) for file in result.set_aside]) == (
        2,
        [(str(shards / "bad.tar"), True)],
    )


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_every_member_with_a_repeated_name_is_listed(tmp_path):
    members = [("a.wav", b"1"), ("a.wav", b"2"), ("./a.wav", b"3")]
    (tmp_path / "a.tar").write_bytes(build_tar(members))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for member in members:
            archive.writestr(*member)
    expected = {"a~1.wav": b"1", "a~2.wav": b"2", "a.wav": b"3"}
    assert read_members(tmp_path / "a.zip") == read_members(tmp_path / "a.tar") == expected


@pytest.mark.parametrize(("name", "encoding"), [("звонок.wav", "utf-8"), ("café.wav", "cp437")])
def test_zip_names_without_the_utf8_flag(tmp_path, name, encoding):
    path, encoded = tmp_path / "a.zip", name.encode(encoding)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("X" * len(encoded), b"1")
    path.write_bytes(path.read_bytes().replace(b"X" * len(encoded), encoded))
    assert read_members(path) == {name: b"1"}
    assert read_file(f"{path}/{encoded.decode('cp437')}") == b"1"  # as an earlier release stored the location


def test_a_large_member_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(file_views, "_MAX_MEMORY_BYTES", 1 << 20)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("a.wav", bytes(30 << 20))
    tracemalloc.start()
    with locations.open_location(f"{tmp_path}/a.zip/a.wav") as file:
        assert file.seek(0, os.SEEK_END) == 30 << 20
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


def test_members_open_with_the_separator_and_errors_of_windows(tmp_path, monkeypatch):
    path, stat = tmp_path / "a.tar", os.stat
    path.write_bytes(build_tar([("calls/a.wav", b"1")]))
    location = f"{path}\\calls\\a.wav"

    def stat_like_windows(*arguments, **options):
        try:
            return stat(*arguments, **options)
        except NotADirectoryError as error:
            raise FileNotFoundError from error

    with monkeypatch.context() as patch:
        patch.setattr(os, "sep", ntpath.sep)
        patch.setattr(os, "stat", stat_like_windows)
        stamps = {locations.read_stamp(name) for name in (location, f"{path}/calls/a.wav")}
        parts, content = archives.split_location(location), read_file(location)
    assert (parts, content, stamps) == ((str(path), "calls/a.wav"), b"1", {locations.read_stamp(str(path))})


def test_parquet_rows_are_read_across_batches_and_row_groups(tmp_path):
    cells = [{"bytes": bytes([row]) * row, "path": f"{row}.wav"} for row in range(1, 51)]
    pq.write_table(pa.table({"audio": cells}), tmp_path / "a.parquet", row_group_size=40)
    expected = {f"{row}/{cell['path']}": cell["bytes"] for row, cell in enumerate(cells, 1)}
    assert read_members(tmp_path / "a.parquet") == expected


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64", "float64"])
def test_a_parquet_array_of_16_bit_values_is_normalized(tmp_path, dtype):
    samples = np.round(load_speech() * 32768).astype(dtype)
    pq.write_table(pa.table({"audio": [{"array": samples, "sampling_rate": RATE}]}), tmp_path / "a.parquet")
    np.testing.assert_array_equal(read_audio(f"{tmp_path}/a.parquet/1/a-1"), samples / 32768)
