import numpy as np
import pytest

from curator import CuratorError, evaluate_scores
from curator.evaluation.keys import join_keys
from curator.manifests.labels import read_keys
from curator.manifests.scores import read_asv_scores, read_outputs, read_scores
from kit.sounds import RATE, load_speech, make_noise, write_audio


@pytest.fixture
def write_text_file(tmp_path):
    def write_file(text, name="scores.txt"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write_file


LABELLED = {
    "ASVspoof 2019": "a - bonafide 1.5\nb A01 spoof -4.25\n",
    "NII, with a confidence": "a 1 1.5 0.2\nb 0 -4.25 2.31\n",
    "NII's log": "Loading id, file 2\nOutput, a, 1, 1.5\nGenerating 2,b,0,43237,0, time: 0.005s\nOutput, b, 0, -4.25\n",
    "Codecfake": "a 1.5 real\nb -4.25 fake\n",
    "AntiDeepfake": 'ID,Score,Label\na,"[-1.0, 0.5]",1\nb,"[2.25, -2]",0\n',
    "a digit, then the score": "a 1 1.5\nb 0 -4.25\n",
    "the score, then a digit": "a,1.5,1\nb,-4.25,0\n",
    "the speaker first": "s1 a bonafide 1.5\ns1 b spoof -4.25\n",
    "the score first": "1.5 a 1\n-4.25 b 0\n",
    "the label first": "real a 1.5\nfake b -4.25\n",
    "a footer": "trial,label,score\na,real,1.5\nb,fake,-4.25\nTotal,,-2.75\n",
    "JSON lines": '{"id": "a", "score": 1.5, "label": "real"}\n{"id": "b", "score": -4.25, "label": "fake"}\n',
}
UNLABELLED = {
    "ASVspoof 2021": "a 1.5\nb -4.25\n",
    "ASVspoof 5": "filename\tcm-score\na\t1.5\nb\t-4.25\n",
    "its second track": "spk\tfilename\tcm-score\tasv-score\tsasv-score\n"
    "s1\ta\t1.5\t\t3\t\t4\ns2\ta\t1.5\t-3\t-2\ns1\tb\t-4.25\t1\t0\n",
    "a title and decimal commas": "Scores of run 3\n\na;1,5\r\nb;-4,25\r\n",
    "a title with a column's name": "Scores, run 3\na 1.5\nb -4.25\n",
    "a header split by spaces": "trial  score \na 1.5\nb -4.25\n",
    "a metric below": "a 1.5\nb -4.25\nEER: 0.0\n",
    "the speaker first": "s1 a 1.5\ns1 b -4.25\n",
}


@pytest.mark.parametrize("layout", LABELLED)
def test_each_labelled_layout(write_text_file, layout):
    rows = read_scores(write_text_file(LABELLED[layout]), 1)
    assert [(row.trial, row.score, row.label) for row in rows] == [("a", 1.5, "bonafide"), ("b", -4.25, "spoof")]


@pytest.mark.parametrize("layout", UNLABELLED)
def test_each_unlabelled_layout(write_text_file, layout):
    assert [(row.trial, row.score) for row in read_scores(write_text_file(UNLABELLED[layout]))] == [
        ("a", 1.5),
        ("b", -4.25),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 0.2 1.5\nb 2.3 -4.25\n", "score could be column 2 or 3"),
        ("a 1 1\nb 0 1\n", "score could be column 2 or 3"),
        ("a real 1.5 fake\nb fake 1 fake\n", "label could be column 2 or 4"),
        ("a real fake 1.5\nb fake fake 1\n", "label could be column 2 or 3"),
        ("a 1 1.5 1\nb 0 -4.25 1\n", "label could be column 2 or 4"),
        ("a 1 1.5\nb 0 -4.25\n", "--bonafide-is"),
        ("filename\tcm-score\tsasv-score\na\t-\t0.5\n", "--column score=NAME"),
        ("filename,probability\na,0.5\n", "no 'score' column among: filename, probability.*--column score=NAME"),
        ("a 1\nb nan\n", r"row 2: .* not a finite number"),
        ("a 1\nb inf\n", r"row 2: .* not a finite number"),
        ("a 1\nb 2\nc\n", "row 3: it has 1 fields"),
    ],
)
def test_ambiguous_or_invalid_score_files_are_rejected(write_text_file, text, message):
    with pytest.raises(CuratorError, match=message):
        read_scores(write_text_file(text))


def test_ids_may_be_numbers(write_text_file):
    rows = read_scores(write_text_file("0 1 1.5\n1 0 -4.25\n"), 1)
    assert [(row.trial, row.score, row.label) for row in rows] == [("0", 1.5, "bonafide"), ("1", -4.25, "spoof")]


def test_grouped_thousands(write_text_file):
    rows = read_scores(write_text_file("trial;score\na;-1,234.5\nb;-1.234,5\nc;-1\xa0234,5\nd;-1234,5\n"))
    assert [row.score for row in rows] == [-1234.5] * 4


def test_a_column_number_resolves_an_ambiguous_layout(write_text_file):
    assert [row.score for row in read_scores(write_text_file("a 0.2 1.5\nb 2.3 -4.25\n"), columns={"score": "3"})] == [
        1.5,
        -4.25,
    ]


def test_a_pair_of_logits_in_one_cell_is_a_models_output(write_text_file):
    assert read_outputs(write_text_file(LABELLED["AntiDeepfake"]))[1].tolist() == [[-1.0, 0.5], [2.25, -2.0]]


def test_the_second_tracks_keys_name_each_clip_once(write_text_file):
    keys = read_keys(write_text_file("D_1 a F bonafide target\nD_2 a F bonafide nontarget\nD_1 b F A11 spoof\n"))
    assert [(key.trial, key.label) for key in keys] == [("a", "bonafide"), ("b", "spoof")]


def test_asv_scores_follow_the_subset(write_text_file):
    trials = [(kind, subset) for subset in ("eval", "progress") for kind in ("target", "nontarget", "spoof")]
    scores = write_text_file("".join(f"LA_1 LA_E_{n} {n}.5\n" for n in range(6)))
    keys = write_text_file(
        "".join(f"LA_1 LA_E_{n} none - - {k} notrim {s}\n" for n, (k, s) in enumerate(trials)), "keys.txt"
    )
    spoofs = [read_asv_scores(scores, keys, subset)["spoof"].tolist() for subset in ("eval", "progress", "all")]
    assert spoofs == [[2.5], [5.5], [2.5, 5.5]]


@pytest.mark.parametrize("score_header", ["", "spk\tfilename\tcm-score\tasv-score\tsasv-score\n"])
@pytest.mark.parametrize("key_header", ["", "spk\tfilename\tcm-label\tasv-label\n"])
def test_asvspoof_5_asv_scores_are_joined_by_speaker_and_trial(write_text_file, score_header, key_header):
    scores = write_text_file(f"{score_header}s1\ta\t9\t1.5\t8\ns2\ta\t9\t2.5\t8\ns1\tb\t7\t3.5\t8\n")
    key_text = f"{key_header}s1\tb\tspoof\tspoof\ns2\ta\tbonafide\tnontarget\ns1\ta\tbonafide\ttarget\n"
    actual = read_asv_scores(scores, write_text_file(key_text, "keys.tsv"))
    assert {kind: list(values) for kind, values in actual.items()} == {
        "target": [1.5],
        "nontarget": [2.5],
        "spoof": [3.5],
    }
    with pytest.raises(CuratorError, match="no score for 1 keys, such as 's3 a'"):
        read_asv_scores(scores, write_text_file(f"{key_text}s3\ta\tbonafide\tnontarget\n", "keys.tsv"))


@pytest.mark.parametrize(
    ("header", "columns"), [("", {"score": "2", "label": "3"}), ("file score label\n", {"label": "label"})]
)
@pytest.mark.parametrize("decisions", [("0", "1"), ("fake", "real"), ("real", "fake")])
def test_labels_that_a_threshold_determines_are_not_taken_for_keys(write_text_file, header, columns, decisions):
    path = write_text_file(header + "".join(f"u{n} {n / 20} {decisions[n > 10]}\n" for n in range(20)))
    with pytest.raises(CuratorError, match=f"--keys .* --column label={columns['label']}"):
        evaluate_scores(path, bonafide_is=1)
    assert evaluate_scores(path, bonafide_is=1, columns=columns).eer == (decisions[0] == "real")


def test_last_score_named_average_is_used_if_it_has_a_key(write_text_file):
    scores = write_text_file("a 1.5\naverage -2.5\n")
    result = evaluate_scores(scores, write_text_file("a real\naverage fake\n", "keys.txt"))
    assert (result.bonafide, result.spoof) == (1, 1)


KEYS = {
    "paths": "path,label\nmonday/1.wav,real\ntuesday/2.wav,fake\n",
    "duplicate stems": "path,label\nmonday/1.wav,real\ntuesday/1.wav,fake\n",
    "ids": "id,file,label\n2,monday/1.wav,real\n1,tuesday/2.wav,fake\n",
    "spans": "path,label,offset,duration\nmonday/1.wav,real,0,1\ntuesday/1.wav,fake,0,1\n",
    "channels": "path,label,audio_channel\ncall.wav,real,0\ncall.wav,fake,1\n",
    "a long call": "path,label\nmonday/1.wav,real\nlong.wav,fake\n",
}


@pytest.mark.parametrize("keys", KEYS)
def test_score_output_joins_to_the_manifest_that_was_added(workspace_with_model, write_text_file, tmp_path, keys):
    real, fake = load_speech(0), load_speech(1) + make_noise(1.8, level=0.05)
    long = np.tile(np.concatenate([fake, np.zeros(6 * RATE)]), 4)
    waves = {"monday/1": real, "tuesday/1": fake, "tuesday/2": fake, "call": np.stack([real, fake], 1), "long": long}
    for name, wave in waves.items():
        write_audio(tmp_path / f"{name}.wav", wave)
    workspace_with_model.add(write_text_file(KEYS[keys], "keys.csv"), "test")
    workspace_with_model.score(output=tmp_path / "scores.tsv")
    bonafide, spoof = join_keys(tmp_path / "scores.tsv", tmp_path / "keys.csv").rows
    assert (bonafide.label, spoof.label) == ("bonafide", "spoof")
    assert bonafide.score > spoof.score


def test_a_recordings_score_takes_the_label_of_its_spans(write_text_file):
    keys = write_text_file("path,start,end,label\na.wav,0,2,real\na.wav,2,4,fake\nb.wav,0,2,real\n", "keys.csv")
    assert [(row.score, row.label) for row in join_keys(write_text_file("a -1\nb 1\n"), keys).rows] == [
        (-1, "spoof"),
        (1, "bonafide"),
    ]


def test_files_with_the_same_stem_never_share_a_score(write_text_file):
    with pytest.raises(CuratorError, match="both match the score of '1'"):
        join_keys(write_text_file("1 0.5\n"), write_text_file(KEYS["duplicate stems"], "keys.csv"))
