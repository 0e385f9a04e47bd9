"""Reading text files, parsing their labels and numbers, and building errors that cite a row."""

import gzip
import math
import re
import zlib
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from curator import limits
from curator.audio.locations import open_location
from curator.errors import AudioError, CuratorError
from curator.manifests.row_counts import RowCounts
from curator.progress import log_info

Line = tuple[int, list[str]]
"""A row number and that row's cells."""

_LABELS = {
    **dict.fromkeys(["bonafide", "real", "genuine", "human", "authentic"], "bonafide"),
    **dict.fromkeys(["spoof", "spoofed", "fake", "synthetic", "deepfake", "aigenerated"], "spoof"),
    **dict.fromkeys(["unsure", "notsure"], "unsure"),
    "unusable": "unusable",
}
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")
_GROUPED_NUMBER = re.compile(r"[-+]?\d{1,3}(?P<group>[,.'\s])\d{3}((?P=group)\d{3})*(?!(?P=group))[.,]\d+")
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)  # around a table that was pasted from a chat or a README
_SUMMARY = re.compile(
    r"((?P<total>((grand|sub)[ -]?)?totals?( [\w ]+)?|summe|gesamt)"
    r"|sum|average|mean|count|eer|min.?t?.?dcf|auc|accuracy)\s*([:(=].*)?",
    re.IGNORECASE,
)
_NON_ASCII_WORD = re.compile(rb"(?<![a-zA-Z\x80-\xff])[\x80-\xff]{3,}+(?![a-zA-Z])")  # rare in Western languages
_LINE = re.compile(r".*\n|.+")
_CHUNK_BYTES = 1 << 20


def normalize_token(word: str) -> str:
    """Return `word` in lower case without spaces or punctuation, for comparing column names and labels."""
    return _NOT_ALPHANUMERIC.sub("", word).lower()


def normalize_label(word: str) -> str | None:
    return _LABELS.get(word) or _LABELS.get(normalize_token(word))


def is_summary_row(cells: list[str], id_indices: Collection[int] = ()) -> bool:
    """Return whether a row can be a "Total" or an "Average": it has no label, no file name and no other id."""
    if not (match := cells and _SUMMARY.fullmatch(cells[0] or next(filter(None, cells), ""))):
        return False
    has_id = any(cells[index] != match[0] and not re.fullmatch(r"[-\d.,]*( .*)?", cells[index]) for index in id_indices)
    if has_id or any(normalize_label(cell) or re.search(r"\.[a-z]\w{1,3}$", cell, re.IGNORECASE) for cell in cells):
        return False
    return bool(match["total"] or (re.search(r"\d", "".join(cells)) and {"0", "1"}.isdisjoint(cells)))


def _parse_localized_number(cell: str) -> float:
    """Parse a number with a decimal comma or thousands separators. Return NaN if it is invalid."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if grouped := _GROUPED_NUMBER.fullmatch(cell):
        cell = cell.replace(grouped["group"], "")
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


@dataclass(frozen=True)
class TableSource:
    """A table with numbered rows. Its relative paths are resolved against `path.parent`."""

    path: Path
    _: KW_ONLY
    encoding: str | None = None
    """The user's `--encoding`, which also applies to the files that this one refers to."""
    counts: RowCounts = field(default_factory=RowCounts)
    known_ids: Container[str] = ()
    """Ids that never start a summary row."""
    invalid_cells: dict[tuple[int, int], str] = field(default_factory=dict)
    """By row number and column index, the cause of an error if that column has a role."""

    def __str__(self) -> str:
        return str(self.path)

    def build_error(self, row: int, cause: str) -> CuratorError:
        return CuratorError(f"{self}, row {row}: {cause}")

    def skip_row(self, row: int, reason: str) -> None:
        """Count a row that does not pass through `filter_rows` as read and left out."""
        self.counts.read += 1
        self.counts.exclude_row(row, reason)

    def filter_rows(self, lines: Iterable[Line], id_indices: Collection[int] = ()) -> Iterator[Line]:
        """Count and yield the non-blank `lines`, except totals, and other summaries that follow the last data row."""
        footer: list[Line] = []
        for row, cells in (line for line in lines if any(line[1])):
            self.counts.read += 1
            if not is_summary_row(cells, id_indices) or cells[0] in self.known_ids:
                yield from footer
                footer.clear()
                yield row, cells
            elif re.match(r"(?i)((grand.?)?totals?\W*$|sub)", next(filter(None, cells))):
                self.counts.exclude_row(row, "summary")
            else:
                footer.append((row, cells))
        for row, _ in footer:
            self.counts.exclude_row(row, "summary")

    def check_byte_count(self, byte_count: int) -> None:
        if byte_count > limits.MAX_TABLE_BYTES:
            raise CuratorError(f"{self} is over the limit of {limits.MAX_TABLE_BYTES >> 30} GB uncompressed. Split it.")

    def check_row_count(self, row_count: int) -> None:
        if row_count > limits.MAX_TABLE_ROWS:
            raise CuratorError(f"{self} is over the limit of {limits.MAX_TABLE_ROWS:,} rows. Split it.")

    def parse_number(self, row: int, cell: str, role: str) -> float:
        try:
            value = float(cell)
        except ValueError:
            value = _parse_localized_number(cell)
        if not math.isfinite(value):
            raise self.build_error(row, f"the {role} '{cell}' is not a finite number.")
        return value

    def parse_label(self, row: int, cell: str, bonafide_is: int | None) -> str:
        """Return one of `VERDICTS`. Corpora disagree on the meaning of 0 and 1, so those need `bonafide_is`."""
        if label := normalize_label(cell):
            return label
        digit = {"true": "1", "false": "0"}.get(cell.lower(), cell)
        if not re.fullmatch(r"[01]([.,]0+)?([eE]\+0+)?", digit):
            raise self.build_error(row, f"'{cell}' is not a label. Use bonafide (real, genuine) or spoof (fake).")
        if bonafide_is not in (0, 1):
            raise self.build_error(
                row, "labels of 0 and 1 are ambiguous. Say which is bona fide: --bonafide-is 1 (or 0)."
            )
        return "bonafide" if int(digit[0]) == bonafide_is else "spoof"


def read_bytes(path: Path) -> bytes:
    """Return a table's bytes from disk or an archive, decompressed if its name ends in `.gz`."""
    source, line_count = TableSource(path), 0
    try:
        with open_location(str(path)) as file:
            source.check_byte_count(file.seek(0, 2))
            file.seek(0)
            stream = gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
            while chunk := stream.read(_CHUNK_BYTES):  # a first pass checks the limits in constant memory
                line_count += chunk.count(b"\n")
                source.check_byte_count(stream.tell())
                source.check_row_count(line_count - 1)
            stream.seek(0)
            return stream.read()
    except AudioError as error:
        cause = "does not exist" if error.kind == "missing" else f"cannot be read: {error.detail}"
        raise CuratorError(f"{path} {cause}.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise CuratorError(f"{path} is damaged, or not a gzip file ({error}).") from error


@dataclass(frozen=True)
class TextFile(TableSource):
    text: str

    @classmethod
    def read(cls, path: Path, encoding: str | None = None) -> "TextFile":
        from bs4.dammit import UnicodeDammit  # slow to import, and most commands read no table

        content = read_bytes(path) or b"\n"  # UnicodeDammit treats empty input as undecodable
        encodings = [encoding] if encoding and b"\0" in content else ["utf-8", encoding or "windows-1252"]
        decoded = UnicodeDammit(content, user_encodings=encodings)
        text, actual = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
        if "\0" in text:
            raise CuratorError(f"{path} is not a text file. Save a table as CSV, .xlsx, .parquet or .jsonl.")
        is_unicode, is_expected = actual.startswith("utf"), actual in map(decoded.find_codec, encodings)
        is_garbled = not is_unicode and (not is_expected or (not encoding and _NON_ASCII_WORD.search(content)))
        if is_garbled or decoded.contains_replacement_characters:
            raise CuratorError(f"{path} is not {' or '.join(encodings)}. Pass its --encoding, such as cp1251.")
        if not is_unicode and not encoding:
            log_info(f"{path} was read as Windows-1252. If it has another encoding, pass --encoding.")
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        file = cls(path, _CODE_FENCE.sub("", text) if "```" in text else text, encoding=encoding)
        if not text.strip():
            raise CuratorError(f"{path} is empty.")
        return file

    def iter_raw_lines(self) -> Iterator[str]:
        return (match[0] for match in _LINE.finditer(self.text))

    def iter_lines(self) -> Iterator[tuple[int, str]]:
        """Yield (row number, line) for each line that contains more than separators."""
        lines = enumerate(self.iter_raw_lines(), 1)
        return ((row, line.strip()) for row, line in lines if line.strip(' \t\n,;|"\xa0').strip())
