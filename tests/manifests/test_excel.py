"""Reading Excel workbooks."""

from datetime import time, timedelta

import openpyxl
import pytest

from curator import CuratorError, limits
from curator.manifests.labels import read_keys
from kit.manifests import read_entries


def test_an_excel_workbook(tmp_path, clip_paths):
    book = openpyxl.Workbook()
    book.active.append(["Notes for the reviewers"])
    sheet = book.create_sheet("March")
    for row in (
        ["Calls to check"],
        ["ID", "File name", "Ground Truth", "Start", "Stop"],
        [7, "audio\\a.wav", "Real", time(0, 0, 0, 500_000), timedelta(seconds=1.5)],
        ["008", "audio/b.wav", "Fake"],
        ["Total", 2],
    ):
        sheet.append(row)
    book.save(tmp_path / "calls.xlsx")
    actual = [(entry.name, *entry.span, entry.label) for entry in read_entries(tmp_path / "calls.xlsx")]
    assert actual == [
        ("7", str(clip_paths[0]), None, 0.5, 1.5, "bonafide"),
        ("008", str(clip_paths[1]), None, 0, None, "spoof"),
    ]
    book.copy_worksheet(sheet).title = "April"
    book.save(tmp_path / "calls.xlsx")
    with pytest.raises(CuratorError, match="sheets March, April"):
        read_entries(tmp_path / "calls.xlsx")
    assert len(read_entries(tmp_path / "calls.xlsx" / "April")) == 2


def write_workbook(path, rows, merges=(), number_format=None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell_range in merges:
        book.active.merge_cells(cell_range)
    book.active["C2"].number_format = number_format or book.active["C2"].number_format
    book.save(path)
    return path


def test_merged_cell_applies_to_each_of_its_rows(tmp_path):
    rows = [
        ["Calls"],
        ["trial", "label"],
        ["a", "fake"],
        ["b"],
        ["c"],
        ["d"],
        ["e", "real"],
        ["Total", "=COUNTA(B3:B7)"],
    ]
    keys = read_keys(write_workbook(tmp_path / "labels.xlsx", rows, ["A1:B1", "B3:B5"]))
    assert [(key.trial, key.label) for key in keys] == [*((trial, "spoof") for trial in "abc"), ("e", "bonafide")]


@pytest.mark.parametrize(
    ("cells", "number_format", "message"),
    [
        (['=IF(1,"fake")', 1], None, "the label is a formula with no stored result"),
        (["fake", "=1+1"], None, "the start is a formula"),
        (["fake", time(0, 30)], "h:mm", "the start is stored as hours and minutes"),
        (["fake", timedelta(hours=25, minutes=30)], "[h]:mm:ss", "the start is stored as hours and minutes"),
    ],
)
def test_excel_cell_without_a_definite_value_is_rejected(tmp_path, cells, number_format, message):
    path = write_workbook(tmp_path / "labels.xlsx", [["trial", "label", "start"], ["a", *cells]], (), number_format)
    with pytest.raises(CuratorError, match=f"row 2: {message}"):
        read_keys(path)


def test_workbook_limit_applies_to_its_uncompressed_size(tmp_path, monkeypatch):
    path = write_workbook(tmp_path / "big.xlsx", [["trial", "label"], *[["a", "fake"]] * 1000])
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 2 * path.stat().st_size)
    with pytest.raises(CuratorError, match="over the limit"):
        read_keys(path)
