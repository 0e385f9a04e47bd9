"""Each writing command, interrupted and run again, ends in the same state as an uninterrupted run.

CURATOR_KILLS is the number of kills for each command; 25 makes 200 in all.
"""

import os
import shutil
import signal

import numpy as np
import pytest

from curator import Workspace, load_model
from curator.labels.state import read_label_state
from curator.store import catalog
from kit.faults import CommandProcess
from kit.sounds import submit_labels
from kit.studio import assign_unique_key

KILLS = int(os.environ.get("CURATOR_KILLS", 1))
COMMANDS = ["add", "score", "select", "push", "pull", "label", "retrain", "watch"]


@pytest.fixture
def prepare_workspace(studio_workspace, studio, corpus, truth, tmp_path):
    """Return a function that gives a new workspace that is ready for a command, and that command's arguments."""

    def prepare_for(command):
        directory = shutil.copytree(studio_workspace.root, tmp_path / f"copy-{len(list(tmp_path.iterdir()))}")
        workspace = assign_unique_key(Workspace(directory))
        if command in ("score", "select"):
            shutil.rmtree(workspace.root / "cache")
        elif command == "watch":
            workspace.watch(3, once=True, heatmaps=False)  # the run under test pulls, refits and ends the round
        elif command != "add":
            workspace.select(3, heatmaps=False, push=command in ("pull", "retrain"))
        if command in ("pull", "retrain", "watch"):
            studio.answer_all_tasks(workspace, truth)
        return workspace, {
            "add": ["add", corpus / "dev.csv", "--to", "test"],
            "score": ["score", "-o", workspace.root / "scores.tsv"],
            "select": ["select", "--budget", 2],
            "push": ["studio", "push"],
            "pull": ["studio", "pull"],
            "label": ["label", corpus / "pool.csv"],
            "retrain": ["retrain"],
            "watch": ["watch", "--once"],
        }[command]

    return prepare_for


def snapshot_state(workspace, studio):
    status, label_state, scores = (
        workspace.status(),
        read_label_state(workspace._context),
        workspace.root / "scores.tsv",
    )
    with workspace._context.db.read() as tx:
        trials = workspace._context.catalog.list_in_sets(tx, catalog.list_sets(tx))
    return {
        "integrity_errors": workspace._context.db.check_integrity(),
        "sets": (status.sets, trials),
        "rounds": status.rounds,
        "queue": [
            (entry.trial, entry.score, entry.label, entry.sent, entry.heatmap and entry.heatmap.read_bytes())
            for entry in workspace.queue()
        ],
        "history": [(annotation.trial, annotation.annotator, annotation.verdict) for annotation in label_state.history],
        "models": [
            (model.name, model.active, load_model(workspace._context.get_model_path(model.name)).fingerprint)
            for model in workspace.models()
        ],
        "tasks": [trial for trial, _ in studio.list_round_tasks(workspace)]
        if any(item.sent for item in label_state.items)
        else [],
        "scores": scores.exists() and scores.read_text(),
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_an_interrupted_run_and_a_retry_equal_an_uninterrupted_run(prepare_workspace, studio, command):
    studio.get_user_client("first")  # signing up later would change the steps that a run takes
    workspace, arguments = prepare_workspace(command)
    steps, code = CommandProcess(workspace, arguments).wait_for_exit()
    assert code == 0
    expected, rng = snapshot_state(workspace, studio), np.random.default_rng(COMMANDS.index(command))
    kill_steps = rng.choice(steps, KILLS, replace=steps < KILLS)
    for fault, fault_step in [
        *(("kill", fault_step) for fault_step in kill_steps),
        *((name, rng.integers(steps)) for name in ("ctrl-c", "full disk")),
    ]:
        workspace, arguments = prepare_workspace(command)
        _, outcome = CommandProcess(workspace, arguments, fault, fault_step).wait_for_exit()
        if fault == "kill":
            assert outcome == -signal.SIGKILL
        else:
            assert outcome in (0, 130) or str(outcome).startswith("Error: "), (fault, fault_step)
        # Do not retry a command that completed its round before the fault, or it would open a second round.
        if not (command in ("select", "watch") and snapshot_state(workspace, studio) == expected):
            assert CommandProcess(workspace, arguments).wait_for_exit()[1] == 0, (fault, fault_step)
        assert snapshot_state(workspace, studio) == expected, (fault, fault_step)


@pytest.mark.parametrize("command", ["add", "score", "push", "pull", "label", "retrain"])
def test_two_concurrent_runs_equal_one(prepare_workspace, studio, command):
    reference_workspace, arguments = prepare_workspace(command)
    CommandProcess(reference_workspace, arguments).wait_for_exit()
    workspace, arguments = prepare_workspace(command)
    assert [
        process.wait_for_exit()[1]
        for process in [CommandProcess(workspace, arguments), CommandProcess(workspace, arguments)]
    ] == [0, 0]
    assert snapshot_state(workspace, studio) == snapshot_state(reference_workspace, studio)


def test_concurrent_selects_and_labels_never_share_a_trial(workspace, truth):
    running = [CommandProcess(workspace, ["select", "--budget", 20, "--no-heatmaps"]) for _ in range(2)]
    submit_labels(workspace, truth, list(truth)[:10])
    assert [process.wait_for_exit()[1] for process in running] == [0, 0]
    assert len({entry.trial for number in (1, 2) for entry in workspace.queue(number)}) == 40
    assert sum(workspace.status().labels.values()) == 10


def test_a_second_watch_is_rejected(workspace):
    with workspace._context.lock_job("watching"):
        assert "already watching" in CommandProcess(workspace, ["watch", "--budget", 5]).wait_for_exit()[1]
