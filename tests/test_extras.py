"""A feature whose optional package is missing names the extra that installs it, and changes nothing."""

import sys
import tomllib

import pytest

from curator import CuratorError

_DEPENDENT_MODULES = (
    "curator.audio.parquet",
    "curator.datasets.export.parquet",
    "curator.explain.shap_methods",
    "curator.inference.engines.ray_cluster",
)


@pytest.fixture
def block_import(monkeypatch):
    """Make a package fail to import, and unload the modules that have already imported an optional one."""
    for module in _DEPENDENT_MODULES:
        parent, _, name = module.rpartition(".")
        if module in sys.modules:
            monkeypatch.delitem(sys.modules, module)
            monkeypatch.delitem(vars(sys.modules[parent]), name, raising=False)
    return lambda package: monkeypatch.setitem(sys.modules, package, None)


@pytest.mark.parametrize(
    ("package", "extra", "command"),
    [
        ("pyarrow", "parquet", "add table.parquet --name more"),
        ("pyarrow", "parquet", "label table.parquet"),
        ("pyarrow", "parquet", "score -o scores.parquet"),
        ("pyarrow", "parquet", "export --format parquet -o exported"),
        ("ray", "ray", "add more --name more --engine ray"),
        ("shap", "shap", "explain --set dev"),
        ("transformers", "transformers", "model import classifier"),
    ],
)
def test_a_command_names_the_missing_extra(
    workspace, corpus, cli, repository, tmp_path, monkeypatch, block_import, package, extra, command
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table.parquet").write_bytes(b"PAR1")
    (tmp_path / "more").symlink_to(corpus / "pool")
    (tmp_path / "classifier").mkdir()
    (tmp_path / "classifier" / "config.json").write_text('{"model_type": "wav2vec2"}')
    workspace.label(corpus / "pool.csv")
    block_import(package)
    result = cli(workspace, *command.split())
    assert result.code == 1 and f"pip install '.[{extra}]'" in result.err
    declared = tomllib.loads((repository / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert any(requirement.startswith(package) for requirement in declared[extra])


def test_select_opens_no_round_if_its_heatmaps_need_a_missing_extra(workspace, block_import):
    block_import("shap")
    with pytest.raises(CuratorError, match=r"\.\[shap\]"):
        workspace.using(explain={"method": "masking"}).select(2)
    assert workspace.select(2).round == 1
