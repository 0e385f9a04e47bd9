"""The Ray engine, on a real cluster of two nodes on loopback."""

import os
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import psutil
import pytest
import torch

from curator import CuratorError, Detector, Workspace
from curator.audio import inspection
from curator.config import ComputeConfig
from curator.inference.engines import ENGINES
from curator.models.adapters.pytorch import OwnModule
from kit.sounds import load_speech, make_call, make_stereo_call, write_audio


@pytest.fixture(scope="module")
def crash_trigger(tmp_path_factory):
    """Start the cluster, and yield a path. If that file exists, the next worker that runs `DiesOnce` exits."""
    home = tmp_path_factory.mktemp("ray")
    # Without this file Ray asks cloud metadata services where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = {
        "HOME": home,
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # every node then binds to loopback, on any system
        "TOY_FUSE": home / "fuse",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, str(value))
        ray = pytest.importorskip("ray")
        cluster = pytest.importorskip("ray.cluster_utils").Cluster()
        cluster.add_node(include_dashboard=False, num_gpus=1)  # Ray does not check that the GPUs exist
        cluster.add_node(num_gpus=1)
        ray.init(cluster.address, log_to_driver=False)
        yield home / "fuse"
        ray.shutdown()
        cluster.shutdown()


def use_ray(workspace):
    return workspace.using(compute={"engine": "ray", "device": "cpu"})


def test_the_cluster_listens_on_loopback_only(crash_trigger):
    process_ids = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
    sockets = [
        socket
        for socket in psutil.net_connections()
        if socket.pid in process_ids and socket.status == psutil.CONN_LISTEN
    ]
    assert {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets} - {"::1"} == {"127.0.0.1"}


def test_scores_and_heatmaps_equal_the_local_engines(crash_trigger, workspace, tmp_path, cli):
    copy = Workspace(shutil.copytree(workspace.root, tmp_path / "copy"))
    options = "--engine", "ray", "--device", "cpu"
    shutil.rmtree(copy.root / "cache")
    assert cli(copy, "score", *options, "--json").json["computed"] == 188
    pd.testing.assert_frame_equal(copy.score().table, workspace.score().table)
    workspace.using(compute={"device": "cpu"}).select(2)
    cli(copy, "select", "--budget", 2, *options)
    assert [entry.heatmap.read_bytes() for entry in copy.queue()] == [
        entry.heatmap.read_bytes() for entry in workspace.queue()
    ]


def test_predictions_equal_the_local_engines(crash_trigger, workspace, corpus, tmp_path, monkeypatch):
    path = workspace.export_model(output=tmp_path / "cm.safetensors", windows=False)
    monkeypatch.chdir(corpus)
    files = sorted(Path("dev").iterdir())[:4]
    local, remote = (Detector(path, engine=engine, device="cpu").predict(files) for engine in ("local", "ray"))
    assert [row.path for row in remote] == list(map(str, files))
    assert [row.score for row in remote] == pytest.approx([row.score for row in local], abs=1e-4)


def test_add_decodes_on_the_cluster_and_registers_the_same_trials(crash_trigger, corpus, tmp_path, cli, monkeypatch):
    shutil.copytree(corpus / "dev", tmp_path / "audio")
    write_audio(tmp_path / "audio" / "call.wav", make_stereo_call([make_call(range(4)), make_call(range(4, 8))]))
    (tmp_path / "audio" / "damaged.flac").write_bytes(b"not audio")
    monkeypatch.chdir(tmp_path)  # the relative path means nothing to a worker
    local, remote = (Workspace.init(tmp_path / name, "probe-offline") for name in ("local", "remote"))
    expected = cli(local, "add", "audio", "--json").json
    assert expected["cut"] == expected["split"] == len(expected["set_aside"]) == 1
    monkeypatch.delattr(inspection, "inspect_recording")  # this process can no longer decode
    assert cli(remote, "add", "audio", "--engine", "ray", "--json").json == expected
    pd.testing.assert_frame_equal(remote.trials(), local.trials())


def test_add_stops_if_a_node_cannot_see_the_audio(crash_trigger, empty_workspace, corpus):
    # Only this process has the in-memory file system's contents.
    fsspec.filesystem("memory").pipe("/ray-audio/clip.flac", next((corpus / "dev").iterdir()).read_bytes())
    with pytest.raises(CuratorError, match=r"A Ray node cannot find memory://.*clip\.flac"):
        use_ray(empty_workspace).add("memory://ray-audio")
    assert empty_workspace.add("memory://ray-audio").added == 1


def test_a_worker_that_crashes_causes_no_lost_or_duplicate_rows(crash_trigger, empty_workspace, corpus):
    empty_workspace.add((corpus / "pool").as_uri())
    empty_workspace.import_model("kit.toys:DiesOnce", gives="logits", bonafide_is=1)
    expected = empty_workspace.score().table
    shutil.rmtree(empty_workspace.root / "cache")
    crash_trigger.touch()
    pd.testing.assert_frame_equal(use_ray(empty_workspace).score().table, expected)
    assert not crash_trigger.exists()
    assert sum(len(np.load(path)) for path in (empty_workspace.root / "cache").rglob("keys.npy")) == 100


def test_gpu_workers_on_both_nodes_load_a_module_once_without_its_directory(crash_trigger, tmp_path):
    def report_worker_and_logits(model, wave):
        model.calls = getattr(model, "calls", 0) + 1
        return os.getppid(), model.calls, model.infer([wave])["logits"].tolist()

    (tmp_path / "code" / "layers").mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "kit" / "toys.py", tmp_path / "code" / "layers" / "tilt.py")
    (tmp_path / "code" / "far_cm.py").write_text(
        "from torch.nn.utils.parametrizations import spectral_norm\n"  # which cannot be pickled
        "from layers.tilt import Tilt\n"
        "def build():\n    model = Tilt()\n    spectral_norm(model.head)\n    return model\n"
    )
    model = OwnModule({"output": "logits", "bonafide_is": 1}, "far_cm:build", str(tmp_path / "code"))
    model.run_smoke_test()
    shutil.rmtree(tmp_path / "code")
    engine, wave = ENGINES["ray"](ComputeConfig()), load_speech()
    assert engine.device == "cuda"
    engine.device = "cuda" if torch.cuda.is_available() else "cpu"
    nodes, calls, logits = zip(*engine.map(report_worker_and_logits, model, [wave] * 40), strict=True)
    assert len(set(nodes)) == calls.count(1) == 2
    np.testing.assert_allclose(logits, [model.infer([wave])["logits"]] * 40, atol=1e-5)
