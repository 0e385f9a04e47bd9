"""A permission check for annotations, and the middleware that adds `labelling.js` to the server's pages."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from django.apps import apps

_SCRIPT = Path(__file__).with_name("labelling.js").read_text(encoding="utf-8")
_QUEUE_MARKER = re.compile(r"curator-[0-9a-f]+-(?:shared|for-([0-9a-f]+))")  # as written by annotation/projects.py
_TASK_ROUTES = {"task-annotations", "task-drafts", "task-annotations-drafts"}
_ANNOTATION_ROUTES = {"annotation-detail", "annotation-convert-to-draft"}


class AuthorPermission:
    """Only a queue's owner answers in it, and only its author edits an annotation. The lead may also delete one."""

    message = "This answer belongs to another annotator. Open the project with your own name."

    def has_permission(self, request: Any, view: Any) -> bool:
        route = request.resolver_match
        if request.method in ("GET", "HEAD", "OPTIONS") or route.url_name not in _TASK_ROUTES | _ANNOTATION_ROUTES:
            return True
        is_annotation = route.url_name in _ANNOTATION_ROUTES
        model = apps.get_model("tasks", "Annotation" if is_annotation else "Task")
        target = model.objects.filter(pk=route.kwargs["pk"]).first()
        if not (target and (marker := _QUEUE_MARKER.search(target.project.label_config or ""))):
            return True
        if is_annotation:
            is_deleted_by_lead = request.method == "DELETE" and request.user.id == target.project.created_by_id
            return is_deleted_by_lead or request.user.id == target.completed_by_id
        return not marker[1] or bytes.fromhex(marker[1]).decode().lower() == request.user.email.lower()

    def has_object_permission(self, request: Any, view: Any, target: Any) -> bool:
        return True


def create_script_middleware(get_response: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def insert_script(request: Any) -> Any:
        response = get_response(request)
        is_page = not response.streaming and response.get("Content-Type", "").startswith("text/html")
        if is_page and b'id="app-settings"' in response.content:
            tag = f'<script nonce="{getattr(request, "csp_nonce", "")}">{_SCRIPT}</script></head>'
            response.content = response.content.replace(b"</head>", tag.encode(), 1)
        return response

    return insert_script
