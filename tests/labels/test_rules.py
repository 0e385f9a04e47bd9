import pandas as pd
import pytest

from curator import CuratorError
from kit.sounds import make_call, make_stereo_call, read_consensus_labels, write_audio

AGENTS = ("--where", "audio_channel = 0", "--as", "bonafide", "--trusted")


@pytest.fixture
def calls(workspace_with_model, tmp_path):
    """Four two-sided calls with two segments on each side. The table says that the first is a fraud."""
    for index in range(4):
        turns = [make_call([4 * index + turn], pause=1.5) for turn in range(4)]
        write_audio(tmp_path / f"call{index}.wav", make_stereo_call(turns))
    outcomes = ["fraud", "none", "none", "none"]
    pd.DataFrame({"path": [f"call{i}.wav" for i in range(4)], "case": outcomes}).to_csv(tmp_path / "c.csv", index=False)
    workspace_with_model.add(tmp_path / "c.csv")
    return workspace_with_model


def test_a_rule_is_previewed_applied_once_and_undone(calls, cli):
    assert cli(calls, "label", *AGENTS, "--dry-run", "--json").json["new"] == 8
    assert read_consensus_labels(calls) == {}
    assert cli(calls, "label", *AGENTS, "--json").json["new"] == 8
    labels = read_consensus_labels(calls)
    assert {("-ch0" in trial, label) for trial, label in labels.items()} == {(True, "bonafide")}
    assert cli(calls, "label", *AGENTS, "--json").json["unchanged"] == 8
    with pytest.raises(CuratorError, match=r"never applied.*audio_channel = 0"):
        calls.label(where="audio_channel = 1", label="bonafide", undo=True)
    assert calls.label(where="audio_channel=0", label="bona fide", undo=True).withdrawn == 8
    assert read_consensus_labels(calls) == {}
    for options, message in [
        ({"where": "audio_channel = 0"}, "--where EXPR --as LABEL"),
        ({"where": "audio_channel = 0", "label": "maybe"}, "Invalid --as"),
        ({"where": "audio_channel = 7", "label": "spoof"}, "No pool trial passes"),
        ({"where": "score < 0", "label": "spoof", "trusted": True}, "cannot be --trusted"),
    ]:
        with pytest.raises(CuratorError, match=message):
            calls.label(**options)


def test_case_outcomes_by_rule_label_whole_calls_and_are_evaluated(calls):
    with pytest.raises(CuratorError, match="has no labels"):
        calls.prevalence()
    calls.label(where="audio_channel = 0", label="bonafide", trusted=True)
    calls.label(where="case = fraud", label="spoof", trusted=True)
    assert set(read_consensus_labels(calls).values()) == {"bonafide"}
    result = calls.evaluate("pool")
    assert (result.by_recording, result.bonafide, result.spoof, result.is_conclusive) == (True, 3, 1, False)
    assert any("3 recordings count as bona fide" in note for note in result.notes)
    bounds = calls.prevalence(by_recording=True)
    assert (bounds.low, bounds.high, bounds.is_estimated) == (0.25, 1, False)
    calls.label(where="case = none", label="bonafide", trusted=True)
    exact = calls.prevalence(by_recording=True)
    assert (exact.low, exact.estimate, exact.high, exact.notes) == (0.25, 0.25, 0.25, [])
