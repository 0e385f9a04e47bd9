"""Tests against a real Label Studio. The proxy only injects faults."""

import sqlite3
import stat
from contextlib import closing

import httpx
import psutil
import pytest

from curator import CuratorError
from curator.annotation import local_server
from curator.errors import StudioError
from curator.labels.state import read_label_state
from kit.studio import build_result, update_config


def list_server_trials(studio, workspace):
    return [trial for trial, _ in studio.list_round_tasks(workspace)]


def list_queued_trials(workspace):
    return [entry.trial for entry in workspace.queue()]


def test_the_local_server_is_found_after_it_changes_directory(studio, monkeypatch):
    monkeypatch.setattr(psutil.Process, "cwd", lambda _: "/")
    assert studio.host.studio_invite().startswith(studio.url)


def test_the_local_server_is_private(studio):
    directory, port = studio.host.root / "studio", studio.host.config.studio.port
    assert stat.S_IMODE((directory / "credentials.json").stat().st_mode) == 0o600
    listening = {connection.laddr for connection in psutil.net_connections() if connection.status == psutil.CONN_LISTEN}
    assert {address.ip for address in listening if address.port == port} == {"127.0.0.1"}
    assert studio.sign_up("stranger@example.org", "/user/signup/")[1].status_code == 403
    for path in (studio.host.root / "curator.toml", directory / "server.log"):
        assert studio.credentials["token"] not in path.read_text()
    assert studio.host.studio_up().url == studio.url


def test_the_cached_database_has_no_account_or_token(studio):
    path = local_server._install_server().parents[1] / local_server._DATABASE_NAME
    with closing(sqlite3.connect(path)) as database:
        for table in ("htx_user", "authtoken_token", "organization"):
            assert database.execute(f"select * from {table}").fetchall() == []


def test_tasks_are_sent_once_in_rank_order_without_trial_ids_or_predictions(studio_workspace, studio):
    assert studio_workspace.select(3, known=1).delivery.pushed == 4
    assert [result.pushed for result in studio_workspace.studio_push()] == [0]
    tasks = studio.list_round_tasks(studio_workspace)
    assert [trial for trial, _ in sorted(tasks, key=lambda pair: pair[1]["id"])] == list_queued_trials(studio_workspace)
    for trial, task in tasks:
        data = task["data"]
        assert trial not in str(task) and not task["predictions"]
        assert (data.keys(), data["note"]) == ({"clip_id", "audio", "heatmap", "excerpt", "note"}, "")
        signatures = [studio.admin.get(data[key]).content[:4] for key in ("audio", "excerpt", "heatmap")]
        assert signatures == [b"fLaC", b"fLaC", b"\x89PNG"]


def test_a_personal_access_token_is_refreshed_once_when_the_server_rejects_it(
    studio_workspace, studio, proxy, monkeypatch
):
    def record_request(path, forward):
        paths.append(path.partition("?")[0])
        is_expired = "/api/token/refresh/" not in paths  # by the server's clock only
        return httpx.Response(401, json={}) if is_expired else forward(path)

    monkeypatch.setenv("LABEL_STUDIO_API_KEY", studio.get_user_client("owner").post("/api/token/").json()["token"])
    workspace, paths = update_config(studio_workspace, studio={"url": proxy.url}), []
    assert workspace.select(2, heatmaps=False).delivery.pushed == 2
    proxy.inject_fault("", record_request, 999)
    assert not workspace.watch(once=True).finished
    assert paths[:3] == ["/api/projects/", "/api/token/refresh/", "/api/projects/"]


def test_pull_records_every_annotator_action(studio_workspace, studio):
    studio_workspace.select(9, heatmaps=False)
    tasks = studio.list_round_tasks(studio_workspace)
    marked, skipped, drafted, edited, erased, deleted, duplicated, tied, unusable = (task for _, task in tasks)
    studio.annotate_task(marked, build_result("spoof", (0.5, 0.75)))
    studio.annotate_task(skipped, build_result("spoof"), was_cancelled=True)
    studio.get_user_client("first").post(
        f"/api/tasks/{drafted['id']}/drafts", json={"result": build_result("spoof")}
    ).raise_for_status()
    edited_id, erased_id, *_ = (
        studio.annotate_task(task, build_result("spoof")) for task in (edited, erased, deleted, tied)
    )
    with studio.disable_permission_check(tied["project"]):
        studio.annotate_task(tied, build_result("bonafide"), "second")
    studio.annotate_task(unusable, build_result("unusable"))
    duplicate = studio.admin.post(
        "/api/tasks/", json={"data": duplicated["data"], "project": duplicated["project"]}
    ).json()
    studio.annotate_task(duplicate, build_result("bonafide"), "first")
    assert (studio_workspace.studio_pull().new, studio_workspace.studio_pull().new) == (8, 0)

    studio.get_user_client("first").patch(
        f"/api/annotations/{edited_id}/", json={"result": build_result("bonafide")}
    ).raise_for_status()
    studio.get_user_client("first").delete(f"/api/annotations/{erased_id}/").raise_for_status()
    studio.admin.delete(f"/api/tasks/{deleted['id']}/").raise_for_status()
    counts = studio_workspace.studio_pull()
    assert (counts.new, counts.changed, counts.withdrawn) == (0, 1, 1)
    assert [entry.label or entry.status for entry in studio_workspace.queue()] == [
        *("spoof", "pending", "pending", "bonafide", "pending", "spoof", "bonafide", "doubtful", "unusable")
    ]
    history = read_label_state(studio_workspace._context).history
    assert (history[0].annotator, history[0].round, history[0].regions) == ("first@example.org", 1, ((0.5, 0.75),))
    studio_workspace.studio_pull()
    assert read_label_state(studio_workspace._context).history == history


@pytest.mark.parametrize("fault", [502, "disconnect"])
@pytest.mark.parametrize("pattern", ["POST /api/projects/?$", r"POST .*/import\?commit", r"POST .*/import\?return"])
def test_a_failed_push_is_resumed_without_duplicates(studio_workspace, studio, proxy, pattern, fault):
    workspace = update_config(studio_workspace, studio={"url": proxy.url})
    proxy.inject_fault(pattern, fault)
    assert workspace.select(3, heatmaps=False).delivery.error
    assert proxy.times == 0
    workspace.studio_push()
    assert list_server_trials(studio, workspace) == list_queued_trials(workspace)


def test_a_project_that_the_server_created_twice_keeps_its_url(studio_workspace, studio, proxy):
    workspace = update_config(studio_workspace, studio={"url": proxy.url})
    proxy.inject_fault("POST /api/projects/?$", lambda path, forward: [forward(path), forward(path)][-1], times=2)
    url = workspace.select(1, heatmaps=False).delivery.url
    assert [(result.url, result.pushed) for result in workspace.studio_push()] == [(url, 0)]


def test_a_deleted_project_is_recreated_without_losing_labels(studio_workspace, studio):
    studio_workspace.select(3, heatmaps=False)
    studio.annotate_task(studio.list_round_tasks(studio_workspace)[0][1], build_result("spoof"))
    studio_workspace.studio_pull()
    for project in studio.get_project_ids(studio_workspace).values():
        studio.admin.delete(f"/api/projects/{project}/").raise_for_status()
    studio_workspace.studio_push()
    assert list_server_trials(studio, studio_workspace) == list_queued_trials(studio_workspace)[1:]
    assert studio_workspace.queue()[0].label == "spoof"
    assert studio.admin.get(studio.list_round_tasks(studio_workspace)[0][1]["data"]["audio"]).status_code == 200


@pytest.mark.parametrize("status", [400, 401, 502])
def test_an_http_error_names_the_cause_and_never_the_token(studio_workspace, studio, proxy, cli, status):
    workspace = update_config(studio_workspace, studio={"url": proxy.url})
    workspace.select(2, heatmaps=False, push=False)
    before = workspace.queue()
    proxy.inject_fault("", status, times=99)
    for command in ("push", "pull"):
        result = cli(workspace, "studio", command)
        assert result.code == 1 and ("personal access token" if status == 401 else str(status)) in result.err
        assert studio.credentials["token"] not in result.out + result.err
    assert workspace.queue() == before


def test_watch_resumes_after_an_outage(studio_workspace, studio, proxy, truth):
    workspace = update_config(studio_workspace, studio={"url": proxy.url})
    workspace.watch(3, once=True, heatmaps=False)
    studio.answer_all_tasks(workspace, truth)
    proxy.inject_fault("", 502, times=99)
    assert workspace.watch(once=True).pending == 3
    proxy.inject_fault("", None, 0)
    assert workspace.watch(interval=0.1).finished
    assert list_server_trials(studio, workspace) == list_queued_trials(workspace)


def test_forget_erases_nothing_while_the_server_is_unavailable(studio_workspace, proxy):
    workspace = update_config(studio_workspace, studio={"url": proxy.url})
    workspace.select(1, heatmaps=False)
    proxy.inject_fault("", 502, times=99)
    with pytest.raises(CuratorError, match="nothing was erased"):
        workspace.forget(list_queued_trials(workspace), confirm=True)
    assert len(workspace.queue()) == 1


def test_a_missing_token_is_named(studio_workspace, monkeypatch):
    monkeypatch.delenv("LABEL_STUDIO_API_KEY")
    with pytest.raises(StudioError, match="Set LABEL_STUDIO_API_KEY"):
        studio_workspace.studio_pull()
