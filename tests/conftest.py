import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from curator import Workspace
from curator.cli import main
from curator.demo.corpus import SPLITS, write_split
from curator.manifests.labels import read_keys
from kit.sounds import write_clips

pytest_plugins = ["kit.studio", "kit.browser"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The longest tests start first, so that one worker does not finish them alone.
    items.sort(key=lambda item: item.path.name not in ("test_packaging.py", "test_docs.py"))
    for item in items:
        # One worker takes all tests of a server or a module's fixture, so that it is set up once.
        scopes = {definitions[-1].scope for definitions in item._fixtureinfo.name2fixturedefs.values()}
        if "studio" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("studio"))
        elif "module" in scopes:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"In CI a skip is a failure: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def shared(repository):
    directory = Path(os.environ.get("CURATOR_SHARED", repository.parent / "shared")) / "data"
    if not directory.is_dir():
        pytest.skip(f"The reference data is not in {directory}. Set CURATOR_SHARED.")
    return directory.resolve()


@pytest.fixture(scope="session")
def checkpoint(shared):
    return shared / "models" / "nii-lfcc-lcnn-lstm.pt"


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """train.csv (48 clips), pool.csv (100, with their truth) and dev.csv (40), each with its own speakers."""
    directory = tmp_path_factory.mktemp("corpus")
    for name, split, max_clips in (("train", "train", 24), ("pool", "pool", 25), ("dev", "test", 20)):
        write_split(directory, name, SPLITS[split], 0, max_clips)
    return directory


@pytest.fixture(scope="session")
def truth(corpus):
    return {row.trial: row.label for name in ("pool", "train") for row in read_keys(corpus / f"{name}.csv")}


@pytest.fixture(scope="session")
def template(tmp_path_factory, corpus):
    """A workspace with the corpus, and a briefly trained LCNN named 'first' that has scored it."""
    training_settings = {"epochs": 6, "batch_size": 8, "learning_rate": 1e-3, "retrain_steps": 12}
    workspace = Workspace.init(
        tmp_path_factory.mktemp("template"),
        "probe-offline",
        training=training_settings,
        probe={"augment": False, "excitation": False},
    )
    workspace.add(corpus / "train.csv", "train")
    workspace.add(corpus / "pool")
    workspace.using(compute={"device": "cpu"}).train(name="first")
    workspace.add(corpus / "dev.csv", "dev")
    workspace.score()
    return workspace


@pytest.fixture
def workspace(template, tmp_path):
    return Workspace(shutil.copytree(template.root, tmp_path / "workspace"))


@pytest.fixture
def empty_workspace(tmp_path):
    return Workspace.init(tmp_path / "empty", "probe-offline")


@pytest.fixture
def workspace_with_model(empty_workspace, template):
    """A model, and no audio."""
    empty_workspace.import_model(template.root / "models" / "first.safetensors")
    return empty_workspace


@pytest.fixture
def clip_paths(tmp_path):
    return write_clips(tmp_path / "audio", ["a.wav", "b.wav"])


@dataclass
class CliResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run `curator [-C WORKSPACE] ...` in this process."""

    def run_cli(*arguments):
        argv = [
            word for value in arguments for word in (["-C", value.root] if isinstance(value, Workspace) else [value])
        ]
        monkeypatch.setattr(sys, "argv", ["curator", *map(str, argv)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        code = exit_info.value.code
        return CliResult(1, out, err + code) if isinstance(code, str) else CliResult(code or 0, out, err)

    return run_cli
