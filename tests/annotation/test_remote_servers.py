"""Remote servers: behind a real nginx, shared by two leads, or with a hosted server's responses."""

import re
import shutil
import ssl
import subprocess
import time
from contextlib import contextmanager

import httpx
import psutil
import pytest

from curator import CuratorError
from curator.annotation import local_server
from curator.errors import StudioError
from kit.studio import build_result, find_free_port, update_config


def test_labels_beyond_a_capped_page_are_pulled(studio_workspace, studio, proxy, truth):
    studio_workspace.select(5, heatmaps=False)
    studio.answer_all_tasks(studio_workspace, truth)
    proxy.inject_fault(
        r"GET /api/tasks/\?", lambda path, forward: forward(re.sub(r"page_size=\d+", "page_size=2", path)), 99
    )
    assert update_config(studio_workspace, studio={"url": proxy.url}).studio_pull().new == 5


def test_background_imports_are_polled_until_complete(studio_workspace, studio, proxy):
    jobs, polls = [], []

    def simulate_hosted_server(path, forward):
        if job := re.search(r"/imports/(\d+)/", path):
            polls.append(job[1])
            is_done = polls.count(job[1]) > 1
            return httpx.Response(200, json=jobs[int(job[1])] if is_done else {"status": "in_progress"})
        jobs.append(forward(path).json() | {"status": "completed"})
        return httpx.Response(201, json={"import": len(jobs) - 1})

    workspace = update_config(studio_workspace, studio={"url": proxy.url})
    proxy.inject_fault("/import", simulate_hosted_server, 99)
    assert workspace.select(1, heatmaps=False).delivery.pushed == 1
    assert studio.admin.get(studio.list_round_tasks(workspace)[0][1]["data"]["audio"]).content.startswith(b"fLaC")

    failed = {"import": 0, "status": "failed", "error": "the disk is full"}
    proxy.inject_fault("/import", lambda *_: httpx.Response(200, json=failed), 99)
    assert "the disk is full" in workspace.select(1, heatmaps=False).delivery.error


def test_a_rate_limited_request_is_retried_after_the_requested_delay(studio_workspace, studio, proxy):
    times = []

    def limit_first_request(path, forward):
        times.append(time.monotonic())
        return httpx.Response(429, headers={"Retry-After": "1"}) if len(times) == 1 else forward(path)

    workspace = update_config(studio_workspace, studio={"url": proxy.url})
    proxy.inject_fault("POST .*/import", limit_first_request, 2)
    assert workspace.select(2, heatmaps=False).delivery.error is None
    assert times[1] - times[0] >= 1 and len(studio.list_round_tasks(workspace)) == 2
    proxy.inject_fault("", lambda *_: httpx.Response(429, headers={"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}))
    with pytest.raises(StudioError, match="429"):
        workspace.studio_pull()


def test_a_second_lead_shares_the_media_and_can_erase_it(studio_workspace, studio, monkeypatch):
    studio_workspace.select(5, heatmaps=False)
    tasks = studio.list_round_tasks(studio_workspace)
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", studio.get_user_client("colleague").post("/api/token/").json()["token"])
    assert studio_workspace.studio_push()[0].pushed == 0 and studio.list_round_tasks(studio_workspace) == tasks
    studio.annotate_task(tasks[0][1], build_result("spoof"))
    studio_workspace.close_round()
    (answered, _), (withdrawn, _) = tasks[0], tasks[-1]
    result = studio_workspace.forget([answered, withdrawn], confirm=True)
    assert (result.tasks, len(result.left_on_server)) == (1, 2)
    assert [studio.admin.get(task["data"]["audio"]).is_success for _, task in tasks] == [False, True, True, True, False]


@contextmanager
def run_nginx(directory, server_block, port, upstream):
    """Run the manual's `server` block on loopback and with a new certificate."""
    if not (executable := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        pytest.skip("nginx is not on PATH.")
    certificate = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", *certificate.split(), *names], cwd=directory, check=True, capture_output=True)
    block = server_block.replace("listen 443", f"listen 127.0.0.1:{port}").replace("http://127.0.0.1:8080", upstream)
    temporary = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (directory / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}\n"
        f"http {{ access_log off; {temporary} ssl_certificate cert.pem; ssl_certificate_key key.pem;\n{block}}}"
    )
    with subprocess.Popen([executable, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            yield directory / "cert.pem"
        finally:
            process.terminate()


def test_the_documented_tls_proxy_under_a_path_prefix(studio_workspace, studio, repository, tmp_path, monkeypatch):
    (server_block,) = re.findall(r"```nginx\n(.*?)```", (repository / "docs/label-studio.md").read_text(), re.DOTALL)
    port = find_free_port()
    public_url = f"https://127.0.0.1:{port}/labels"
    with run_nginx(tmp_path, server_block, port, studio.url) as certificate:
        try:
            studio.host.studio_down()
            proxied = studio.host.using(studio={"public_url": public_url})
            assert proxied.studio_up().url == public_url
            workspace = update_config(
                studio_workspace, studio={"url": public_url, "annotators": ["remote@example.org"]}
            )
            with pytest.raises(StudioError, match="certificate"):
                workspace.studio_pull()
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            queue_url = workspace.select(1).delivery.url

            ssl_context = ssl.create_default_context(cafile=certificate)
            origin = {
                "base_url": public_url.removesuffix("/labels"),
                "headers": {"Referer": public_url},
                "verify": ssl_context,
            }
            sign_in = studio.create_client(**origin).get(queue_url, follow_redirects=True)
            assert sign_in.is_success and sign_in.url.params["next"].startswith("/labels/projects/")
            client, response = studio.sign_up("remote@example.org", proxied.studio_invite(), **origin)
            assert response.headers["Location"].startswith("/labels/")
            ((_, task),) = studio.list_round_tasks(workspace)
            assert all(client.get(task["data"][key]).is_success for key in ("audio", "heatmap", "excerpt"))
            client.post(f"/labels/api/tasks/{task['id']}/annotations/", json={"result": build_result("spoof")})
            assert workspace.studio_pull().new == 1
        finally:
            studio.host.studio_down()
            # Under load, a new process briefly has an empty command line.
            real_cmdline, empty_cmdlines = psutil.Process.cmdline, iter([[]] * 5)
            monkeypatch.setattr(psutil.Process, "cmdline", lambda process: next(empty_cmdlines, real_cmdline(process)))
            assert studio.host.studio_up().url == studio.url


def test_an_unsupported_python_version_is_reported(empty_workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(local_server, "user_cache_path", lambda *_, **__: tmp_path)
    monkeypatch.setattr(local_server, "_MAX_PYTHON_VERSION", (3, 9))  # no interpreter can satisfy that
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    with pytest.raises(CuratorError, match=r"Label Studio needs Python 3\.10 to"):
        empty_workspace.studio_up()
