"""A wheel and an install from git work outside the checkout. Their dependencies come from this environment."""

import json
import os
import shutil
import subprocess
import sys

import pytest


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def source(repository, tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for name in ("curator", "configs", "migrations"):
        shutil.copytree(repository / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(repository / name, copy)
    for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm source"):
        run("git", *step.split(), cwd=copy)
    return copy


def install_package(requirement, directory):
    """Runs `curator` from a fresh install, and from nowhere else."""
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", directory / "site", requirement)
    # With -S the editable install's import hook is never loaded, so it cannot stand in for a missing file.
    libraries = os.pathsep.join([str(directory / "site"), *(path for path in sys.path if path.endswith("-packages"))])
    options = {"cwd": directory, "env": os.environ | {"PYTHONPATH": libraries, "HF_HUB_OFFLINE": "1"}}
    return lambda *arguments: json.loads(run(sys.executable, "-S", "-m", "curator", *arguments, "--json", **options))


def test_an_install_from_git_has_its_presets_and_migrations(source, tmp_path):
    curator = install_package(f"git+{source.as_uri()}", tmp_path)
    assert curator("init", "--preset", "pc-darts")["preset"] == "pc-darts"
    assert curator("status")["sets"] == []
    shipped = {path.name for path in (tmp_path / "site" / "curator").rglob("*")}
    assert {
        path.name for name in ("curator", "configs", "migrations") for path in (source / name).rglob("*")
    } <= shipped


def test_the_demo_runs_from_the_wheel(source, tmp_path):
    run(sys.executable, "-m", "uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, source)
    assert sum(path.stat().st_size for path in (source / "curator" / "demo" / "speech").iterdir()) < 3_000_000
    curator = install_package(next(tmp_path.glob("*.whl")), tmp_path)
    for package in ("pyarrow", "ray", "shap", "transformers"):  # the demo needs no extra
        (tmp_path / "site" / f"{package}.py").write_text(f"raise ModuleNotFoundError(name='{package}')")
    (tmp_path / "curator-demo").mkdir()  # as after an earlier run
    result = curator("demo")
    assert result["eer_after"] < result["eer_before"] / 2
    assert "Is another round worth it?" in (tmp_path / result["report"]).read_text()
    queue = curator("-C", "curator-demo-2", "queue")
    assert len(queue) == 100 and all(entry["heatmap"] and entry["status"] == "labelled" for entry in queue)
