"""Random sequences of commands, checked against a reference model of the queue."""

import shutil

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from curator import CuratorError, Workspace
from curator.selection import STRATEGIES
from kit.sounds import submit_labels, write_clips

NAMES = [f"clip{index}" for index in range(12)]


class QueueStateMachine(RuleBasedStateMachine):
    def __init__(self, workspace, files):
        super().__init__()
        self.workspace, self.files = workspace, files
        self.pool, self.labels, self.pending, self.rounds = set(NAMES[:6]), {}, {}, 0

    @rule(index=st.integers(0, 11))
    def add(self, index):
        assert self.workspace.add(self.files[index], restore=True).added == (NAMES[index] not in self.pool)
        self.pool.add(NAMES[index])

    @rule(budget=st.integers(1, 4), strategy=st.sampled_from(STRATEGIES.names()))
    def select(self, budget, strategy):
        available = self.pool - self.labels.keys() - self.pending.keys()
        if not available:
            with pytest.raises(CuratorError, match="No pool trial is left"):
                self.workspace.select(budget)
            return
        self.rounds += 1
        assert self.workspace.select(budget, strategy=strategy, heatmaps=False).round == self.rounds
        picked = [entry.trial for entry in self.workspace.queue()]
        assert len(picked) == len(set(picked) & available) == min(budget, len(available))
        self.pending |= dict.fromkeys(picked, self.rounds)

    @precondition(lambda self: self.pool)
    @rule(data=st.data(), verdict=st.sampled_from(["bonafide", "spoof", "unsure", "unusable"]))
    def label(self, data, verdict):
        trial = data.draw(st.sampled_from(sorted(self.pool)))
        submit_labels(self.workspace, {trial: verdict}, [trial])
        self.labels[trial] = "doubtful" if verdict == "unsure" else verdict
        self.pending.pop(trial, None)

    @precondition(lambda self: self.pending)
    @rule(cancel=st.booleans())
    def end_round(self, cancel):
        number = min(self.pending.values())
        freed = (self.workspace.cancel_round if cancel else self.workspace.close_round)(number).freed
        assert freed == list(self.pending.values()).count(number)
        self.pending = {trial: round_ for trial, round_ in self.pending.items() if round_ != number}

    @precondition(lambda self: {"bonafide", "spoof"} <= set(self.labels.values()))
    @rule()
    def retrain(self):
        assert self.workspace.retrain().labels == sum(
            verdict in ("bonafide", "spoof") for verdict in self.labels.values()
        )

    @precondition(lambda self: len(self.pool) > 3)
    @rule(data=st.data())
    def forget(self, data):
        trial = data.draw(st.sampled_from(sorted(self.pool)))
        self.workspace.forget(trial, confirm=True)
        self.pool.remove(trial)
        self.labels.pop(trial, None)
        self.pending.pop(trial, None)

    @invariant()
    def check_reference_model(self):
        entries = [entry for number in range(1, self.rounds + 1) for entry in self.workspace.queue(number)]
        assert sorted((e.trial, e.round) for e in entries if e.status == "pending") == sorted(self.pending.items())
        assert all((e.label or e.status) == self.labels[e.trial] for e in entries if e.trial in self.labels)
        status = self.workspace.status()
        assert status.sets[0].trials == len(self.pool)
        assert status.labels == {name: list(self.labels.values()).count(name) for name in status.labels}


def test_random_sequences_of_commands(workspace_with_model, tmp_path):
    files = write_clips(tmp_path / "audio", [f"{name}.flac" for name in NAMES])
    for path in files[:6]:
        workspace_with_model.add(path)
    workspace_with_model.score()

    def create_machine():
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        workspace = Workspace(shutil.copytree(workspace_with_model.root, tmp_path / "run"))
        return QueueStateMachine(workspace.using(probe={"augment": False}), files)

    run_state_machine_as_test(create_machine, settings=settings(max_examples=15, stateful_step_count=25))
