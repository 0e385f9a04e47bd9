"""The Label Studio REST client. A write that the server may have applied is never retried."""

import json
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from itertools import count
from typing import Any

import httpx
from label_studio_sdk import LabelStudio
from label_studio_sdk.core.api_error import ApiError

from curator.annotation.tasks import UNANSWERED_FILTER, Json, Task, Upload, build_filter
from curator.errors import StudioError, StudioUnavailable

TOKEN_VARIABLE = "LABEL_STUDIO_API_KEY"
_PAGE_SIZE = 1000  # rows requested per page; limits the size of a response
_PROJECT_FIELDS = "id,title,description,label_config,show_instruction,created_at,created_by"
# The server applies this list to the fields of a task and to those of its annotations.
_TASK_FIELDS = (
    "id,data,meta,annotations,is_labeled,overlap,draft_exists,created_at,updated_at,updated_by,"
    "result,was_cancelled,completed_by"
)
_FILES_PER_UPLOAD = 50  # half of the 100 files per request above which the server fails
_HTTP_TIMEOUT = httpx.Timeout(120, connect=10)  # seconds per request; a heuristic
_WAIT_TIMEOUT_SECONDS = 300  # maximum wait for a rate limit or a background import; a heuristic
_POLL_SECONDS = 0.5  # interval between import status requests, and the minimum retry delay; a heuristic


def _parse_retry_after(response: httpx.Response) -> float:
    """Return the retry delay in seconds. The header contains seconds or a date (RFC 9110, section 10.2.3)."""
    header = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return float(header)
    with suppress(ValueError, TypeError):
        return (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
    return 4 * _POLL_SECONDS


class _RateLimitedClient(httpx.Client):
    """Retries after HTTP 429. The server did not process that request, so a write is safe to retry too."""

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        deadline = time.monotonic() + _WAIT_TIMEOUT_SECONDS
        while (response := super().send(request, **options)).status_code == httpx.codes.TOO_MANY_REQUESTS:
            delay = max(_POLL_SECONDS, _parse_retry_after(response))
            if time.monotonic() + delay > deadline:
                break
            time.sleep(delay)
        return response


class StudioClient:
    """Uses the SDK for authentication only: its endpoints cannot upload files, and treat any 404 as the last page."""

    def __init__(self, url: str, token: str) -> None:
        self.url, self._token = url, token
        with self._translate_errors():
            proxy_bypass = dict.fromkeys(["all://127.0.0.1", "all://localhost"])  # a proxy cannot reach our loopback
            http = _RateLimitedClient(timeout=_HTTP_TIMEOUT, mounts=proxy_bypass)
            self._sdk = LabelStudio(base_url=f"{url}/", api_key=token, httpx_client=http, max_retries=0)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Replace SDK and HTTP errors, which can quote headers, with errors that do not contain the token."""
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise StudioError(
                    f"The certificate of {self.url} is not trusted. Set SSL_CERT_FILE to its CA certificate's path."
                ) from None
            raise StudioUnavailable(f"Label Studio at {self.url} did not respond ({type(error).__name__}).") from None
        except ApiError as error:
            raise self._build_error(error.status_code or 0, error.body) from None

    def _build_error(self, status: int, body: object) -> StudioError:
        if status == 401:
            return StudioError(
                f"Label Studio at {self.url} refused the token. Set {TOKEN_VARIABLE} to a personal access token "
                "(Account & Settings), or to a legacy token if your organisation has enabled those."
            )
        if status == 429:
            return StudioUnavailable(f"The rate limit of Label Studio at {self.url} was exceeded (HTTP 429).")
        if status >= 500 or status == 408:
            return StudioUnavailable(f"Label Studio at {self.url} is unavailable (HTTP {status}).")
        if status == 413:
            return StudioError(f"A proxy at {self.url} refused an upload (HTTP 413). Raise its client_max_body_size.")
        if status < 400:
            return StudioError(f"Expected Label Studio's JSON from {self.url}, got HTTP {status}. Check studio.url.")
        detail = " ".join(str(body).replace(self._token, "***").split())[:300]
        return StudioError(f"Label Studio at {self.url} returned HTTP {status}: {detail}")

    def _send_request(self, method: str, path: str, **options: Any) -> Any:
        wrapper = self._sdk._client_wrapper
        with self._translate_errors():
            response = wrapper.httpx_client.request(f"api/{path}", method=method, **options)
            if response.status_code == httpx.codes.UNAUTHORIZED:
                # The SDK checks an access token's expiry by this machine's clock, which may be behind the server's.
                wrapper._tokens_client.discard_access_token()
                response = wrapper.httpx_client.request(f"api/{path}", method=method, **options)
            if not response.is_success or "json" not in response.headers.get("content-type", ""):
                raise ApiError(status_code=response.status_code, body=response.text)
            return response.json()

    def _fetch_pages(self, path: str, query: Json, *, rows_key: str, total_key: str) -> list[Json]:
        """Return the rows of all pages. A server may cap the page size, so only its total marks the last page."""
        rows: list[Json] = []
        for page in count(1):
            response = self._send_request("GET", path, params=query | {"page": page, "page_size": _PAGE_SIZE})
            rows += response[rows_key]
            if len(rows) >= response[total_key] or not response[rows_key]:
                break
        return rows

    def _run_import(self, project_id: int, query: Json, **body: Any) -> Json:
        """Return the import's result. Hosted and Enterprise servers return a job id, which is polled."""
        response: Json = self._send_request("POST", f"projects/{project_id}/import", params=query, **body)
        if "import" not in response:
            return response
        deadline = time.monotonic() + _WAIT_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            job: Json = self._send_request("GET", f"projects/{project_id}/imports/{response['import']}/")
            if job["status"] == "completed":
                return job
            if job["status"] == "failed":
                raise StudioError(f"An import into Label Studio at {self.url} failed: {job.get('error')}")
            time.sleep(_POLL_SECONDS)
        raise StudioUnavailable(f"Label Studio at {self.url} is still importing after {_WAIT_TIMEOUT_SECONDS} s.")

    def list_projects(self) -> list[Json]:
        query = {"include": _PROJECT_FIELDS, "ordering": "id"}
        return self._fetch_pages("projects/", query, rows_key="results", total_key="count")

    def create_project(self, settings: Json) -> Json:
        return dict(self._send_request("POST", "projects/", json=settings))

    def update_project(self, project_id: int, settings: Json) -> None:
        self._send_request("PATCH", f"projects/{project_id}/", json=settings)

    def ensure_tabs(self, project_id: int, tabs: Sequence[Json]) -> None:
        if not self._send_request("GET", "dm/views/", params={"project": project_id}):
            for tab in tabs:
                self._send_request("POST", "dm/views/", json={"project": project_id, "data": tab})

    def list_tasks(self, project_id: int, *, answered_since: datetime | None = None) -> list[Task]:
        """Return the tasks in serving order, without those that were last answered before `answered_since`."""
        view: Json = {"ordering": ["tasks:id"]}
        if answered_since:
            is_recent = build_filter("updated_at", "greater", "Datetime", f"{answered_since:%Y-%m-%dT%H:%M:%S.%fZ}")
            view["filters"] = {"conjunction": "or", "items": [UNANSWERED_FILTER, is_recent]}
        query = {"project": project_id, "fields": "all", "include": _TASK_FIELDS, "resolve_uri": False}
        rows = self._fetch_pages("tasks/", query | {"query": json.dumps(view)}, rows_key="tasks", total_key="total")
        return list(map(Task, rows))

    def import_tasks(self, project_id: int, tasks: Sequence[Json]) -> list[int]:
        return list(self._run_import(project_id, {"return_task_ids": True}, json=tasks)["task_ids"])

    def finish_task(self, task_id: int, data: Json) -> None:
        """Mark a task as labelled, so that it is no longer served. An open page can still submit its answer."""
        self._send_request("PATCH", f"tasks/{task_id}/", json={"data": data, "overlap": 0, "is_labeled": True})

    def delete_tasks(self, project_id: int, task_ids: Collection[int], *, include_answered: bool = False) -> None:
        """Delete tasks. The server filters out the answered ones, so a concurrent answer is not lost."""
        selection: Json = {"selectedItems": {"all": False, "included": list(task_ids)}}
        if not include_answered:
            selection["filters"] = {"conjunction": "and", "items": [UNANSWERED_FILTER]}
        if task_ids:  # an empty selection would delete every task
            query = {"id": "delete_tasks", "project": project_id}
            self._send_request("POST", "dm/actions/", params=query, json=selection)

    def list_own_uploads(self, project_id: int, upload_ids: Sequence[int] = ()) -> list[Upload]:
        """Return uploads of this token's account. The server does not list those of other accounts."""
        query = {"ids": json.dumps(upload_ids)} if upload_ids else {"all": "true"}
        rows = self._send_request("GET", f"projects/{project_id}/file-uploads", params=query)
        return [Upload(row["id"], row["file"]) for row in rows]

    def upload_files(self, project_id: int, files: Mapping[str, bytes]) -> list[Upload]:
        names, uploads = list(files), []
        for start in range(0, len(names), _FILES_PER_UPLOAD):
            batch = {name: (name, files[name]) for name in names[start : start + _FILES_PER_UPLOAD]}
            response = self._run_import(project_id, {"commit_to_project": False}, files=batch)
            uploads += self.list_own_uploads(project_id, response["file_upload_ids"])
        return uploads

    def delete_uploads(self, project_id: int, upload_ids: Sequence[int]) -> None:
        """Delete uploads of any account."""
        if upload_ids:
            self._send_request("DELETE", f"projects/{project_id}/file-uploads", json={"file_upload_ids": upload_ids})

    def list_members(self) -> list[Json]:
        """Return the current members. The server lists a removed member with the email 'Deleted'."""
        return [user for user in self._send_request("GET", "users/") if "@" in user["email"]]

    def get_own_email(self) -> str:
        return str(self._send_request("GET", "current-user/whoami")["email"])

    def get_invite_path(self) -> str:
        return f"/user/signup/?token={self._send_request('GET', 'invite')['token']}"
