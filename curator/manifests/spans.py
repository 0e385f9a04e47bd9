"""Parsing a row's channel, start and end, in any common time format."""

import re

from curator.manifests.columns import split_words
from curator.manifests.header_tables import Table
from curator.manifests.text import TableSource

_NUMBER = r"\d+(?:[.,]\d*)?|[.,]\d+"
_PLAIN_NUMBER = re.compile(r"[-+]?[\d.,\s]+([eE][-+]?\d+)?")
_CLOCK = re.compile(r"(?:(\d+) days?,? )?(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d*)?)")
_WITH_UNITS = re.compile(
    rf"(?:(\d+) ?h ?)?(?:({_NUMBER}) ?m(?:in)? ?)?(?:({_NUMBER}) ?s(?:ec(?:ond)?s?)?)?(?:({_NUMBER}) ?ms)?",
    re.IGNORECASE,
)
_TIME_FORMATS = ((_CLOCK, (86_400, 3600, 60, 1)), (_WITH_UNITS, (3600, 60, 1, 1e-3)))
_THOUSANDS_OF_MS = re.compile(r"[1-9]\d{0,2}[.,](?!000)\d{3} ?ms|[1-9]\d{0,2},000 ?ms")
_NULL_VALUES = {"", "-", "na", "n/a", "nan", "none", "null"}
_CHANNEL_NAMES = {"left": 0, "l": 0, "right": 1, "r": 1}
_ROLE_KEYWORDS = {
    "start": {"start", "starts", "begin", "begins", "beg", "onset", "offset", "from"},
    "end": {"end", "ends", "stop", "stops", "until", "to"},
}
_MAX_TIME_DIGITS = 8  # digits before the decimal point; a phone number or epoch time has more


def _parse_formatted_time(cell: str) -> float | None:
    for pattern, units in _TIME_FORMATS:
        if cell and (match := pattern.fullmatch(cell)):
            parts = zip(match.groups("0"), units, strict=True)
            return round(sum(float(part.replace(",", ".")) * unit for part, unit in parts), 6)
    return None


def _parse_time(source: TableSource, row: int, cell: str, role: str) -> float:
    if cell.replace(".", "").isdecimal() or _PLAIN_NUMBER.fullmatch(cell):  # the first test is a fast path
        return source.parse_number(row, cell, role)
    if _THOUSANDS_OF_MS.fullmatch(cell):
        raise source.build_error(row, f"the {role} '{cell}' can be read in two ways. Write it without a separator.")
    if (seconds := _parse_formatted_time(cell)) is None:
        raise source.build_error(
            row,
            f"the {role} '{cell}' is not a time in the recording, such as 83.5 or 0:01:23.5. "
            f"If that column is something else, pass --column {role}= with no name.",
        )
    return seconds


def _parse_channel(source: TableSource, row: int, cell: str) -> int | None:
    if cell.lower() in _NULL_VALUES:
        return None
    number = str(_CHANNEL_NAMES.get(cell.lower(), re.sub(r"[.,]0+$", "", cell)))
    if not number.isdecimal():
        raise source.build_error(row, f"the audio_channel '{cell}' is not a whole number, left or right.")
    return int(number)


def pop_span(
    source: TableSource, row: int, cells: dict[str, str], *, has_duration: bool
) -> tuple[int | None, float, float | None]:
    """Remove and return a row's channel, start and end. With `has_duration`, the duration determines the end."""
    channel = _parse_channel(source, row, cells.pop("audio_channel", ""))
    start_cell, end_cell = cells.pop("start", ""), cells.pop("end", "")
    duration_cell = cells.pop("duration", "") if has_duration else ""
    if _NULL_VALUES.issuperset((start_cell.lower(), end_cell.lower(), duration_cell.lower())):
        return channel, 0.0, None
    start = _parse_time(source, row, start_cell, "start") if start_cell else 0.0
    end: float | None
    if duration_cell.lower() not in _NULL_VALUES:
        end = round(start + _parse_time(source, row, duration_cell, "duration"), 6)
    else:
        end = None if end_cell.lower() in _NULL_VALUES else _parse_time(source, row, end_cell, "end")
    if start < 0 or (end is not None and end <= start):
        raise source.build_error(row, f"a segment cannot run from {start_cell or 0} to {end_cell or end} seconds.")
    return channel, start, end


def check_unassigned_span_columns(table: Table) -> None:
    """Raise if an unassigned column looks like a time or a channel: ignoring it would select the whole file."""
    for name, cells in table.sample_unassigned_columns().items():
        words, values = split_words(name), {cell.lower() for cell in cells}
        for role, keywords in _ROLE_KEYWORDS.items():
            is_missing = table.is_unassigned(role) and not table.has_duration
            if is_missing and words & keywords and all(map(_is_time_like, cells)):
                raise table.build_ambiguity_error(name, role)
        has_channel_name = words & {"channel", "ch", "side"} and not words & {"num", "count", "n", "nb"}
        has_channel_values = values <= {"0", "1", *_CHANNEL_NAMES} and values != {"1"}
        if table.is_unassigned("audio_channel") and has_channel_name and has_channel_values:
            raise table.build_ambiguity_error(name, "audio_channel")


def _is_time_like(cell: str) -> bool:
    is_number = re.fullmatch(rf"\d{{1,{_MAX_TIME_DIGITS}}}([.,]\d*)?", cell)
    return bool(is_number) or _parse_formatted_time(cell) is not None
