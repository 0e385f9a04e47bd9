"""The manual is run as a reader would run it: the tutorial first, then each page in the workspace that it made."""

import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import torch
import typer.main

from curator import Workspace, read_audio
from curator.cli import app
from curator.config import Config
from curator.demo import corpus as demo_corpus
from curator.demo.corpus import read_speaker_clips
from curator.selection import STRATEGIES
from kit.sounds import load_speech, write_audio
from kit.studio import update_config

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
READING_ORDER = [
    *("tutorial", "round", "labels", "evaluation", "inputs", "selection"),
    *("report", "datasets", "training", "deployment", "own-models", "safety"),
]
DEMO_CLIPS_PER_SPEAKER = 32  # a pool of 128 trials, which is enough for the manual's budgets


def read_code_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_generated_pages_are_current():
    for name, text in runpy.run_path(ROOT / "docs" / "generate.py")["render_pages"]().items():
        assert (ROOT / "docs" / name).read_text() == text, "Run `make docs`."


def test_the_index_lists_every_page():
    linked_names = set(re.findall(r"]\(([\w-]+\.md)\)", (ROOT / "docs" / "index.md").read_text()))
    assert linked_names == {page.name for page in (ROOT / "docs").glob("*.md")} - {"index.md"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_settings_and_commands_exist(page):
    for link, anchor in re.findall(r"]\((?!https:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists() and (not anchor or anchor in read_anchors(target)), f"{link}#{anchor}"
    for language, text in read_code_blocks(page):
        assert language not in ("sh", "python") or page.stem in READING_ORDER
        if language == "toml":
            Config.model_validate(tomllib.loads(text))
        for line in re.findall(r"^curator (.*)", text, re.MULTILINE) if language == "console" else ():
            command, arguments = typer.main.get_command(app), shlex.split(line, comments=True)
            while arguments and arguments[0] in getattr(command, "commands", {}):
                command = command.commands[arguments.pop(0)]
            command.make_context("curator", arguments)


class DemoInterrupted(Exception):
    pass


def generate_demo_files(cli, monkeypatch):
    """Run `curator demo` on fewer clips, up to its first `select`. test_packaging.py runs all of it."""

    def interrupt_demo(*_, **__):
        raise DemoInterrupted

    with monkeypatch.context() as patch, pytest.raises(DemoInterrupted):
        patch.setattr(demo_corpus, "read_speaker_clips", lambda name: read_speaker_clips(name)[:DEMO_CLIPS_PER_SPEAKER])
        patch.setattr(Workspace, "select", interrupt_demo)
        cli("demo")


def write_input_files(directory, corpus):
    """Write the user's own files that the how-to guides name."""
    for name in ("held-out", "known", "unknown"):
        shutil.copy(corpus / "dev.csv", directory / f"{name}.csv")
    shutil.copytree(corpus / "dev", directory / "dev")
    pool = pd.read_csv("../curator-demo/data/pool.csv", dtype=str)
    pool[["trial", "label"]].to_csv(directory / "truth.csv", index=False)
    shutil.copy(Path("../curator-demo/data", pool.path[0]), directory / "clip.flac")
    write_audio(directory / "call.wav", [sample for index in range(10) for sample in load_speech(index, "carlo")])


def train_briefly(network, corpus):
    """Random weights could look reversed on the train set, and be refused."""
    rows, optimiser = pd.read_csv(corpus / "train.csv"), torch.optim.Adam(network.parameters(), 0.01)
    waves = torch.stack([torch.from_numpy(read_audio(corpus / path)) for path in rows.path])
    classes = torch.tensor((rows.label == "bonafide").tolist()).long()
    for _ in range(30):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(waves)[1], classes).backward()
        optimiser.step()
    return network.state_dict()


def test_the_manual_works(tmp_path, corpus, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(STRATEGIES, "_parts", dict(STRATEGIES._parts))

    def run_line(line):
        program, *arguments = shlex.split(line, comments=True)
        if program == "cd":
            monkeypatch.chdir(*arguments)
            update_config(Workspace(), probe={"augment": False}, explain={"steps": 2})  # to shorten the test
        elif arguments == ["demo"]:
            generate_demo_files(cli, monkeypatch)
        else:
            result = cli(*arguments)
            assert (program, result.code) == ("curator", 0), f"{line}: {result.err}"

    def run_page(name):
        for language, text in read_code_blocks(ROOT / "docs" / f"{name}.md"):
            if language == "sh":
                for line in text.splitlines():
                    run_line(line)
            elif text.startswith("# my_cm.py"):
                Path("my_cm.py").write_text(text)
                torch.manual_seed(0)
                torch.save(train_briefly(runpy.run_path("my_cm.py")["build"](), corpus), "my_cm.pt")
            elif language == "python":
                exec(text, {})

    run_page("tutorial")
    workspace = Workspace()
    assert workspace.evaluate().eer < workspace.evaluate(model="first").eer
    assert len(pd.read_csv("verdicts.csv")) == len(workspace.trials("test"))

    write_input_files(workspace.root, corpus)
    for name in READING_ORDER[1:]:
        run_page(name)
    assert {"first", "scratch", "mine", "precomputed"} < {model.name for model in workspace.models()}
