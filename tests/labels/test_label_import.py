"""A label file reaches only the audio that it names, and replaces no other file's labels unasked."""

import numpy as np
import pytest

from curator import CuratorError
from kit.sounds import RATE, load_speech, read_consensus_labels, write_audio, write_clips


@pytest.fixture
def label_rows(empty_workspace, tmp_path):
    """The pool has two clips, and a call of 31.2 s that ends in 6 s of silence."""
    write_clips(tmp_path / "pool", ["a.wav", "b.wav"])
    turns = [np.pad(load_speech(index), (0, 6 * RATE)) for index in range(2, 6)]
    write_audio(tmp_path / "pool" / "call.wav", np.concatenate(turns))
    empty_workspace.add(tmp_path / "pool")

    def write_and_label(rows, name="labels.csv", **options):
        (tmp_path / name).write_text(f"trial,label,start,end\n{rows}\n")
        return empty_workspace.label(tmp_path / name, **options)

    return write_and_label


def test_span_past_the_end_of_its_file_is_rejected(label_rows):
    for row in ("a,real,0,3", "call,real,0,48000", "call@0-32,real", "call,real,16000,48000"):
        with pytest.raises(CuratorError, match=r"row 2: .*past the end.*--sample-rate"):
            label_rows(row)
    assert len(label_rows("call,real,0,31.5", dry_run=True).rows[0].trials) == 4
    assert len(label_rows("call,real,0,48000", sample_rate=RATE).changes) == 1


@pytest.mark.parametrize(
    ("trial", "first", "second"), [("a", "fake", "real"), ("call", "fake", "real"), ("call", "real", "fake")]
)
def test_file_with_no_annotator_replaces_another_only_if_confirmed(label_rows, empty_workspace, trial, first, second):
    label_rows(f"{trial},{first}", "first.csv")
    label_rows(f"{trial},{first}", "copy.csv")
    labels = read_consensus_labels(empty_workspace)
    with pytest.raises(CuratorError, match=r"contradicts .*copy\.csv.*--annotator.*--yes"):
        label_rows(f"{trial},{second}", "second.csv")
    assert read_consensus_labels(empty_workspace) == labels
    assert label_rows(f"{trial},{second}", "second.csv", confirm=True).changes
    assert label_rows(f"{trial},{first}", "second.csv").changes  # an edit of the same file


def test_undo_leaves_out_rows_whose_audio_was_forgotten(label_rows, empty_workspace):
    label_rows("a,fake\nb,real")
    empty_workspace.forget("a", confirm=True)
    result = label_rows("a,fake\nb,real", undo=True)
    assert (result.withdrawn, result.row_counts.left_out) == (1, {"with no pool trial": 1})
    assert read_consensus_labels(empty_workspace) == {}
