"""Parsing Label Studio tasks from its API and its exports (JSON, JSON-MIN, CSV).

The server reuses ids and its exports omit some, so tasks and annotations are identified by their creation time.
"""

import json
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from curator.manifests.text import normalize_label
from curator.types import SKIPPED, Annotation, StudioSnapshot, format_studio_user

Json = Mapping[str, Any]


def parse_tasks(tasks: Iterable[Json], emails: Mapping[int, str] | None = None) -> StudioSnapshot:
    snapshot = StudioSnapshot()
    for task in tasks:
        if "data" not in task:
            _add_flat_row(snapshot, task)
        elif "clip_id" in task["data"]:
            _add_task(snapshot, task, emails or {})
    return snapshot


def _parse_timestamp(text: str) -> datetime:
    timestamp = datetime.fromisoformat(text)
    return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def _build_identity(clip_id: str, record: Json) -> str:
    return f"{clip_id}@{_parse_timestamp(record['created_at']).isoformat()}"


def _parse_regions(values: Iterable[Json]) -> tuple[tuple[float, float], ...]:
    artefacts = (value for value in values if "artefact" in value.get("labels", ()))
    return tuple(sorted((round(float(value["start"]), 3), round(float(value["end"]), 3)) for value in artefacts))


def _get_user_id(user: Json | int) -> object:
    return user["id"] if isinstance(user, Mapping) else user


def _add_task(snapshot: StudioSnapshot, task: Json, emails: Mapping[int, str]) -> None:
    clip_id = str(task["data"]["clip_id"])
    identity, is_complete = _build_identity(clip_id, task), True
    previous_annotators = (task.get("meta") or {}).get("heard_by", ())
    for annotation in task.get("annotations") or ():
        user, origin = annotation["completed_by"], _build_identity(clip_id, annotation)
        editor = annotation.get("updated_by") or user
        if is_overwritten := _get_user_id(editor) != _get_user_id(user):
            # Another user's edit is that user's vote, and does not delete the author's if that was already pulled.
            user, origin, is_complete = editor, f"{origin}/{_get_user_id(editor)}", False
        if annotation.get("was_cancelled") and (is_overwritten or _get_user_id(user) in previous_annotators):
            continue  # a synthetic skip that hides a second-opinion task from its first annotator
        annotator = user["email"] if isinstance(user, dict) else emails.get(user) or format_studio_user(user)
        verdict, regions = _parse_annotation(annotation, task)
        updated_at = _parse_timestamp(annotation["updated_at"])
        snapshot.annotations.append(Annotation(clip_id, annotator, verdict, updated_at, regions, origin, identity))
    if is_complete:
        snapshot.tasks[identity] = _parse_timestamp(task["updated_at"])


def _parse_annotation(annotation: Json, task: Json) -> tuple[str, tuple[tuple[float, float], ...]]:
    """Return an annotation's verdict and marked regions."""
    results = get_manual_results(annotation, task)
    choices = [
        normalize_label(str(choice))
        for result in results
        if result.get("from_name") == "verdict"
        for choice in result["value"].get("choices", ())
    ]
    verdict = choices[0] if len(choices) == 1 and not annotation.get("was_cancelled") else None
    return verdict or SKIPPED, _parse_regions(result.get("value", {}) for result in results)


def get_manual_results(annotation: Json, task: Json) -> list[Json]:
    """Return the annotation's results, without a model's predictions that were saved unedited.

    A corrected choice may keep the origin `prediction`, so its value is compared with the prediction's.
    """
    candidates = [
        item for item in (annotation.get("prediction"), *(task.get("predictions") or ())) if isinstance(item, dict)
    ]
    predictions = [item for item in candidates if annotation.get("parent_prediction") in (None, item.get("id"))]
    predicted = [result.get("value") for item in predictions for result in item.get("result") or ()]
    return [
        result
        for result in annotation.get("result") or ()
        if result.get("origin") != "prediction" or (predicted and not any(_is_same_value(result, v) for v in predicted))
    ]


def _is_same_value(result: Json, value: Json | None) -> bool:
    """The editor adds keys of its own, such as `channel`, to a predicted value."""
    return all(
        result.get("value", {}).get(key) == (value or {}).get(key) for key in ("choices", "labels", "start", "end")
    )


def _add_flat_row(snapshot: StudioSnapshot, row: Json) -> None:
    clip_id = str(row["clip_id"])
    if not row.get("annotation_id"):
        return
    region_cell = row.get("regions") or []
    regions = _parse_regions(json.loads(region_cell) if isinstance(region_cell, str) else region_cell)
    user = str(row["annotator"])
    annotator = format_studio_user(user) if user.isdecimal() else user
    verdict = normalize_label(str(row.get("verdict", ""))) or SKIPPED
    snapshot.annotations.append(
        Annotation(
            clip_id, annotator, verdict, _parse_timestamp(row["updated_at"]), regions, _build_identity(clip_id, row)
        )
    )
