"""Reading Label Studio export files, of curator's tasks or of an external project."""

import base64
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from curator.audio.locations import AUDIO_SUFFIXES
from curator.errors import CuratorError
from curator.manifests import studio_tasks
from curator.manifests.columns import ColumnRoles, format_names
from curator.manifests.header_tables import Rows, Table, find_table
from curator.manifests.listings import AudioList
from curator.manifests.records import Record, RecordTable, format_cell
from curator.manifests.row_counts import RowCounts
from curator.manifests.spans import check_unassigned_span_columns
from curator.manifests.text import TableSource, TextFile, normalize_label, normalize_token
from curator.types import SKIPPED, StudioSnapshot, format_studio_user

_FLAT_COLUMNS = {"annotation_id": ("annotationid",), "created_at": ("createdat",), "clip_id": ("clipid",)}
_METADATA_COLUMNS = {"id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement"}
_UPLOAD_PREFIX = re.compile(r".*/upload/\d+/(?:[0-9a-f]{8}-)?")  # the server puts a random prefix on an upload's name

_ControlValue = tuple[str, Record]
"""A control's name, and the value of one choice or marked region in it."""
_TaskAnnotation = tuple[int, str, list[_ControlValue]]
"""The row number, the annotator and the annotation's control values."""
_NO_LABEL = "with no label by a person"


def read_export(source: TextFile | RecordTable, roles: ColumnRoles) -> StudioSnapshot | AudioList | None:
    """Return a snapshot for curator's tasks, label rows for an external project, or None if `source` is no export.

    Each label counts as a row, and so does each annotation or task that has none.
    """
    if not (tasks := _read_tasks(source)):
        return None
    try:
        annotations = [(row, *annotation) for row, task in tasks for annotation in _iter_annotations(task)]
        table = _read_task_data(source, tasks, roles)
        has_spans = table.column_indices.keys() & {"start", "end", "audio_channel"}
        if has_spans or "clip_id" not in table.header or not _has_only_verdicts(annotations):
            return AudioList(source, list(_iter_label_rows(source, table, annotations, roles)), [], table)
        for row, task in tasks:
            label_count = sum(vote.verdict != SKIPPED for vote in studio_tasks.parse_tasks([task]).annotations)
            source.counts.read += label_count
            source.counts.used += label_count
            for _ in range(len(task.get("annotations") or [None]) - label_count):
                source.skip_row(row, _NO_LABEL)
        check_unassigned_span_columns(table)
        return studio_tasks.parse_tasks(task for _, task in tasks)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise CuratorError(f"{source} is not a complete Label Studio export ({error!r}).") from error


def _read_tasks(source: TextFile | RecordTable) -> list[tuple[int, Record]]:
    if isinstance(source, RecordTable):
        names = set(source.get_header())
        return source.rows if {"data", "annotations"} <= names or {"annotation_id", "created_at"} <= names else []
    table = find_table(replace(source, counts=RowCounts()), ColumnRoles(_FLAT_COLUMNS))
    return list(table.iter_rows()) if table and {"annotation_id", "created_at"} <= table.column_indices.keys() else []


def _read_task_data(source: TableSource, tasks: list[tuple[int, Record]], roles: ColumnRoles) -> Table:
    """Return the tasks' data as a table, whose columns name the audio and its span."""
    aliases = {**roles.aliases, "trial": ("clipid", "trial"), "label": ()}
    overrides = {role: name for role, name in roles.overrides.items() if role != "label"}
    data = RecordTable(source.path, [(row, task.get("data", task)) for row, task in tasks])
    table = find_table(data, replace(roles, aliases=aliases, overrides=overrides))
    assert table  # records always have a header
    return table


def _has_only_verdicts(annotations: list[_TaskAnnotation]) -> bool:
    """Return whether the labels, if any, are in curator's `verdict` control."""
    choices = {(name, choice) for *_, values in annotations for name, value in values for choice in _get_choices(value)}
    has_verdicts = any(control == "verdict" and normalize_label(choice) for control, choice in choices)
    return has_verdicts or all(control == "regions" for control, _ in choices)


def _iter_label_rows(source: TableSource, table: Table, annotations: list[_TaskAnnotation], roles: ColumnRoles) -> Rows:
    all_values = [control_value for *_, values in annotations for control_value in values]
    controls, data = _find_label_controls(source, all_values, roles.overrides.get("label")), dict(table.iter_rows())
    for row, annotator, values in annotations:
        labels = [
            {"label": choice, **{name: str(value[name]) for name in ("start", "end") if name in value}}
            for control, value in values
            for choice in _get_choices(value)
            if control in controls and (normalize_label(choice) or "start" not in value)  # a region may mark noise
        ]
        if not labels:
            source.skip_row(row, _NO_LABEL)
        for cells in labels:
            source.counts.read += 1
            reference = _get_audio_reference(source, row, data.get(row, {}), prefers_path="path" in roles.overrides)
            if "start" in cells and reference.get("start", "").strip("0."):
                raise source.build_error(
                    row,
                    "both the task's data and a region give a start. If the region's times count from the start of "
                    "the file, pass --column start= --column end= with no names.",
                )
            yield row, {**reference, **cells, "annotator": annotator} | ({"duration": ""} if "start" in cells else {})


def _iter_annotations(task: Record) -> Iterator[tuple[str, list[_ControlValue]]]:
    """Yield each annotation's annotator and values. Skips, superseded annotations and unanswered tasks have none."""
    if "data" not in task and task.get("annotation_id"):
        yield _get_annotator_name(task["annotator"]), list(_iter_flat_values(task))
        return
    annotators = set()
    for annotation in sorted(task.get("annotations") or [{}], key=lambda item: item.get("updated_at") or "")[::-1]:
        annotator = _get_annotator_name(annotation.get("completed_by"))
        if annotation.get("was_cancelled") or annotator in annotators:
            yield annotator, []
        else:
            annotators.add(annotator)
            results = studio_tasks.get_manual_results(annotation, task)
            yield annotator, [(result["from_name"], result["value"]) for result in results if "value" in result]


def _get_annotator_name(user: Any) -> str:
    name = format_cell((user.get("email") or user["id"]) if isinstance(user, dict) else user).removesuffix(".0")
    return format_studio_user(name) if name.isdecimal() else name


def _iter_flat_values(row: Record) -> Iterator[_ControlValue]:
    """Yield control values from a JSON-MIN or CSV row, where a cell is a single choice or JSON."""
    for control, cell in row.items():
        if control in _METADATA_COLUMNS or not cell:
            continue
        value = json.loads(cell) if isinstance(cell, str) and cell.startswith(('[{"', '{"')) else cell
        for part in value if isinstance(value, list) else [value]:
            yield control, part if isinstance(part, dict) else {"choices": [part]}


def _get_choices(value: Record) -> list[str]:
    return [str(choice) for choice in value.get("choices") or value.get("labels") or ()]


def _find_label_controls(source: TableSource, values: list[_ControlValue], control_name: str | None) -> set[str]:
    """Return the names of the control that labels whole files and of the one that labels regions."""
    choices = sorted({choice for _, value in values for choice in _get_choices(value)})
    if not choices:
        raise CuratorError(f"{source} is a Label Studio export with no answers by a person in it.")
    if control_name:
        matches = {
            (control, False) for control, _ in values if normalize_token(control) == normalize_token(control_name)
        }
    else:
        matches = {
            (control, "start" in value) for control, value in values if any(map(normalize_label, _get_choices(value)))
        }
    if len(matches) > len({is_region for _, is_region in matches}) or (control_name and not matches):
        controls = format_names(sorted({control for control, _ in matches or values}))
        raise CuratorError(f"{source} has answers under {controls}. Name one with --column label=NAME.")
    if not matches:
        raise CuratorError(
            f"{source}: none of its answers is a label ({format_names(choices)}). Use bonafide (real) or spoof (fake)."
        )
    return {control for control, _ in matches}


def _get_audio_reference(source: TableSource, row: int, data: dict[str, str], *, prefers_path: bool) -> dict[str, str]:
    """Return the cells that identify a task's audio and its span."""
    span: dict[str, str] = {role: data[role] for role in ("start", "end", "duration", "audio_channel") if role in data}
    if data.get("trial") and not prefers_path:
        return {"trial": data["trial"], **span}
    urls = (cell for cell in data.values() if _url_to_path(cell).lower().endswith(AUDIO_SUFFIXES))
    if not (url := data.get("path") or next(urls, None)):
        raise source.build_error(row, f"no audio file among: {format_names(data)}. Pass --column path=NAME.")
    return {"path": _url_to_path(url), **span}


def _url_to_path(url: str) -> str:
    """Return the file path or cloud address in the URL at which Label Studio serves a file."""
    parts = urlsplit(url)
    if parts.path.rstrip("/").endswith("/data/local-files"):
        return parse_qs(parts.query)["d"][0]
    if encoded := parse_qs(parts.query).get("fileuri"):  # the server's proxy for cloud storage
        return encoded[0] if "://" in encoded[0] else base64.urlsafe_b64decode(encoded[0]).decode()
    if _UPLOAD_PREFIX.match(parts.path):
        return unquote(_UPLOAD_PREFIX.sub("", parts.path))
    return f"{parts.scheme}://{parts.netloc}{unquote(parts.path)}" if parts.scheme in ("http", "https") else url
