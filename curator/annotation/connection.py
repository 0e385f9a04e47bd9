"""The workspace's Label Studio server: starting and stopping it, connecting to it, and erasing clips from it."""

import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from curator import annotation
from curator.annotation.tasks import get_upload_stem
from curator.context import Context
from curator.errors import CuratorError, StudioError, StudioUnavailable
from curator.store import rounds
from curator.store.database import get_fact

PRACTICE_FACT = "practice"  # key of the stored mapping from media stem to content key of every practice clip
_SERVER_DIRECTORY = "studio"
_SERVER_LOCK = "starting or stopping Label Studio"


@dataclass(frozen=True)
class ServerInfo:
    url: str
    email: str
    credentials: Path
    """The file with the password and token. Only its owner can read it."""


def _get_local_server(root: Path) -> "annotation.local_server.LocalServer":
    return annotation.local_server.LocalServer(root / _SERVER_DIRECTORY)


def start_server(context: Context) -> ServerInfo:
    settings = context.config.studio
    if settings.url:
        raise CuratorError(f"studio.url is '{settings.url}' in curator.toml. Clear studio.url to run a local server.")
    with context.lock_job(_SERVER_LOCK):
        server = _get_local_server(context.root)
        url = server.start(settings)
        return ServerInfo(settings.public_url or url, server.read_credentials().email, server.credentials_file)


def stop_server(context: Context) -> bool:
    with context.lock_job(_SERVER_LOCK):
        return _get_local_server(context.root).stop()


def get_invite_url(context: Context) -> str:
    client = annotation.client.StudioClient(*_get_url_and_token(context))
    return (context.config.studio.public_url or client.url) + client.get_invite_path()


def is_configured(context: Context) -> bool:
    return bool(context.config.studio.url) or (context.root / _SERVER_DIRECTORY / "credentials.json").exists()


def _get_url_and_token(context: Context) -> tuple[str, str]:
    if url := context.config.studio.url:
        variable = annotation.client.TOKEN_VARIABLE
        token = os.environ.get(variable, "").strip()
        if not token or not token.isascii() or not token.isprintable():
            raise StudioError(f"Set {variable} to your token for {url} (under Account & Settings there).")
        return url, token
    if not is_configured(context):
        raise StudioError("No Label Studio is set up. Run `curator studio up`, or set studio.url in curator.toml.")
    server = _get_local_server(context.root)
    if not (local_url := server.get_url()):
        raise StudioUnavailable("The local Label Studio is not running. Start it with `curator studio up`.")
    return local_url, server.read_credentials().token


def fetch_projects(context: Context) -> "annotation.projects.StudioProjects":
    """Return the server's current state. `context` caches the answered tasks, so that polling is incremental."""
    url, token = _get_url_and_token(context)
    public_url = context.config.studio.public_url or url

    def connect_projects() -> annotation.projects.StudioProjects:
        client = annotation.client.StudioClient(url, token)
        return annotation.projects.StudioProjects(client, context.workspace_key, context.root.name, public_url)

    projects = context.get_or_compute("studio", (url, token, public_url), connect_projects)
    with context.db.read() as tx:
        round_keys = {round_.key for round_ in rounds.list_rounds(tx)}
    projects.refresh(round_keys)
    return projects


def compute_media_stem(workspace_key: str, content_key: str) -> str:
    """Return the stem of a clip's file names on the server. Without `workspace_key` it does not identify the clip."""
    return hashlib.sha256(f"{workspace_key}{content_key}".encode()).hexdigest()[:24]


def erase_clips(context: Context, *, tokens: Collection[str], content_keys: Collection[str]) -> tuple[int, list[str]]:
    """Delete the clips' tasks and uploads, whichever account sent them. Earlier releases named uploads by token.

    Return the number of deleted tasks, and the files that a remote server no longer serves but keeps on disk.
    """
    with context.db.read() as tx:
        practice_keys = set((get_fact(tx, PRACTICE_FACT) or {}).values()).intersection(content_keys)
        # `watch` deletes the items that it withdraws, but not their uploads.
        has_watch_round = any(round_.settings["mode"] == "watch" for round_ in rounds.list_rounds(tx))
    if not (is_configured(context) and (tokens or practice_keys or has_watch_round)):
        return 0, []
    workspace_key = context.workspace_key
    stems = {*tokens, *(compute_media_stem(workspace_key, key) for key in content_keys)}
    task_count, upload_paths = fetch_projects(context).erase_media(stems)
    if context.config.studio.url:
        return task_count, upload_paths
    for path in (context.root / _SERVER_DIRECTORY / "data" / "media").glob("upload/*/*"):
        if get_upload_stem(path.name) in stems:
            path.unlink()
    return task_count, []
