"""`watch`."""

from types import SimpleNamespace

from curator.loops import watch
from kit.sounds import submit_labels


def list_pending_trials(workspace):
    return [entry.trial for entry in workspace.queue() if entry.status == "pending"]


def test_watch_spends_budget_in_waves_and_retrains_between_them(workspace, truth, monkeypatch):
    pending_counts = []

    def label_six_trials(_):
        pending_counts.append(len(list_pending_trials(workspace)))
        submit_labels(workspace, truth, list_pending_trials(workspace)[:6])

    monkeypatch.setattr(watch, "time", SimpleNamespace(sleep=label_six_trials))
    result = workspace.using(selection={"wave": 10, "known": 4}).watch(35, heatmaps=False)
    assert (result.finished, result.picked, result.waves, result.pending) == (True, 35, 4, 0)
    assert len({entry.trial for entry in workspace.queue()}) == 39
    assert 0 < min(pending_counts) <= max(pending_counts) <= 17
    assert len(workspace.models()) == 5
    assert workspace.models()[-1].details["labels"] == 35


def test_watch_resumes_after_restart_without_second_budget(workspace, truth, cli):
    command = ("watch", "--once", "--no-heatmaps", "--json")
    assert "No watch is under way" in cli(workspace, *command).err
    assert cli(workspace, *command, "--budget", 12, "--wave", 8).json["picked"] == 8
    assert cli(workspace, *command, "--budget", 12).json["picked"] == 8
    submit_labels(workspace, truth)
    result = cli(workspace, *command).json
    assert (result["round"], result["picked"], result["pending"]) == (1, 12, 4)


def test_watch_takes_over_round_and_replaces_unanswered_items(workspace, truth):
    workspace.select(50, known=4, heatmaps=False)
    before = list_pending_trials(workspace)
    assert workspace.watch(once=True).picked == 50
    assert list_pending_trials(workspace) == before
    submit_labels(workspace, truth, before[:32])
    result, queue = workspace.watch(once=True), workspace.queue()
    assert (result.round, result.picked, result.pending, result.waves) == (1, 50, 22, 2)
    assert [entry.trial for entry in queue[:32]] == before[:32]
    assert {entry.model for entry in queue[32:]} == {result.model} != {"first"}
    assert set(list_pending_trials(workspace)) != set(before[32:])
    assert [entry.kind for entry in queue].count("known") == 4
    submit_labels(workspace, truth)
    assert workspace.watch(once=True).finished
    assert sum(workspace.status().labels.values()) == 50
