import gzip
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curator import CuratorError, limits
from curator.manifests.entries import ManifestOptions, read_manifest
from curator.manifests.labels import read_keys, read_labels
from curator.manifests.tables import write_table
from kit.sounds import write_clips

TABLE = "trial,path,label\n007,audio/é.wav,bonafide\n1e5,audio/b.wav,spoof\nNA,audio/c.wav,spoof\n"
PROTOCOL = "LA_01 é - - bonafide\nLA_01 b - A01 spoof\nLA_02 c - A02 spoof\n"
FILE_VARIANTS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "semicolons": lambda text: text.replace(",", ";").replace(" ", ";").encode(),
    "tabs": lambda text: text.replace(",", "\t").replace(" ", "\t").encode(),
    "blank rows": lambda text: text.replace("\n", "\n\n,,\n").encode(),
    "title": lambda text: f"Clips to check, March\n\n{text}".encode(),
    "a title with a column's name": lambda text: f"Labels\n{text}".encode(),
    "a title with several": lambda text: f"Audio file label start\n{text}".encode(),
    "case": lambda text: text.replace("spoof", "SPOOF").replace("trial,path,label", "Trial,PATH,Label").encode(),
    "spaces": lambda text: text.replace(",", " , ").replace("\n", "  \n").encode(),
    "windows paths": lambda text: text.replace("audio/", "audio\\").encode(),
    "another machine": lambda text: text.replace("audio/", "C:\\data\\audio\\").encode(),
    "decomposed accents": lambda text: text.replace("é.wav", "e\u0301.wav").encode(),
    "bona-fide, fake": lambda text: text.replace("bonafide", "bona-fide").replace("spoof", "fake").encode(),
    "code fence": lambda text: f"```csv\n{text}```\n".encode(),
    "real": lambda text: text.replace("bonafide", "Real").encode(),
    "genuine": lambda text: text.replace("bonafide", "genuine").encode(),
}


@pytest.fixture
def read_entries(tmp_path):
    write_clips(tmp_path / "audio", ["é.wav", "b.wav", "c.wav"])

    def write_and_read(content, name="list.csv", **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_manifest(str(path), ManifestOptions(**options)).entries

    return write_and_read


@pytest.mark.parametrize("variant", FILE_VARIANTS)
@pytest.mark.parametrize(("text", "ids"), [(TABLE, ["007", "1e5", "NA"]), (PROTOCOL, ["é", "b", "c"])])
def test_file_variants_give_the_same_entries(read_entries, tmp_path, text, ids, variant):
    entries = read_entries(FILE_VARIANTS[variant](text))
    assert [entry.name for entry in entries] == ids
    assert [entry.label for entry in entries] == ["bonafide", "spoof", "spoof"]
    assert [entry.span.location for entry in entries] == [f"{tmp_path}/audio/{stem}.wav" for stem in "ébc"]


@pytest.mark.parametrize(
    ("line", "attack"),
    [
        ("PA_0901 b bca CB spoof", "CB"),
        ("LA_0901 b g722 loc_tx A12 spoof notrim eval", "A12"),
        ("LA_0901 b low_ogg asvspoof A10 spoof notrim eval neural_vocoder_autoregressive - - - -", "A10"),
        ("E_9901 b F C04 3 E_0099000777 AC2 A21 spoof -", "A21"),
        ("E_9901 b F C04 A21 spoof", "A21"),
    ],
)
def test_each_asvspoof_layout(read_entries, line, attack):
    (entry,) = read_entries(line)
    assert (entry.name, entry.label, entry.attributes["attack"]) == ("b", "spoof", attack)
    assert entry.span.location.endswith("audio/b.wav")


@pytest.mark.parametrize(
    "content",
    [
        "m4singer S_1 b - - bonafide\nm4singer S_1 c - A01 deepfake\n",  # CtrSVDD
        "m4singer S_1 b - - bonafide\nkising S_2 c - A01 deepfake\n",
        "corpus S_1 b - bonafide\ncorpus S_1 c A01 spoof\n",
        "audio/b.wav train bonafide\naudio/c.wav dev spoof\n",
        "S_1 b bonafide\nS_2 c - A01 spoof\n",
        "b bonafide\nc spoof A01 vocoder\n",
        "b 1.8 bonafide 0.0-1.8-bonafide\nc 1.8 spoof 0.0-1.0-bonafide 1.0-1.8-spoof\n",  # LlamaPartialSpoof
        "Spoof protocol\nS_1 b - - bonafide\nS_1 c - A01 spoof\n",
    ],
)
def test_protocol_id_and_label_fields_are_inferred(read_entries, tmp_path, content):
    assert [(entry.span.location, entry.label) for entry in read_entries(content)] == [
        (f"{tmp_path}/audio/b.wav", "bonafide"),
        (f"{tmp_path}/audio/c.wav", "spoof"),
    ]


def test_column_number_resolves_a_protocol_with_varying_field_counts(read_entries):
    entries = read_entries("x b real\ny c tts vocoder codec room fake\n", columns={"trial": "2"})
    assert [(entry.name, entry.label) for entry in entries] == [("b", "bonafide"), ("c", "spoof")]


def test_label_word_in_a_listed_file_name_is_not_a_label(read_entries):
    assert [(entry.relative_path, entry.label) for entry in read_entries("a fake call.wav\n")] == [
        ("a fake call.wav", None)
    ]


@pytest.mark.parametrize("encoding", ["cp1251", "gbk", "utf-16-le"])
def test_other_encodings_require_the_encoding_option(read_entries, encoding):
    content = "path,speaker\naudio/b.wav,Иванов\n".encode(encoding)
    with pytest.raises(CuratorError, match=r"--encoding|not a text file"):
        read_entries(content)
    assert read_entries(content, encoding=encoding)[0].attributes == {"speaker": "Иванов"}
    with pytest.raises(CuratorError, match="--encoding"):
        read_entries("path\n/Иванов.wav\n".encode("cp1251"), encoding="cp-typo")


def test_long_cell_is_read(read_entries):
    assert len(read_entries(f"path,notes\naudio/b.wav,{'x' * 200_000}\n")[0].attributes["notes"]) == 200_000


def test_gzipped_table_allocates_no_more_than_its_content(read_entries, monkeypatch):
    oversized = gzip.compress(bytes(40_000_000), 1)
    tracemalloc.start()
    try:
        assert len(read_entries(gzip.compress(TABLE.encode()), "list.csv.gz")) == 3
        monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 30_000_000)
        with pytest.raises(CuratorError, match="over the limit"):
            read_entries(oversized, "list.csv.gz")
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("header", ["start,stop", "start_sample,end_sample"])
def test_sample_rate_converts_offsets_to_seconds(read_entries, header):
    assert read_entries(f"wav,{header}\naudio/b.wav,4000,12000\n", sample_rate=8000)[0].span[2:] == (0.5, 1.5)


@pytest.mark.parametrize(("name", "columns"), [("utt2label", None), ("utt2lab", None), ("keys", {"label": "keys"})])
def test_kaldi_label_files(read_entries, tmp_path, name, columns):
    (tmp_path / name).write_text("b spoof\n")
    assert read_entries("b audio/b.wav\n", "wav.scp", columns=columns)[0].label == "spoof"
    (tmp_path / name).write_text("b spoof\nb bonafide\n")
    with pytest.raises(CuratorError, match=f"{name}, row 2: 'b' already has"):
        read_entries("b audio/b.wav\n", "wav.scp", columns=columns)


@pytest.mark.parametrize("directory", ["deepfake/real_samples", "fake/a/Originals", "spoof/non-spoof", "real/tts_v2"])
def test_directory_label_is_rejected_if_a_nearer_name_contradicts_it(tmp_path, directory):
    write_clips(tmp_path / "in" / directory, ["a.wav"])
    with pytest.raises(CuratorError, match=directory.rpartition("/")[2]):
        read_manifest(tmp_path / "in", ManifestOptions())
    assert read_manifest(tmp_path / "in", ManifestOptions(labels=False)).entries[0].label is None


def test_directory_label_applies_through_neutral_and_agreeing_names(tmp_path):
    write_clips(tmp_path / "in", ["deepfake/real/a.wav", "deepfake/xtts/fake_samples/b.wav"])
    assert [entry.label for entry in read_manifest(tmp_path / "in", ManifestOptions()).entries] == ["bonafide", "spoof"]


@pytest.mark.parametrize(
    "content", ["quality,trial\ngood,b\naverage,c\n", "trial,n\naverage,3\nc,4\n", "b\naverage\n", "b,0\naverage,1\n"]
)
def test_data_row_that_starts_with_average_is_kept(read_entries, content):
    assert len(read_entries(content, bonafide_is=1)) == 2


def test_a_table_split_by_spaces_may_begin_with_a_blank_label(read_entries):
    assert [entry.label for entry in read_entries("path label\naudio/b.wav\naudio/c.wav spoof\n")] == [None, "spoof"]


def test_in_the_wild(read_entries):
    (entry,) = read_entries("file,speaker,label\nb.wav,A Speaker,bona-fide\n", "audio/meta.csv")
    assert (entry.label, entry.attributes) == ("bonafide", {"speaker": "A Speaker"})


def test_mlaad_is_all_spoofed_and_relative_to_its_root(read_entries, tmp_path):
    (clip,) = write_clips(tmp_path / "fake/de/tts", ["x.wav"])
    header = "path|original_file|language|model_name|transcript\n"
    (entry,) = read_entries(header + './fake/de/tts/x.wav|de/x.wav|de|demo/tts|"Guten Tag.\n', "fake/de/tts/meta.csv")
    assert (entry.span.location, entry.label, entry.attributes["attack"]) == (str(clip), "spoof", "demo/tts")


def test_kaldi_segments_are_read_and_commands_are_not_run(empty_workspace, tmp_path):
    write_clips(tmp_path, ["call.wav"])
    (tmp_path / "wav.scp").write_text(f"call {tmp_path}/call.wav\npiped touch {tmp_path}/ran |\n")
    (tmp_path / "segments").write_text("a call 0 0.9\nb call 0.9 -1\nc piped 0 1\n")
    added = empty_workspace.add(tmp_path / "wav.scp")
    assert (added.added, [(skipped.trial, skipped.reason) for skipped in added.set_aside]) == (2, [("c", "refused")])
    assert empty_workspace.status().sets[0].hours * 3600 == pytest.approx(1.8)
    assert not (tmp_path / "ran").exists()


def test_a_url_in_a_table_needs_audio_root(read_entries):
    (entry,) = read_entries("path\nmemory://elsewhere/a.wav\n")
    assert "--audio-root" in entry.rejection_reason


def test_labels_of_0_and_1_require_bonafide_is(read_entries):
    table = "path,label\naudio/b.wav,0\naudio/c.wav,1\n"
    with pytest.raises(CuratorError, match=r"row 2: .*--bonafide-is"):
        read_entries(table)
    assert [entry.label for entry in read_entries(table, bonafide_is=0)] == ["bonafide", "spoof"]
    assert [entry.label for entry in read_entries(table, bonafide_is=1)] == ["spoof", "bonafide"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE + "x,audio/b.wav,banana\n", r"list.csv, row 5: 'banana' is not a label"),
        (TABLE + "NA,audio/b.wav,spoof\n", r"row 5: 'NA' is also in row 4"),
        (TABLE + "x,audio/b.wav,spoof,more\n", r"row 5: it has 4 cells"),
        (TABLE + '"x,audio/b.wav,spoof\n', r"row 5: a quote"),
        ("path,start,end\naudio/b.wav,2,1\n", r"row 2: a segment cannot run from 2 to 1"),
        ("path,start,end\naudio/b.wav,n/a,1\n", r"row 2: the start 'n/a' is not a time"),
        ('path,start_ms\naudio/b.wav,"1,500"\n', r"row 2: .* in two ways"),
        ('# NeMo\n{"path": "audio/b.wav"}\n{"path": \n', r"row 4: the JSON is cut short"),
        (PROTOCOL + "LA_02 d -\n", r"row 4: it has 3 fields"),
        ("c b x spoof y z w\nd c x spoof y z w\n", r"id field is ambiguous. Pass --column trial=NUMBER"),
        ("Datei,Von,Bis,Urteil\naudio/b.wav,30,36,spoof\n", "--column path=NAME"),
        ("path,start_sample,end_sample\naudio/b.wav,0,8\n", "counts samples. Pass --sample-rate"),
        ("path,label\n", "no rows"),
        ("", "is empty"),
        (b"PK\x03\x04\0\0", "not a text file"),
    ],
)
def test_an_error_names_the_file_row_and_cause(read_entries, content, message):
    with pytest.raises(CuratorError, match=message):
        read_entries(content)


@pytest.mark.parametrize("limit", ["MAX_TABLE_ROWS", "MAX_TABLE_BYTES"])
def test_a_table_over_the_limit_is_rejected(read_entries, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(CuratorError, match="over the limit"):
        read_entries(TABLE)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("offset,duration", "83.5,2"),
        ("start,duration", "83.5,2"),
        ("start_sec,end_sec", "83.5,85.5"),
        ("begin,stop", "1:23.5,1:25.5"),
        ("Start (s),End (s)", "0:01:23.5,00:01:25.500"),
        ("onset,offset", "83.5 s,1m25.5s"),
        ("segmentStartMs,Duration [ms]", "83500,2000"),
        ('"Start, seconds",endTime', '"83,5","00:01:25,500"'),
    ],
)
def test_span_formats_for_add_and_for_label(read_entries, tmp_path, header, cells):
    (entry,) = read_entries(f"path,label,audio_channel,{header}\naudio/b.wav,spoof,right,{cells}\n")
    (row,), _ = read_labels(tmp_path / "list.csv")
    assert entry.span == (row.location, row.channel, row.start, row.end) == (f"{tmp_path}/audio/b.wav", 1, 83.5, 85.5)


@pytest.mark.parametrize(
    ("name", "cell", "role", "is_applied"),
    [
        ("Speech begins at", "0.5", "start", lambda entry: entry.span.start == 0.5),
        ("until", "0:01", "end", lambda entry: entry.span.end == 1),
        ("Channel", "0", "audio_channel", lambda entry: entry.span.channel == 0),
        ("Outcome", "Fake", "label", lambda entry: entry.label == "spoof"),
    ],
)
def test_ambiguous_column_requires_an_explicit_role(read_entries, name, cell, role, is_applied):
    table = f"path,{name}\naudio/b.wav,{cell}\n"
    with pytest.raises(CuratorError, match=f"--column '{role}={name}'"):
        read_entries(table)
    assert is_applied(*read_entries(table, columns={role: name}))
    assert read_entries(table, columns={role: ""})[0].attributes == {name.lower(): cell}


def test_call_metadata_is_not_parsed_as_a_span(read_entries):
    (entry,) = read_entries(
        "path,from,to,duration,channel,call start\naudio/b.wav,5550100123,5550100456,62,phone,2025-03-01\n"
    )
    assert (entry.span[1:], len(entry.attributes)) == ((None, 0, None), 5)


def test_any_column_can_be_named_or_numbered(read_entries):
    with pytest.raises(CuratorError, match=r"among: Aufnahme, label.*--column path=NAME"):
        read_entries("Aufnahme,label\naudio/b.wav,spoof\n")
    (named,) = read_entries(
        "Aufnahme,label,Urteil\naudio/b.wav,x,spoof\n", columns={"path": "aufnahme", "label": "Urteil"}
    )
    (numbered,) = read_entries("spoof,0.5,audio/b.wav\n", columns={"path": "3", "label": "1"})
    assert (
        (named.span, named.label) == (numbered.span, numbered.label) == (read_entries("audio/b.wav")[0].span, "spoof")
    )


@pytest.mark.parametrize("footer", ["Total,3,\n", ",TOTAL:,3\n", "Grand total\n"])
def test_summary_row_is_skipped(read_entries, footer):
    assert len(read_entries(TABLE + footer)) == 3


def test_label_option_that_conflicts_with_the_source_is_an_error(read_entries, tmp_path):
    write_clips(tmp_path / "in", ["bonafide/a.wav", "other/b.wav"])
    with pytest.raises(CuratorError, match=r"bonafide/a\.wav: its directory says bonafide, but --label says spoof"):
        read_manifest(tmp_path / "in", ManifestOptions(label="spoof"))
    with pytest.raises(CuratorError, match="row 2: the table says bonafide"):
        read_entries(TABLE, label="fake")
    overridden = read_manifest(tmp_path / "in", ManifestOptions(label="spoof", columns={"label": ""}))
    assert [entry.label for entry in overridden.entries] == ["spoof", "spoof"]


@pytest.mark.parametrize(
    ("content", "label"),
    [
        ("b\n", None),  # ASVspoof 2021's trial lists
        ("b.wav fake 3\n", "spoof"),  # Codecfake
        ("D_1 b F bonafide nontarget\nD_2 b F bonafide target\n", "bonafide"),  # ASVspoof 5, track 2
        (
            "ID,Label,Duration,Path,AudioChannel,AudioEncoding\nu,real,1.0,$ROOT//b.wav,1,PCM_S\n",
            "bonafide",
        ),  # AntiDeepfake
        ("path\n/another/machine/b.wav\n", None),
    ],
)
def test_other_corporas_lists(read_entries, tmp_path, content, label):
    (entry,) = read_entries(content, audio_root=tmp_path / "audio")
    assert (entry.span, entry.label) == ((f"{tmp_path}/audio/b.wav", None, 0, None), label)


def test_foreign_paths_with_one_basename_cannot_resolve_to_one_file(read_entries):
    with pytest.raises(CuratorError, match="row 3: both"):
        read_entries("path\nC:\\monday\\b.wav\nC:\\tuesday\\b.wav\n", "audio/list.csv")


@given(st.text("=+-@'\",;|\\ é1e.#", min_size=1, max_size=6).filter(lambda text: text == text.strip()))
def test_any_id_round_trips_and_cannot_start_a_formula(tmp_path_factory, trial):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_table(path, ("trial", "label"), [(trial, "spoof")])
    assert [row.trial for row in read_keys(path)] == [trial]
    assert not path.read_text().splitlines()[1].lstrip('"').startswith(("=", "+", "@"))
