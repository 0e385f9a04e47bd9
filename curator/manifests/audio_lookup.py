"""Resolving the path or id in a manifest's row to an audio location."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, lru_cache
from urllib.parse import unquote

from curator.audio import archives
from curator.audio.directories import list_directory
from curator.audio.filenames import resolve_disk_path
from curator.audio.locations import AUDIO_SUFFIXES, is_file, is_url
from curator.errors import AudioError, CuratorError

_LOCATION_CACHE_SIZE = 10_000  # memory limit; a table of segments repeats each path many times
_PLACEHOLDER_ROOT = re.compile(r"^(\$[A-Z_]+|\$?\{\w+\})/+")  # AntiDeepfake's $ROOT/, SpeechBrain's {data_root}/
_NEMO_PART_SUFFIX = re.compile(r"-sub\d+(?=\.\w+$)")  # on a file's second and later rows in a tarred dataset


def join_location(root: str, path: str) -> str:
    if is_url(root):
        return root.rstrip("/") + posixpath.normpath("/" + path.lstrip("/"))
    return os.path.abspath(os.path.join(root, path))


def strip_root_placeholder(path: str) -> str:
    return _PLACEHOLDER_ROOT.sub("", path)


class AudioLocator:
    """Resolves a listed path or bare id against `roots`, in order of priority."""

    def __init__(self, roots: list[str], *, is_explicit_root: bool = False) -> None:
        self.roots = roots
        self._is_explicit_root = is_explicit_root
        self._listed_paths: dict[str, str] = {}
        self._paths_by_stem: dict[str, list[str]] | None = None
        self._matched_paths: set[str] = set()
        self.locate = lru_cache(_LOCATION_CACHE_SIZE)(self._locate)

    def is_allowed_url(self, url: str) -> bool:
        return url.startswith(self.roots[0].rstrip("/") + "/") and "::" not in url and "/../" not in url

    def _locate(self, path: str) -> str:
        if is_url(path):
            return path
        path = strip_root_placeholder(path)
        candidates = [join_location(root, path) for root in self.roots]
        has_suffix = path.lower().endswith(AUDIO_SUFFIXES)
        if has_suffix and is_url(candidates[0]):
            return candidates[0]
        if location := next(filter(is_file, candidates), None):
            return location
        if has_suffix:
            return self._find_variant(path) or self._find_in_archives(path) or candidates[0]
        return self._find_by_id(path) or candidates[0]

    def _find_variant(self, path: str) -> str | None:
        location = next(filter(is_file, self._iter_path_variants(path)), None)
        normalized = unicodedata.normalize("NFC", path)
        if location and (previous := self._listed_paths.setdefault(location, normalized)) != normalized:
            raise CuratorError(f"both '{path}' and '{previous}' would be {location}. Check --audio-root.")
        return location

    def _iter_path_variants(self, path: str) -> Iterable[str]:
        """Yield `path` in both Unicode normal forms and, if it is from another machine, its trailing subpaths."""
        parts = path.split("/")
        is_foreign = re.match(r"[A-Za-z]:/|//", path) or (self._is_explicit_root and path.startswith("/"))
        subpaths = ["/".join(parts[skip:]) for skip in range(1, len(parts))] if is_foreign else []
        for variant in [path, *subpaths]:
            for form in ("NFC", "NFD"):
                yield from (join_location(root, unicodedata.normalize(form, variant)) for root in self.roots)

    @cached_property
    def _locations_by_member(self) -> dict[str, list[str]]:
        """The locations of each member name among the archives in the first root."""
        root, locations = resolve_disk_path(self.roots[0]), defaultdict(list)
        for name in sorted(os.listdir(root)) if os.path.isdir(root) else []:
            shard = join_location(self.roots[0], name)
            if name.lower().endswith(archives.ARCHIVE_SUFFIXES) and archives.split_location(shard):
                with suppress(AudioError):  # a corrupt archive's members are reported as missing
                    for member in archives.get_index(shard):
                        locations[member].append(f"{shard}/{member}")
        return locations

    def _find_in_archives(self, path: str) -> str | None:
        members, name = self._locations_by_member, posixpath.normpath(path)
        matches = members.get(name) or members.get(_NEMO_PART_SUFFIX.sub("", name), [])
        if len(matches) > 1:
            raise CuratorError(f"'{path}' could be {matches[0]} or {matches[1]}. Name the archive with --audio-root.")
        return matches[0] if matches else None

    def _find_by_id(self, name: str) -> str | None:
        if self._paths_by_stem is None:
            self._paths_by_stem = defaultdict(list)
            for path in list_directory(self.roots[0]).audio_paths:
                self._paths_by_stem[_normalize_stem(posixpath.splitext(posixpath.basename(path))[0])].append(path)
        paths = self._paths_by_stem.get(_normalize_stem(name)) or [
            path
            for path in self._paths_by_stem.get(_normalize_stem(posixpath.basename(name)), [])
            if posixpath.splitext(path)[0].endswith(name)
        ]
        if len(paths) > 1:
            raise CuratorError(f"'{name}' could be {paths[0]} or {paths[1]}. Name the directory with --audio-root.")
        self._matched_paths.update(paths)
        return join_location(self.roots[0], paths[0]) if paths else None

    def count_unlisted(self) -> int:
        """Return the number of audio files that no id matched, in the directories where some id did."""
        directories = {posixpath.dirname(path) for path in self._matched_paths}
        all_paths = (path for paths in (self._paths_by_stem or {}).values() for path in paths)
        return sum(path not in self._matched_paths and posixpath.dirname(path) in directories for path in all_paths)


def _normalize_stem(stem: str) -> str:
    return unicodedata.normalize("NFC", unquote(stem))
