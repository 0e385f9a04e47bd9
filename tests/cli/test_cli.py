import os
import subprocess
import sys

import pytest

from curator import Workspace, config
from kit.sounds import submit_labels


@pytest.mark.parametrize("arguments", [["--help"], ["status"], ["queue"]])
def test_quick_commands_import_nothing_heavy(workspace, arguments):
    workspace.select(2, heatmaps=False)
    command = [sys.executable, "-X", "importtime", "-m", "curator", *arguments]
    imports = subprocess.run(command, cwd=workspace.root / "models", capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "label_studio_sdk", "pandas", "scipy", "alembic", "av", "matplotlib"}


def test_status_always_names_the_next_step(empty_workspace, template, corpus, truth, cli):
    steps = [
        ("curator add", lambda: empty_workspace.add(corpus / "pool")),
        ("curator model import", lambda: empty_workspace.import_model(template.root / "models" / "first.safetensors")),
        ("curator select", lambda: empty_workspace.select(12, heatmaps=False)),
        ("curator studio up", lambda: submit_labels(empty_workspace, truth)),
        ("curator retrain", lambda: empty_workspace.using(probe={"augment": False}).retrain()),
        ("curator select", lambda: None),
    ]
    for expected, run_step in steps:
        assert expected in cli(empty_workspace, "status").out.splitlines()[-1]
        run_step()


def test_each_command_prints_plain_text_too(workspace, corpus, truth, cli, tmp_path):
    for arguments, expected in [
        (["select", "--budget", 12, "--no-heatmaps", "--audit", 0.5], "Round 1: 12 trials queued by 'first'"),
        (["queue"], "part of the random sample"),
        (["label", corpus / "pool.csv"], "100 new"),
        (["retrain"], "EER before"),
        (["status"], "Round 1's random sample"),
        (["label", corpus / "pool.csv", "--trusted", "--annotator", "records"], "100 new"),
        (["status"], "trusted\n"),
        (["model", "list"], "probe-100"),
        (["model", "export", "-o", tmp_path / "cm.safetensors"], "Wrote"),
        (["evaluate"], "calibrated on dev"),
        (["explain", next(iter(truth)), "--model", "first"], "Evidence in speech"),
        (["simulate", "--truth", corpus / "pool.csv", "--rounds", 1, "--budget", 20, "--seeds", 2], "random needs"),
        (["export", "-o", tmp_path / "out.csv"], "Wrote 100 rows"),
    ]:
        assert expected in cli(workspace, *arguments).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "nowhere.csv"], "does not exist"),
        (["init"], "already a workspace"),
        (["init", "other", "--preset", "best"], "Choose from: lcnn"),
        (["score", "--set", "nope"], "Choose from: train, pool, dev"),
        (["score", "--device", "cuda:9"], "--device cpu"),
        (["queue", "--round", 4], "no rounds yet"),
        (["model", "use", "nope"], "Choose from: first"),
        (["explain", "nope"], "neither a trial nor a file"),
        (["studio", "push"], "curator studio up"),
    ],
)
def test_invalid_input_prints_one_message(workspace, cli, arguments, message):
    result = cli(workspace, *arguments)
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 0)
    assert message in result.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[selection]\nvotes = 0", "selection.votes"),
        ('[studio]\ntoken = "s3cret"', "studio.token: no such setting"),
        ('[store]\nurl = "postgresql://me:s3cret@db/x"', "keep passwords out"),
        ("[studio", "not valid TOML"),
    ],
)
def test_the_config_is_validated_without_echoing_secrets(empty_workspace, cli, text, message):
    (empty_workspace.root / "curator.toml").write_text(text)
    error = cli(empty_workspace, "status").err
    assert message in error and "s3cret" not in error


@pytest.mark.parametrize("preset", config.list_packaged_configs())
def test_the_written_config_reads_back_as_its_preset(tmp_path, preset):
    assert Workspace.init(tmp_path, preset).config == config.read_preset(preset)


def test_repeated_single_value_option_is_refused(empty_workspace, cli):
    result = cli(empty_workspace, "score", "--model", "a", "--model", "b")
    assert result.code == 2 and "--model takes one value, but was given 2 times" in result.err
    assert cli(empty_workspace, "status", "--json", "--json").json["sets"] == []


def test_shell_completion():
    completion_variables = {"_CURATOR_COMPLETE": "complete_bash", "COMP_WORDS": "curator studio pu", "COMP_CWORD": "2"}
    result = subprocess.run(
        [sys.executable, "-m", "curator"], env=os.environ | completion_variables, capture_output=True, text=True
    )
    assert result.stdout.split() == ["push", "pull"]
