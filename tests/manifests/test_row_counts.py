"""Each reader accounts for every row: it is used, or left out with a reason."""

import gzip
import json

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curator import evaluate_scores
from curator.manifests.entries import ManifestOptions, read_manifest
from curator.manifests.labels import read_keys, read_labels
from curator.manifests.scores import read_scores
from curator.manifests.tables import write_table
from kit.sounds import write_clips

NAMES = ["u_1", "u_2", "u_3", "u_4", "average", "count"]
TIMESTAMP = "2025-01-01T00:00:00Z"


@st.composite
def generate_rows(draw, labels=("bonafide", "spoof", "")):
    """Return (name, label) rows, in which a name may repeat with the same label. The first row has a label."""
    label_by_name = {name: draw(st.sampled_from(labels)) for name in NAMES}
    return [
        ("u_0", "spoof"),
        *((name, label_by_name[name]) for name in draw(st.lists(st.sampled_from(NAMES), max_size=8))),
    ]


def write_lines(path, lines):
    content = "".join(f"{line}\n" for line in lines).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def write_workbook(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


def write_records(path, rows):
    write_table(path, ("trial", "label"), rows)
    return path


def write_kaldi(directory, rows, has_segments):
    (directory := directory / f"kaldi-{has_segments}").mkdir(exist_ok=True)
    write_lines(directory / "utt2lab", ["absent spoof", *(f"{name} {label}" for name, label in rows if label)])
    if has_segments:
        write_lines(directory / "segments", (f"{name} call 0 1" for name, _ in rows))
    recordings = ["call", "unused"] if has_segments else [name for name, _ in rows]
    write_lines(directory / "wav.scp", (f"{name} {name}.wav" for name in recordings))
    return directory


def build_cut(name, label):
    recording = {"id": name, "duration": 1, "sources": [{"type": "file", "channels": [0], "source": f"{name}.wav"}]}
    return json.dumps({"id": name, "start": 0, "duration": 1, "recording": recording, "custom": {"label": label}})


def build_sheet(rows):
    return [("March",), (), ("trial", "label"), *rows, ("trial", "label"), (), ("Total", str(len(rows)))]


# Each format's writer, and the number of rows that it adds which are not data.
FORMATS = {
    "csv": (lambda path, rows: write_lines(path / "t.csv", map(",".join, build_sheet(rows))), 3),
    "tsv.gz": (lambda path, rows: write_lines(path / "t.tsv.gz", map("\t".join, build_sheet(rows))), 3),
    "xlsx": (lambda path, rows: write_workbook(path / "t.xlsx", build_sheet(rows)), 3),
    "parquet": (lambda path, rows: write_records(path / "t.parquet", rows), 0),
    "json": (lambda path, rows: write_records(path / "t.json", rows), 0),
    "jsonl": (lambda path, rows: write_records(path / "t.jsonl", rows), 0),
    "dataframe": (lambda _, rows: pd.DataFrame(rows, columns=["trial", "label"]), 0),
    "nemo": (
        lambda path, rows: write_lines(
            path / "nemo.json",
            (json.dumps({"audio_filepath": f"{name}.wav", "duration": 1, "label": label}) for name, label in rows),
        ),
        0,
    ),
    "lhotse": (lambda path, rows: write_lines(path / "cuts.jsonl", (build_cut(*row) for row in rows)), 0),
    "kaldi": (lambda path, rows: write_kaldi(path, rows, False), 1),
    "kaldi segments": (lambda path, rows: write_kaldi(path, rows, True), 2),
}


def assert_counts(counts, read, used):
    assert (counts.read, counts.used, sum(counts.left_out.values())) == (read, used, read - used)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@pytest.mark.parametrize("format_name", FORMATS)
@settings(max_examples=12)
@given(generate_rows())
def test_tables(directory, format_name, rows):
    write, extra_count = FORMATS[format_name]
    source, labelled_count = write(directory, rows), len({row for row in rows if row[1]})
    manifest = read_manifest(source, ManifestOptions(audio_root=directory))
    assert_counts(manifest.row_counts, len(rows) + extra_count, len(set(rows)))
    assert_counts(read_keys(source).counts, len(rows) + extra_count, labelled_count)
    assert_counts(read_labels(source)[1], len(rows) + extra_count, labelled_count)


@pytest.mark.parametrize("template", ["{0}", "{0} {1}", "S_1 {0} - A01 {1}", "corpus S_1 {0} - A01 {1}"])
@settings(max_examples=12)
@given(generate_rows(("bonafide", "spoof")))
def test_protocols_and_plain_lists(directory, template, rows):
    rows = [("u_9", "bonafide"), *rows]
    path = write_lines(
        directory / "list.txt",
        ["Clips to check", "# comment", *(template.format(*row) for row in rows), "", "Total: 3"],
    )
    assert_counts(read_manifest(path, ManifestOptions()).row_counts, len(rows) + 3, len(set(rows)))


@pytest.mark.parametrize(
    ("header", "template"),
    [("trial,score,key", "{0},1.5,{1}"), ("", "{0} - {1} 1.5"), ("", "{0} 1.5 {1}"), ("", "Output, {0}, 1, 1.5")],
)
@settings(max_examples=12)
@given(generate_rows(("bonafide", "spoof")))
def test_score_files(directory, header, template, rows):
    path = write_lines(
        directory / "scores.txt", ["Run three", header, *(template.format(*row) for row in rows), "EER: 0.5"]
    )
    assert_counts(read_scores(path).counts, len(rows) + 2, len(set(rows)))


@pytest.mark.parametrize("id_field", ["audio", "clip_id"])
@pytest.mark.parametrize("format_name", ["json", "json-min", "csv"])
@settings(max_examples=12)
@given(generate_rows())
def test_label_studio_exports(directory, id_field, format_name, rows):
    rows, times, tasks = list(dict(rows).items()), {"created_at": TIMESTAMP, "updated_at": TIMESTAMP}, []
    for name, label in rows:
        if format_name == "json":
            result = [{"from_name": "verdict", "value": {"choices": [label or "spoof"]}}]
            annotations = [{"completed_by": 1, "result": result, "was_cancelled": not label, **times}]
            tasks.append({"data": {id_field: name}, "annotations": annotations, **times})
        else:
            tasks.append({id_field: name, "annotation_id": 1, "annotator": 1, "verdict": label, **times})
    if format_name == "csv":
        write_table(path := directory / "export.csv", list(tasks[0]), (list(task.values()) for task in tasks))
    else:
        path = write_lines(directory / "export.json", [json.dumps(tasks)])
    assert_counts(read_labels(path)[1], len(rows), sum(bool(label) for _, label in rows))


def test_add_and_label_report_rows_with_unusable_audio_and_blank_labels(empty_workspace, tmp_path):
    write_clips(tmp_path, ["a.wav", "b.wav"])
    path = write_lines(tmp_path / "t.csv", ["path,label", "a.wav,real", "b.wav,", "absent.wav,fake"])
    assert empty_workspace.add(path).row_counts.left_out == {"set aside as missing": 1}
    counts = empty_workspace.label(path).row_counts
    assert_counts(counts, 3, 1)
    assert counts.first_rows == {"with a blank label": 3, "with unreadable audio": 4}


def test_evaluate_reports_scores_and_keys_that_it_left_out(tmp_path):
    path = write_lines(tmp_path / "t.csv", ["trial,score,label", "a,1,real", "b,0,fake", "c,2,", "d,3,unsure"])
    unlabelled = {"with a blank label": 1, "labelled unsure": 1}
    assert evaluate_scores(path).row_counts[str(path)].left_out == unlabelled
    scores = write_lines(tmp_path / "scores.txt", ["a 1", "b 0", "c 2", "d 3", "e 4"])
    score_counts, key_counts = evaluate_scores(scores, path).row_counts.values()
    assert_counts(score_counts, 5, 2)
    assert key_counts.left_out == unlabelled
