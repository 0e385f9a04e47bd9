"""A workspace's Label Studio projects: one persistent queue per annotator, and one project for the media files.

No server id is stored, because the server reuses ids and can be replaced. Projects are identified by a marker in their
labelling configuration, and tasks by the token of their queue item.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from urllib.parse import urlsplit

from curator.annotation import pages
from curator.annotation.client import StudioClient
from curator.annotation.media import MediaProject
from curator.annotation.tasks import Json, Task, get_upload_stem
from curator.manifests import studio_tasks
from curator.types import StudioSnapshot

_MEDIA, _SHARED, _PRACTICE, _PERSONAL = "", "-shared", "-practice", "-for-"  # the role suffixes of a marker
_MARKER = re.compile(r"curator-([0-9a-f]+)([\w-]*)")
_COMPARED_SETTINGS = {"description", "show_instruction", "label_config"}  # a project is updated if one differs
_MAX_OPEN_TASKS = 3  # a queue's first task, plus those that a fast annotator reaches during a sync; a heuristic
_COMMIT_DELAY = timedelta(minutes=1)  # assumed maximum lag between a change's timestamp and its visibility
_MAX_FINISHED_PER_SYNC = 25  # limits requests: each finished task costs one, and only updates the progress bar


@dataclass
class TaskQueue:
    """A project in which annotators answer tasks."""

    project_id: int
    url: str
    owner: str  # an email address; empty for a shared queue
    is_persistent: bool  # False for the per-round projects of earlier releases, which are drained but never refilled
    tasks: dict[int, Task] = field(default_factory=dict)
    notices: dict[int, str] = field(default_factory=dict)  # the HTML of each placeholder task, by task id

    @property
    def pending_tasks(self) -> list[Task]:
        served = (task for _, task in sorted(self.tasks.items()) if task.token and task.is_served)
        return [task for task in served if not (self.owner and task.has_annotations)]


class StudioProjects:
    """The projects of one workspace on one server. Call `refresh` before any other method."""

    def __init__(self, client: StudioClient, workspace_key: str, workspace_name: str, public_url: str) -> None:
        self._client, self._key, self._workspace_name, self.url = client, workspace_key, workspace_name, public_url
        self._projects: list[Json] = []
        self._queues: dict[tuple[int, str], TaskQueue] = {}
        self._members: list[Json] = []
        self._own_email = client.get_own_email()

    @property
    def queues(self) -> list[TaskQueue]:
        return list(self._queues.values())

    @property
    def round_queues(self) -> list[TaskQueue]:
        return [queue for queue in self.queues if not queue.is_persistent]

    @property
    def lead_email(self) -> str:
        """The email of the account that first sent this workspace's tasks."""
        media = self._find_project(_MEDIA)
        return str(((media and media["created_by"]) or {}).get("email", self._own_email))

    @property
    def last_activity(self) -> dict[str, datetime | None]:
        """When each member last wrote or requested a task. None for the token's account, which polling keeps active."""
        times = {user["email"]: datetime.fromisoformat(user["last_activity"]) for user in self._members}
        return {**times, self._own_email: None}

    def refresh(self, round_keys: Collection[str]) -> None:
        """Fetch projects, members and tasks, except tasks that were answered before the previous refresh."""
        self._projects, self._members = self._client.list_projects(), self._client.list_members()
        previous_queues, self._queues = self._queues, {}
        for project in self._projects:
            key, role = _parse_marker(project)
            if key in round_keys or (key == self._key and role.startswith((_SHARED, _PERSONAL))):
                identity = project["id"], project["created_at"]
                queue = previous_queues.get(identity) or self._build_queue(project)
                self._refresh_queue(queue)
                self._queues[identity] = queue

    def _build_queue(self, project: Json) -> TaskQueue:
        key, role = _parse_marker(project)
        owner = bytes.fromhex(role.partition(_PERSONAL)[2]).decode()
        # `labeling=1` opens the next task directly but bypasses task locks, which a shared queue needs.
        url = f"{self.url}/projects/{project['id']}/data/" + ("?labeling=1" if owner else "")
        return TaskQueue(project["id"], url, owner, is_persistent=key == self._key)

    def _refresh_queue(self, queue: TaskQueue) -> None:
        answered = {task.id: task for task in queue.tasks.values() if task.answer_count}
        since = max(task.updated_at for task in answered.values()) - _COMMIT_DELAY if answered else None
        fetched = self._client.list_tasks(queue.project_id, answered_since=since)
        queue.tasks = answered | {task.id: task for task in fetched}
        placeholders = (task for task in fetched if task.data.get("audio") == "")
        queue.notices = {task.id: "" if task.has_annotations else task.data["note"] for task in placeholders}

    def build_snapshot(self) -> StudioSnapshot:
        """Return the answers and skips, except those that someone other than their author has edited.

        A missing annotation withdraws a vote only if the queue's owner or the lead deleted it.
        """
        emails, lead_email = {user["id"]: user["email"] for user in self._members}, self.lead_email
        authoritative, externally_edited = list[Json](), list[Json]()
        for queue in self.queues:
            for task in queue.tasks.values():
                authentic = list(filter(_is_authentic, task.json["annotations"]))
                editors = {emails.get(editor["user_id"]) for editor in task.json["updated_by"]}
                is_overwritten = len(authentic) < len(task.json["annotations"])
                has_other_editor = is_overwritten or (queue.owner and editors - {queue.owner, lead_email})
                filtered = task.json | {"annotations": list(filter(_has_decision, authentic))}
                (externally_edited if has_other_editor else authoritative).append(filtered)
        snapshot = studio_tasks.parse_tasks(authoritative, emails)
        snapshot.annotations.extend(studio_tasks.parse_tasks(externally_edited, emails).annotations)
        return snapshot

    def _find_project(self, role: str) -> Json | None:
        """Return the latest match. If its database is locked, the server retries a creation and leaves a duplicate."""
        matches = [project for project in self._projects if _parse_marker(project) == (self._key, role)]
        return matches[-1] if matches else None

    def _ensure_project(self, role: str, settings: Json) -> Json:
        project = self._find_project(role)
        if project is None:
            project = self._client.create_project(settings)
            self._projects.append(project)
        if any(project[name] != settings[name] for name in settings.keys() & _COMPARED_SETTINGS):
            self._client.update_project(project["id"], settings)
            project.update(settings)
        return project

    def _format_marker(self, role: str) -> str:
        return f"curator-{self._key}{role}"

    def ensure_media_project(self) -> MediaProject:
        settings = pages.build_media_settings(self._format_marker(_MEDIA), self._workspace_name)
        tasks = (task for queue in self.queues for task in queue.tasks.values())
        return MediaProject(self._client, self._ensure_project(_MEDIA, settings)["id"], urlsplit(self.url).path, tasks)

    def ensure_queue(self, owner: str, *, show_guide: bool) -> TaskQueue:
        """Return the queue of `owner`, or the shared queue if `owner` is empty. Create it if necessary."""
        role = _PERSONAL + owner.encode().hex() if owner else _SHARED
        build_settings = pages.build_personal_settings if owner else pages.build_shared_settings
        settings = build_settings(self._format_marker(role), self._workspace_name, owner or self.lead_email)
        project = self._ensure_project(role, settings | {"show_instruction": show_guide})
        return self._queues.setdefault((project["id"], project["created_at"]), self._build_queue(project))

    def append_tasks(self, queue: TaskQueue, tasks: Sequence[Json], *, notice: str = "") -> None:
        """Append `tasks`, then a placeholder task that shows `notice` instead of 'No more tasks'."""
        if not tasks and list(queue.notices.values()) == ([notice] if notice else []):
            return
        placeholder = [_build_placeholder(notice)] if notice else []
        if new_tasks := [*tasks, *placeholder]:
            task_ids = self._client.import_tasks(queue.project_id, new_tasks)
            self._client.ensure_tabs(queue.project_id, pages.QUEUE_TABS)
            self._client.delete_tasks(queue.project_id, queue.notices, include_answered=True)
        else:
            self._delete_tasks(queue.project_id, [queue.tasks[id_] for id_ in queue.notices], include_answered=True)
        queue.notices = {max(task_ids): notice} if notice else {}

    def get_head_tasks(self, queue: TaskQueue, count: int) -> list[Task]:
        """Return the first `count` pending tasks, plus one for each additional user of a shared queue."""
        return queue.pending_tasks[: count + (0 if queue.owner else len(self._members) - 1)]

    def remove_tasks(self, queue: TaskQueue, tasks: Sequence[Task]) -> None:
        """Stop serving `tasks`. A task that may be open is finished instead of deleted, so its answer is not lost."""
        open_ids = {task.id for task in self.get_head_tasks(queue, _MAX_OPEN_TASKS)}
        retained = {task.id: task for task in tasks if task.id in open_ids or task.has_annotations or task.has_draft}
        for task in retained.values():
            self._client.finish_task(task.id, task.data | {"note": pages.WITHDRAWN_NOTE + task.data.get("note", "")})
        self._delete_tasks(queue.project_id, [task for task in tasks if task.id not in retained])
        for task in tasks:
            del queue.tasks[task.id]

    def finish_answered_tasks(self, queue: TaskQueue) -> None:
        """Mark answered tasks as labelled. The server does not, because a personal queue allows many annotations."""
        answered = [task for task in queue.tasks.values() if queue.owner and task.is_served and task.has_annotations]
        for task in answered[:_MAX_FINISHED_PER_SYNC]:
            self._client.finish_task(task.id, task.data)
            task.json["is_labeled"] = True

    def _delete_tasks(self, project_id: int, tasks: Sequence[Task], *, include_answered: bool = False) -> None:
        """Delete `tasks`, and create a tombstone task in the media project.

        The tombstone keeps their upload ids for `erase_media`. It also has a higher id than they do: on SQLite the
        server would otherwise reuse their ids, and an answer from a stale page would be attached to another clip.
        """
        if tasks:
            uploads = list(map(list, sorted({upload for task in tasks for upload in task.uploads})))
            tombstone = {"data": {"note": "A record of withdrawn clips."}, "meta": {"uploads": uploads}}
            self._client.import_tasks(self.ensure_media_project().project_id, [tombstone])
            self._client.delete_tasks(project_id, [task.id for task in tasks], include_answered=include_answered)

    def replace_practice_tasks(self, tasks: Sequence[Json]) -> str:
        """Replace the tasks of the practice project, and return its URL."""
        settings = pages.build_practice_settings(self._format_marker(_PRACTICE), self._workspace_name)
        project_id = self._ensure_project(_PRACTICE, settings)["id"]
        self._delete_tasks(project_id, self._client.list_tasks(project_id), include_answered=True)
        notice = pages.format_link_notice("That was the last practice clip.", self.url)
        self._client.import_tasks(project_id, [*tasks, _build_placeholder(notice)])
        self._client.ensure_tabs(project_id, pages.PRACTICE_TABS)
        return f"{self.url}/projects/{project_id}/data/?labeling=1"

    def erase_media(self, stems: Collection[str]) -> tuple[int, list[str]]:
        """Delete the uploads with these `stems`, and the tasks that reference them.

        Return the number of deleted tasks, and the uploads' paths in the server's media directory.
        """
        project_ids = {project["id"] for project in self._projects if _parse_marker(project)[0] == self._key}
        project_ids.update(queue.project_id for queue in self.queues)
        tasks_by_project = {project_id: self._client.list_tasks(project_id) for project_id in project_ids}
        media_ids = [project["id"] for project in self._projects if _parse_marker(project) == (self._key, _MEDIA)]
        uploads = {upload for tasks in tasks_by_project.values() for task in tasks for upload in task.uploads}
        uploads.update(upload for project_id in media_ids for upload in self._client.list_own_uploads(project_id))
        matching_uploads = [upload for upload in uploads if get_upload_stem(upload.path) in stems]
        for project_id in media_ids:
            self._client.delete_uploads(project_id, [upload.id for upload in matching_uploads])
        paths, task_count = {upload.path for upload in matching_uploads}, 0
        for project_id, tasks in tasks_by_project.items():
            matching_tasks = [task for task in tasks if get_upload_stem(task.audio_url) in stems]
            self._delete_tasks(project_id, matching_tasks, include_answered=True)
            task_count += len(matching_tasks)
            urls = (str(value) for task in matching_tasks for key, value in task.data.items() if key != "note")
            paths.update(url.partition("/data/")[2] for url in urls if get_upload_stem(url) in stems)
        self._queues = {}
        return task_count, sorted(paths)


def _build_placeholder(notice: str) -> Json:
    return {"data": {"audio": "", "excerpt": "", "heatmap": "", "note": notice}}


def _is_authentic(annotation: Json) -> bool:
    """Return whether the annotation's last editor is its author."""
    return annotation.get("updated_by") in (None, annotation["completed_by"])


def _has_decision(annotation: Json) -> bool:
    """Return whether the annotation is a skip or has a verdict. The server's API also accepts other annotations."""
    results = annotation["result"] or ()
    return annotation["was_cancelled"] or any(result.get("from_name") == "verdict" for result in results)


def _parse_marker(project: Json) -> tuple[str, str]:
    """Return a project's workspace or round key, and its role. Earlier releases put the marker in the description."""
    match = _MARKER.search(f"{project['label_config']} {project['description']}")
    return (match[1], match[2]) if match else ("", "")
