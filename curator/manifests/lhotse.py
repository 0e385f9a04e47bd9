"""Flattening lhotse manifests of cuts, recordings and supervisions to table rows.

They are JSON lines, so reading them does not need the `lhotse` package and its audio dependencies.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from curator.audio.locations import is_file
from curator.errors import CuratorError
from curator.manifests.columns import LABEL_NAMES, PATH_NAMES
from curator.manifests.kaldi import COMMAND_REJECTION, REJECTION_KEY
from curator.manifests.records import Record, RecordTable, parse_json
from curator.manifests.text import TextFile, normalize_label, normalize_token
from curator.types import SAMPLE_RATE

_DURATION_TOLERANCE_SECONDS = 1e-3  # rounding tolerance within which an item covers its whole recording


def is_manifest(table: RecordTable) -> bool:
    first = table.rows[0][1] if table.rows else {}
    is_cut = str(first.get("type")).endswith("Cut") or isinstance(first.get("recording"), dict)
    has_path = not set(PATH_NAMES).isdisjoint(map(normalize_token, first))
    is_supervision = {"recording_id", "start", "duration", "channel"} <= first.keys() and not has_path
    return "id" in first and (is_cut or is_supervision or isinstance(first.get("sources"), list))


def _read_recordings(supervisions: Path) -> Record:
    """Return recordings by id, from the manifest that lhotse recipes write beside the `supervisions` file."""
    path = supervisions.with_name(supervisions.name.replace("supervisions", "recordings"))
    if path == supervisions or not is_file(str(path)):
        raise CuratorError(
            f"{supervisions} holds lhotse supervisions, which name no files. Give their cuts instead, "
            "or put the two manifests side by side as NAME_supervisions.jsonl and NAME_recordings.jsonl."
        )
    return {str(recording.get("id")): recording for _, recording in parse_json(TextFile.read(path)).rows}


def flatten_manifest(table: RecordTable) -> RecordTable:
    recordings, rows = _read_recordings(table.path) if "recording_id" in table.rows[0][1] else {}, []
    for row, item in table.rows:
        try:
            rows += [(row, record) for record in _flatten_item(item, recordings)]
        except (KeyError, TypeError, AttributeError) as error:
            raise table.build_error(row, f"incomplete lhotse cut, recording or supervision ({error}).") from error
        except CuratorError as error:
            raise table.build_error(row, str(error)) from error
    return replace(table, rows=rows, is_from_recipe=True)


def _flatten_item(item: Record, recordings: Record) -> Iterator[Record]:
    if "sources" in item:
        yield from _iter_span_rows({"id": item["id"], "start": 0, "duration": item["duration"]}, item)
    elif "recording_id" in item:
        yield from _iter_span_rows(item, recordings[item["recording_id"]])
    elif "recording" not in item:
        raise CuratorError(f"a {item['type']} with no recording of its own is not read. Use save_audios() on it.")
    elif any(map(_has_label, supervisions := item.get("supervisions") or [])):
        for supervision in supervisions:  # each has its own label, and times relative to the cut
            name = supervision["id"] if len(supervisions) > 1 else item["id"]
            start = max(item["start"], item["start"] + supervision["start"])
            end = item["start"] + min(item["duration"], supervision["start"] + supervision["duration"])
            span = {"id": name, "start": start, "duration": end - start}
            yield from _iter_span_rows(_merge_items(item, supervision) | span, item["recording"])
    else:
        supervision = supervisions[0] if len(supervisions) == 1 else {}
        yield from _iter_span_rows(_merge_items(supervision, item), item["recording"])


def _merge_items(base: Record, override: Record) -> dict[str, object]:
    return {**base, **override, "custom": _get_custom_fields(base) | _get_custom_fields(override)}


def _get_custom_fields(item: Record) -> dict[str, object]:
    return {name: value for name, value in (item.get("custom") or {}).items() if not isinstance(value, dict | list)}


def _has_label(supervision: Record) -> bool:
    custom = _get_custom_fields(supervision)
    return any(normalize_token(name) in LABEL_NAMES or normalize_label(str(value)) for name, value in custom.items())


def _iter_span_rows(item: Record, recording: Record) -> Iterator[Record]:
    """Yield one row for each file or channel of `recording` that `item` covers."""
    row = {**_get_custom_fields(item), **{name: item.get(name) for name in ("speaker", "language", "gender")}}
    if item["start"] or abs(item["duration"] - recording["duration"]) > _DURATION_TOLERANCE_SECONDS:
        row |= {"start": item["start"], "end": round(item["start"] + item["duration"], 6)}
    if not all(map(_is_noop_transform, recording.get("transforms") or ())):
        row[REJECTION_KEY] = "lhotse's transforms are not applied; use save_audios() first"
    parts = list(_iter_sources(recording, item.get("channel")))
    for number, part in parts:
        name = item["id"] if len(parts) == 1 else f"{item['id']}-ch{number}"
        yield {**row, "trial": name, "recording": recording["id"], **part}


def _is_noop_transform(transform: Record) -> bool:
    """Resampling to `SAMPLE_RATE` or above has no effect, since all audio is decoded at `SAMPLE_RATE`."""
    return bool(transform["name"] == "Resample" and transform["kwargs"]["target_sampling_rate"] >= SAMPLE_RATE)


def _iter_sources(recording: Record, channel: int | list[int] | None) -> Iterator[tuple[int, Record]]:
    available = [number for source in recording["sources"] for number in source["channels"]]
    requested = available if channel is None else [channel] if isinstance(channel, int) else channel
    if not set(requested) <= set(available):
        raise CuratorError(f"the recording '{recording['id']}' has no channel {channel}; it has {available}.")
    for source in recording["sources"]:
        channels, is_file = source["channels"], source["type"] in ("file", "url")
        cells = {"path": source["source"] if is_file else recording["id"]}
        if not is_file:
            cells[REJECTION_KEY] = COMMAND_REJECTION if source["type"] == "command" else "its audio is not in a file"
        if set(channels) <= set(requested):
            yield channels[0], cells
        else:
            for number in filter(channels.__contains__, requested):
                yield number, {**cells, "audio_channel": channels.index(number)}
