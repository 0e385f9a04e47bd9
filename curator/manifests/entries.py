"""Reading any source that `add` accepts (directory, archive, table, protocol or Kaldi list) as a `Manifest`."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from curator.audio.directories import DirectoryListing, is_audio, is_directory, is_hidden, list_directory
from curator.audio.locations import is_file, is_url
from curator.errors import CuratorError
from curator.manifests import Tabular, kaldi
from curator.manifests.audio_lookup import AudioLocator, join_location
from curator.manifests.columns import AUDIO_COLUMNS, ColumnRoles, split_words
from curator.manifests.listings import AudioList, read_audio_list
from curator.manifests.row_counts import RowCounts
from curator.manifests.sources import open_source, to_absolute_path
from curator.manifests.spans import check_unassigned_span_columns, pop_span
from curator.manifests.text import normalize_label
from curator.progress import format_count, log_info
from curator.types import CLASS_NAMES, Span

_COLUMNS = {**AUDIO_COLUMNS, "speaker": ("speaker", "speakerid"), "attack": ("attack", "attackid", "modelname")}
_UNCERTAIN_WORDS = "non|not|unknown|unsure|unusable|unlabell?ed|mixed"
_CONTRADICTING_WORDS = {  # heuristic: in the name of a directory below one that is named after the class
    "spoof": re.compile(rf"(real|genuine|human|authentic|bona|original)\w*|orig|natural|gt|truth|{_UNCERTAIN_WORDS}"),
    "bonafide": re.compile(rf"(spoof|fake|deepfake|synth|clone|generated|replay)\w*|tts|vc|ai|{_UNCERTAIN_WORDS}"),
}
_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.\w+)$", re.IGNORECASE)
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test|eval)(?![a-z])", re.IGNORECASE)


@dataclass(slots=True)
class ManifestEntry:
    name: str | None
    """The id that the user gave, if any."""
    span: Span
    relative_path: str
    """The path as listed, which names the trial if file stems collide."""
    label: str | None = None
    attributes: dict[str, str] = field(default_factory=dict)
    row: int = 0
    rejection_reason: str | None = None
    """Set if the location must not be opened."""
    max_seconds: float = math.inf
    """NeMo's duration with no offset. It ends the span only if the file is longer."""


@dataclass(frozen=True)
class Manifest:
    source: str
    entries: list[ManifestEntry]
    unlisted_count: int = 0
    """The number of audio files in the listed files' directories that a protocol omits."""
    has_labels: bool = False
    skipped_file_counts: dict[str, int] = field(default_factory=dict)
    """The number of non-audio files in a directory, by extension."""
    has_utterances: bool = False
    """Whether each row is known to be one utterance, as in a protocol."""
    row_counts: RowCounts | None = None
    """None for a directory."""


@dataclass(frozen=True)
class ManifestOptions:
    audio_root: str | os.PathLike[str] | None = None
    labels: bool = True
    bonafide_is: int | None = None
    label: str | None = None
    """The label of every trial."""
    columns: Mapping[str, str] | None = None
    """The column name for each role that cannot be inferred."""
    encoding: str | None = None
    sample_rate: int | None = None


def read_manifest(source: Tabular, options: ManifestOptions) -> Manifest:
    label = normalize_label(options.label) if options.label else None
    if options.label and label not in CLASS_NAMES:
        raise CuratorError(f"--label takes bonafide or spoof, not '{options.label}'.")
    manifest = _read_source(source, options)
    if label:
        _apply_label(manifest, label)
    elif options.labels:
        _log_unlabelled(manifest)
    return manifest


def _log_unlabelled(manifest: Manifest) -> None:
    unlabelled = [entry for entry in manifest.entries if not entry.label]
    if len(unlabelled) == len(manifest.entries):
        column_hint = "If a column holds them, pass --column label=NAME"
        hint = column_hint if unlabelled[0].row else "Name its directories bonafide and spoof"
        log_info(f"Found no labels in {manifest.source}. {hint}.")
    elif unlabelled:
        count, example = format_count(len(unlabelled), "item"), unlabelled[0].relative_path
        log_info(f"{manifest.source} gives no label for {count}, such as {example}.")


def _apply_label(manifest: Manifest, label: str) -> None:
    for entry in manifest.entries:
        if entry.label not in (None, label):
            position = f"row {entry.row}" if entry.row else entry.relative_path
            origin = "the table" if entry.row else "its directory"
            raise CuratorError(
                f"{manifest.source}, {position}: {origin} says {entry.label}, but --label says {label}. "
                f"Drop --label, or pass --column label= to ignore what {origin} says."
            )
        entry.label = label


def _read_source(source: Tabular, options: ManifestOptions) -> Manifest:
    if isinstance(source, str) and is_url(source):
        return _read_directory(source.rstrip("/"), list_directory(source.rstrip("/")), options)
    if not isinstance(source, str | os.PathLike):
        return _read_table(source, options)
    path = to_absolute_path(source)
    if (path.suffix.lower() == ".parquet" and is_file(str(path))) or kaldi.find_scp(path):
        return _read_table(path, options)
    if is_directory(str(path)):
        listing = list_directory(str(path))
        if not listing.audio_paths and any(name.lower().endswith(".parquet") for name in listing.other_paths):
            return _read_shards(path, listing, options)
        return _read_directory(str(path), listing, options)
    if "*" in path.name and (matches := sorted(shard.name for shard in path.parent.glob(path.name))):
        return _read_shards(path.parent, DirectoryListing(other_paths=matches), options)
    if is_file(str(path)) and is_audio(str(path)):
        return _read_directory(str(path.parent), DirectoryListing([path.name]), options)
    return _read_table(path, options)


def _read_directory(directory: str, listing: DirectoryListing, options: ManifestOptions) -> Manifest:
    if not listing.audio_paths:
        summary = ", ".join(f"{count:,} {file_type}" for file_type, count in listing.count_other_files().items())
        raise CuratorError(f"{directory} holds no audio files" + (f", only others ({summary})." if summary else "."))
    columns = dict(options.columns or {})
    infers_labels = columns.pop("label", None) != ""
    if columns or (infers_labels and options.columns):
        raise CuratorError(f"--column applies to a table, but {directory} is a directory. Add the table itself.")
    entries = []
    for path in listing.audio_paths:
        names = [os.path.basename(directory), *path.split("/")[:-1]]
        label = _infer_directory_label(*names) if infers_labels and options.labels else None
        entries.append(ManifestEntry(None, Span(join_location(directory, path)), path, label))
    return Manifest(directory, entries, skipped_file_counts=listing.count_other_files())


@lru_cache(maxsize=1)  # a directory's files are consecutive
def _infer_directory_label(*names: str) -> str | None:
    """Return the label of the innermost directory or archive that is named after a class."""
    for depth, name in reversed(list(enumerate(names))):
        if (label := normalize_label(_ARCHIVE_SUFFIX.sub("", name))) in CLASS_NAMES:
            for inner in names[depth + 1 :]:
                if any(map(_CONTRADICTING_WORDS[label].fullmatch, split_words(inner))):
                    raise CuratorError(
                        f"The directory '{inner}' is inside '{name}', but its name suggests that it is not {label}. "
                        "Rename it bonafide or spoof, or add each directory separately with --label."
                    )
            return label
    return None


def _read_shards(directory: Path, listing: DirectoryListing, options: ManifestOptions) -> Manifest:
    """Read the Parquet shards of one split of a dataset."""
    shards = [name for name in listing.other_paths if name.lower().endswith(".parquet") and not is_hidden(name)]
    if not shards:
        raise CuratorError(f"A pattern with * names Parquet shards, and there are none in {directory}.")
    splits = {match[0].lower(): name for name in reversed(shards) if (match := _SPLIT_NAME.search(name))}
    if len(splits) > 1:
        pattern, names = directory / re.sub(r"\d[^/]*$", "*", splits[min(splits)]), ", ".join(sorted(splits))
        raise CuratorError(f"{directory} holds the splits {names}. Add one at a time, as in '{pattern}'.")
    parts = {name: _read_table(directory / name, options) for name in shards}
    entries = [
        replace(entry, relative_path=os.path.join(os.path.dirname(name), entry.relative_path))
        for name, part in parts.items()
        for entry in part.entries
    ]
    skipped = DirectoryListing(other_paths=[name for name in listing.other_paths if name not in parts])
    has_labels = any(part.has_labels for part in parts.values())
    counts = sum((part.row_counts for part in parts.values() if part.row_counts), RowCounts())
    return Manifest(str(directory), entries, 0, has_labels, skipped.count_other_files(), row_counts=counts)


def _create_locator(audio_list: AudioList, options: ManifestOptions) -> AudioLocator:
    if not options.audio_root:
        return AudioLocator([str(root) for root in audio_list.roots])
    root = os.fspath(options.audio_root)
    if not is_url(root) and not is_directory(root := str(to_absolute_path(root))):
        raise CuratorError(f"--audio-root {options.audio_root} is not a directory or an archive.")
    return AudioLocator([root], is_explicit_root=True)


def _read_table(source: Tabular, options: ManifestOptions) -> Manifest:
    table = open_source(source, options.encoding)
    audio_list = read_audio_list(table, ColumnRoles.from_options(_COLUMNS, options.columns, options.sample_rate))
    if audio_list.table:
        check_unassigned_span_columns(audio_list.table)
        if options.labels and not options.label and audio_list.table.is_unassigned("label"):
            for name, values in audio_list.table.sample_unassigned_columns().items():
                if all(map(normalize_label, values)):  # ambiguous: these could be a model's predictions
                    raise audio_list.table.build_ambiguity_error(name, "label")
    locator = _create_locator(audio_list, options)
    entries: list[ManifestEntry] = []
    entries_by_key: dict[str | Span, ManifestEntry] = {}
    has_labels = False
    for row, cells in audio_list.rows:
        has_labels = has_labels or bool(cells.get("label"))
        entry = _parse_entry(audio_list, row, cells, options, locator)
        previous = entries_by_key.setdefault(entry.name or entry.span, entry)
        if previous is entry:
            entries.append(entry)
        elif (previous.span, previous.max_seconds, previous.label) == (entry.span, entry.max_seconds, entry.label):
            table.counts.exclude_row(row, "duplicate")
        else:
            name = entry.name or entry.relative_path
            raise table.build_error(row, f"'{name}' is also in row {previous.row}, with another file, span or label.")
    if not entries:
        raise CuratorError(f"{table} has a header but no rows.")
    table.counts.used = len(entries)
    return Manifest(
        str(table), entries, locator.count_unlisted(), has_labels, {}, audio_list.has_utterances, table.counts
    )


def _parse_entry(
    audio_list: AudioList, row: int, cells: dict[str, str], options: ManifestOptions, locator: AudioLocator
) -> ManifestEntry:
    source = audio_list.source
    name, path, label = cells.pop("trial", ""), cells.pop("path", "").replace("\\", "/"), cells.pop("label", "")
    rejection_reason = cells.pop(kaldi.REJECTION_KEY, None) or None
    if not name and not path:
        raise source.build_error(row, "it names no file. Expected a path or a trial id.")
    if is_url(path) and not locator.is_allowed_url(path):
        rejection_reason = "a URL in a manifest is opened only if it lies under --audio-root"
    try:
        location = path if rejection_reason else locator.locate(path or name)
    except CuratorError as error:
        raise source.build_error(row, str(error)) from error
    span = Span(location, *pop_span(source, row, cells, has_duration=audio_list.has_duration))
    parsed_label = source.parse_label(row, label, options.bonafide_is) if label and options.labels else None
    attributes = {key: value for key, value in cells.items() if value and (value != "-" or key == "attack")}
    entry = ManifestEntry(name or None, span, path or name, parsed_label, attributes, row, rejection_reason)
    if audio_list.is_nemo and "duration" in attributes:
        entry.max_seconds = source.parse_number(row, attributes["duration"], "duration")
    return entry
