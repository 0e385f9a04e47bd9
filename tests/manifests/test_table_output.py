"""Writing tables in the format that their extension names."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

from curator import CuratorError
from curator.manifests.labels import read_keys
from curator.manifests.tables import check_output_directory, write_table
from kit.manifests import read_entries
from kit.sounds import RATE, load_speech, write_audio


@pytest.mark.parametrize(
    ("suffix", "read"),
    [
        (".csv", pd.read_csv),
        (".tsv", pd.read_table),
        (".parquet", pd.read_parquet),
        (".jsonl", lambda path: pd.read_json(path, lines=True)),
        (".json", pd.read_json),
        (".xlsx", pd.read_excel),
    ],
)
def test_an_outputs_extension_chooses_its_format(tmp_path, suffix, read):
    path = tmp_path / f"out{suffix}"
    write_table(path, ("trial", "label", "score"), [("=1+1", "spoof", np.float32(-1.5)), ("é", "real", None)], "\t")
    assert (list(read(path).label), read(path).score[0]) == (["spoof", "real"], -1.5)
    assert [key.trial for key in read_keys(path)] == ["=1+1", "é"]
    if suffix == ".xlsx":
        assert openpyxl.load_workbook(path).active["A2"].data_type == "s"


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        (".csv", "trial,channel,p\n007,1,1.23456789012345e-07\n'=a/b,,\n"),
        (
            ".jsonl",
            '{"trial": "007", "channel": 1, "p": 1.23456789012345e-07}\n'
            '{"trial": "=a/b", "channel": null, "p": null}\n',
        ),
    ],
)
def test_output_keeps_text_integers_and_float_precision(tmp_path, suffix, expected):
    path = tmp_path / f"out{suffix}"
    write_table(path, ("trial", "channel", "p"), [("007", np.int64(1), 1.23456789012345e-07), ("=a/b", None, None)])
    assert path.read_text() == expected


def test_unsupported_extension_is_rejected(tmp_path):
    with pytest.raises(CuratorError, match=r"extension \.csv, .* or \.xlsx"):
        write_table(tmp_path / "out.pt", ["trial"], [["a"]])
    with pytest.raises(CuratorError, match="name a directory"):
        check_output_directory(tmp_path / "figures.png")
    assert not list(tmp_path.iterdir())


def test_a_spoofed_call_is_exported_whole(workspace_with_model, tmp_path):
    call = write_audio(tmp_path / "call.wav", np.concatenate([np.pad(load_speech(n), (0, 6 * RATE)) for n in range(5)]))
    workspace_with_model.add(call)
    workspace_with_model.label(pd.DataFrame({"trial": ["call"], "label": ["spoof"]}))
    (entry,) = read_entries(workspace_with_model.export(tmp_path / "curated.parquet").path)
    assert (entry.name, entry.span, entry.label) == ("call", (str(call), None, 0, None), "spoof")
