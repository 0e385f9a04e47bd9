"""Long jobs decode in processes, with the same results as in threads."""

import os
import shutil
import signal
import subprocess
import sys

import pandas as pd
import psutil
import pytest

from curator import CuratorError
from curator.parallel.decoding import map_decoding

BATCHES = [[__file__]] * 40


def test_plain_files_move_to_processes_and_keep_their_order():
    batches = [*BATCHES, ["memory://clip.wav"], *BATCHES]
    pids, echoed = zip(*map_decoding(lambda batch: (os.getpid(), batch), batches, 3), strict=True)
    assert list(echoed) == batches
    assert [pids[index] == os.getpid() for index in (0, 39, 40, 41)] == [True, False, True, False]


def test_add_and_score_results_do_not_depend_on_worker_count(
    workspace, workspace_with_model, corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr("curator.parallel.decoding._BATCHES_BEFORE_PROCESSES", 0)
    pool = shutil.copytree(corpus / "pool", tmp_path / "pool")
    (pool / "broken.wav").write_text("no audio")
    parallel_workspace = workspace_with_model.using(compute={"workers": 3})
    assert [skipped.reason for skipped in parallel_workspace.add(pool).set_aside] == ["unreadable"]
    pd.testing.assert_frame_equal(parallel_workspace.score().table, workspace.score("pool").table, atol=1e-3)


def test_killed_worker_raises_curator_error():
    parent = os.getpid()
    with pytest.raises(CuratorError, match="was killed"):
        list(map_decoding(lambda _: os.getpid() == parent or os.kill(os.getpid(), signal.SIGKILL), BATCHES, 3))


def test_no_worker_outlives_a_killed_command():
    script = (
        "import sys, time\nfrom curator.parallel.decoding import map_decoding\n"
        "for number, _ in enumerate(map_decoding(len, [[sys.executable]] * 40, 3)):\n"
        "    if number == 30: print(flush=True); time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as command:
        command.stdout.readline()
        workers = psutil.Process(command.pid).children()
        command.kill()
    assert len(workers) >= 3
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, timeout=5)[1])
