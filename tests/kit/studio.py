"""A real Label Studio on loopback, simulated annotators for it, and a proxy that injects faults."""

import json
import re
import secrets
import shutil
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from curator import Workspace
from curator.labels.state import read_label_state
from curator.store import rounds
from curator.store.database import set_fact


def find_free_port():
    with socket.socket() as test_socket:
        test_socket.bind(("127.0.0.1", 0))
        return test_socket.getsockname()[1]


def update_config(workspace, **settings):
    """Write `settings` to curator.toml, and return the reopened workspace."""
    (workspace.root / "curator.toml").write_text(workspace.config.with_overrides(**settings).to_toml())
    return Workspace(workspace.root)


def assign_unique_key(workspace):
    """Give a copied workspace its own key, so that it does not share the original's projects."""
    with workspace._context.db.write() as tx:
        set_fact(tx, "key", secrets.token_hex(8))
    return workspace


def set_annotators(workspace, *names):
    return update_config(workspace, studio={"annotators": [f"{name}@example.org" for name in names]})


def build_result(choice, *regions):
    region_results = [
        {"from_name": "regions", "to_name": "audio", "type": "labels", "value": span | {"labels": ["artefact"]}}
        for span in ({"start": start, "end": end} for start, end in regions)
    ]
    return [
        *region_results,
        {"from_name": "verdict", "to_name": "audio", "type": "choices", "value": {"choices": [choice]}},
    ]


def read_votes(workspace):
    """Return {annotator name: verdict} for each queue item."""
    state = read_label_state(workspace._context)
    return [
        {vote.annotator.partition("@")[0]: vote.verdict for vote in state.get_votes(item.content_key)}
        for item in state.items
    ]


class Studio:
    """The local server of the workspace `host`. Other workspaces connect to it as to a remote server."""

    def __init__(self, host):
        self.host, server = host, host.studio_up()
        self.url, self.credentials = server.url, json.loads(server.credentials.read_text())
        self.admin = self.create_client(headers={"Authorization": f"Token {self.credentials['token']}"})
        self._user_clients = {"admin": self.admin}

    def create_client(self, **options):
        return httpx.Client(trust_env=False, timeout=60, **{"base_url": self.url} | options)

    def sign_up(self, email, url, **options):
        client = self.create_client(**options)
        client.get(url)
        form = {"email": email, "password": "a long passphrase 7", "csrfmiddlewaretoken": client.cookies["csrftoken"]}
        return client, client.post(url, data=form)

    def get_user_client(self, name):
        """Return an authenticated client. Sign up, or sign in if a browser has created the account."""
        if name not in self._user_clients:
            self._user_clients[name], response = self.sign_up(f"{name}@example.org", self.host.studio_invite())
            if response.status_code != 302:
                self._user_clients[name], response = self.sign_up(f"{name}@example.org", "/user/login/")
            assert response.status_code == 302
        return self._user_clients[name]

    def get_project_ids(self, workspace):
        """Return project ids by role: 'media', 'shared', 'practice', or the name of the queue's owner."""
        query = {"page_size": 100, "include": "id,label_config", "ordering": "-id"}  # the server's largest page
        marker, project_ids = rf"curator-{workspace._context.workspace_key}(?:-for-(\w+)|-(\w+))?", {}
        for project in reversed(self.admin.get("/api/projects/", params=query).json()["results"]):
            if match := re.search(marker, project["label_config"]):
                owner = match[1] and bytes.fromhex(match[1]).decode().partition("@")[0]
                project_ids[owner or match[2] or "media"] = project["id"]
        return project_ids

    def list_project_tasks(self, project):
        query = {"project": project, "fields": "all", "page_size": 1000}
        return sorted(self.admin.get("/api/tasks/", params=query).json()["tasks"], key=lambda task: task["id"])

    def list_round_tasks(self, workspace, number=None):
        """Return (trial, task) pairs by rank, without withdrawn tasks. task['owner'] is the owner of its queue."""
        with workspace._context.db.read() as tx:
            items = {item.token: item for item in rounds.list_items(tx, rounds.find_round(tx, number).number)}
        pairs = [
            (items[task["data"]["clip_id"]], task | {"owner": "first" if role == "shared" else role})
            for role, project in self.get_project_ids(workspace).items()
            for task in self.list_project_tasks(project)
            if task["data"].get("clip_id") in items and "withdrawn" not in task["data"]["note"]
        ]
        return [(item.trial, task) for item, task in sorted(pairs, key=lambda pair: pair[0].rank)]

    def get_next_task(self, workspace, user, queue=None):
        """Return the task that 'Label All Tasks' serves to `user` from `queue` (default: the user's own)."""
        project_id = self.get_project_ids(workspace)[queue or user]
        response = self.get_user_client(user).get(f"/api/projects/{project_id}/next/")
        return None if response.status_code == 404 else response.raise_for_status().json()

    def annotate_task(self, task, result, user=None, **fields):
        client = self.get_user_client(user or task["owner"])
        response = client.post(f"/api/tasks/{task['id']}/annotations/", json={"result": result, **fields})
        return response.raise_for_status().json()["id"]

    @contextmanager
    def disable_permission_check(self, project_id):
        """Make a project behave as on a server without the extension, which identifies queues by their marker."""
        url = f"/api/projects/{project_id}/"
        config = self.admin.get(url).json()["label_config"]
        self.admin.patch(url, json={"label_config": config.replace("curator-", "other-")}).raise_for_status()
        yield
        self.admin.patch(url, json={"label_config": config}).raise_for_status()

    def answer_all_tasks(self, workspace, truth):
        for trial, task in self.list_round_tasks(workspace):
            if not task["annotations"]:
                self.annotate_task(task, build_result(truth[trial]))


@pytest.fixture(scope="session")
def studio(template, tmp_path_factory):
    host = Workspace(shutil.copytree(template.root, tmp_path_factory.mktemp("studio") / "host"))
    host = update_config(host, studio={"port": find_free_port()})
    try:
        yield Studio(host)
    finally:
        host.studio_down()


@pytest.fixture
def studio_workspace(workspace, studio, monkeypatch):
    """A workspace that connects to the server with a token, with one annotator."""
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", studio.credentials["token"])
    return set_annotators(update_config(assign_unique_key(workspace), studio={"url": studio.url}), "first")


class FaultyProxy(ThreadingHTTPServer):
    """Forwards to the real server. The first `times` requests that match `pattern` get `fault`."""

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _ForwardingHandler)
        self.upstream = httpx.Client(base_url=target, trust_env=False, timeout=60)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.inject_fault("", None, 0)

    def inject_fault(self, pattern, fault, times=1):
        """`fault` is an HTTP status, 'disconnect' (after the server has processed the request), or a function.

        The function receives the request's path and a forwarding function, and returns the response.
        """
        self.pattern, self.fault, self.times = pattern, fault, times


class _ForwardingHandler(BaseHTTPRequestHandler):
    def forward_request(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = proxy.fault if proxy.times and re.search(proxy.pattern, f"{self.command} {self.path}") else None
        proxy.times -= fault is not None

        def send_upstream(path):
            return proxy.upstream.request(self.command, path, content=body, headers=dict(self.headers))

        if isinstance(fault, int):
            response = httpx.Response(fault, json={"detail": f"refused {self.headers['Authorization']}"})
        else:
            response = fault(self.path, send_upstream) if callable(fault) else send_upstream(self.path)
        if fault != "disconnect":
            self.send_response(response.status_code)
            for name in ("Content-Type", "Retry-After"):
                self.send_header(name, response.headers.get(name, ""))
            self.end_headers()
            self.wfile.write(response.content)

    do_GET = do_POST = do_PATCH = do_DELETE = forward_request

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(studio):
    with FaultyProxy(studio.url) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
