"""Resolution of a name (an id, a recording or a path, with optional channel and span) to trials.

A name resolves to exactly the audio that it denotes, or raises an error that lists the candidates.
"""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Self

from curator.audio.inspection import inspect_recording, is_only_distinct_channel
from curator.audio.integrity import MAX_OVERSHOOT_SECONDS
from curator.audio.locations import is_url
from curator.context import Context
from curator.errors import AudioError, CuratorError
from curator.store import catalog
from curator.store.database import Transaction
from curator.trials.references import (
    AudioReference,
    compute_local_digest,
    get_candidate_stems,
    has_common_suffix,
    is_from_another_machine,
    normalize_path,
    normalize_unicode,
    strip_audio_extension,
)
from curator.trials.spans import clip_trials_to_span
from curator.types import Span, Trial, compute_content_key, format_channel_name, format_segment_name, get_file_stem

_MAX_LISTED = 5  # candidates in an error message; keeps it readable


class UnknownNameError(CuratorError):
    """A name matches no audio."""


class AmbiguousNameError(CuratorError):
    """A name matches more than one recording."""


def _is_path_like(reference: AudioReference) -> bool:
    return bool(reference.path) or strip_audio_extension(reference.name) != reference.name


class NameResolver:
    """Resolves names against `trials`, optionally only `within_sets`."""

    def __init__(self, trials: Iterable[Trial], *, within_sets: Collection[str] | None = None) -> None:
        self._sets = within_sets
        self.checks_spans = True
        """Whether a span that ends past the end of its file is an error."""
        self._measure_seconds = cache(lambda location: inspect_recording(location).seconds)
        self._by_id: dict[str, list[Trial]] = defaultdict(list)
        self._by_stem: dict[str, list[Trial]] = defaultdict(list)
        self._by_location: dict[str, list[Trial]] = defaultdict(list)
        self._by_digest: dict[str, list[Trial]] = defaultdict(list)
        for trial in trials:
            for name in {trial.name} if trial.excerpt else {trial.name, trial.parent, trial.recording}:
                self._by_id[normalize_unicode(name)].append(trial)
            if trial.excerpt:
                continue
            for stem in get_candidate_stems(trial.span.location):
                self._by_stem[stem].append(trial)
            self._by_location[normalize_unicode(trial.span.location)].append(trial)
            if trial.digest:
                self._by_digest[trial.digest].append(trial)

    @classmethod
    def from_names(cls, names: Iterable[str]) -> Self:
        """Build a resolver over bare `names`, such as a score file's. A match's `id` is its index in `names`."""

        def build_trial(index: int, name: str) -> Trial:
            part = AudioReference.parse_name(name)
            span = Span(normalize_path(part.name), part.channel, part.start, part.end)
            seconds = (part.end or float("inf")) - part.start
            return Trial(index, name, "", part.name, str(index), span, seconds, recording=part.name)

        return cls(build_trial(index, name) for index, name in enumerate(names))

    def resolve_or_empty(self, name: AudioReference | str) -> list[Trial]:
        """Like `resolve`, but return no trials for an unknown name."""
        try:
            return self.resolve(name)
        except UnknownNameError:
            return []

    def resolve(self, name: AudioReference | str) -> list[Trial]:
        """Return one matching trial per content key. Set-aside trials are returned only if no other trial matches.

        A span that covers part of a trial gives an unsaved excerpt with that trial's `id`.
        """
        reference = AudioReference(name) if isinstance(name, str) else name
        by_id = self._match_id(reference)
        by_file = self._match_file(reference) if _is_path_like(reference) or not by_id else None
        if by_file is None and (reference.path or not by_id):
            by_file = next(filter(None, self._match_path_suffix(reference)), None)
        if by_id and by_file is not None:
            by_id = _intersect_matches(reference, by_id, by_file)
        if matches := by_id or by_file:
            trials = _narrow_to_part(reference, matches, is_id=bool(by_id))
            self._check_span_end(reference, [trial for trial in matches if trial.digest == trials[0].digest])
            return trials
        part = AudioReference.parse_name(reference.name or reference.path)
        if part.is_part and not reference.is_part and by_file is None:
            return self.resolve(part._replace(set=reference.set))
        raise self._build_unknown_error(reference)

    def _check_span_end(self, reference: AudioReference, trials: list[Trial]) -> None:
        """The file is decoded only if the span ends after all its `trials`, and none of them reaches the file's end."""
        last, end = max(trials, key=lambda trial: trial.end), reference.end or 0
        if not (self.checks_spans and last.digest and end > last.end + MAX_OVERSHOOT_SECONDS):
            return
        try:
            seconds = last.end if last.span.end is None else self._measure_seconds(last.span.location)
        except AudioError as error:
            raise CuratorError(f"Cannot check {reference} against the length of its file ({error}).") from error
        if end > seconds + MAX_OVERSHOOT_SECONDS:
            raise CuratorError(
                f"{reference} lies past the end of the file ({seconds:.2f} s). "
                "If the times count samples, pass --sample-rate HZ, or 1000 for milliseconds."
            )

    def _filter_in_scope(self, trials: list[Trial], reference: AudioReference) -> list[Trial]:
        allowed = [trial for trial in trials if self._sets is None or trial.set in self._sets]
        return [trial for trial in allowed if trial.set == reference.set] or allowed

    def _match_id(self, reference: AudioReference) -> list[Trial]:
        """Return, per set, the trial with this id, else the recording's trials, else the manifest row's segments."""
        name, matches = normalize_unicode(reference.name), []
        by_set = defaultdict(list)
        for trial in self._filter_in_scope(self._by_id.get(name, []), reference) if name else ():
            by_set[trial.set].append(trial)
        for trials in by_set.values():
            same_name = [trial for trial in trials if normalize_unicode(trial.name) == name]
            same_spelling = [trial for trial in same_name if trial.name == reference.name] or same_name
            usable = [trial for trial in same_spelling if not trial.problem]
            recording = [trial for trial in trials if normalize_unicode(trial.recording) == name]
            matches += recording if recording and reference.is_part else usable or recording or trials
        return matches

    def _match_file(self, reference: AudioReference) -> list[Trial] | None:
        """Match by location, then by digest; None if there is no such file. An existing file never matches by name."""
        location = reference.absolute_location
        if equivalent := self._by_location.get(normalize_unicode(location)):
            exact = [trial for trial in equivalent if trial.span.location == location]
            return self._filter_in_scope(exact or equivalent, reference)
        digest = compute_local_digest(location) if self._by_digest else ""
        return self._filter_in_scope(self._by_digest.get(digest, []), reference) if digest else None

    def _match_path_suffix(self, reference: AudioReference) -> Iterator[list[Trial]]:
        """Yield the matches for a path that does not exist locally, from the strictest rule to the loosest."""
        text = reference.path or reference.name
        path = normalize_path(text)
        base, has_directory = strip_audio_extension(path), "/" in path
        if has_directory or base == path:  # an id in a column of paths; a bare file name must match exactly one file
            yield self._match_id(reference._replace(name=text))
        same_stem = [(normalize_unicode(trial.span.location), trial) for trial in self._match_stem(text)]
        match_levels = [
            [trial for location, trial in same_stem if location == path],
            [trial for location, trial in same_stem if has_common_suffix(location, path)],
            [trial for location, trial in same_stem if has_common_suffix(strip_audio_extension(location), base)],
        ]
        yield from (self._filter_in_scope(trials, reference) for trials in match_levels)
        if not has_directory:
            yield from (self._match_id(reference._replace(name=name)) for name in (path, base))
        elif is_url(reference.path):  # a cloud copy of local files, such as a Label Studio project's
            parts, host = path.split("/"), "/".join(reference.path.split("/")[:3])
            copies = [(location, trial) for location, trial in same_stem if not location.startswith(f"{host}/")]
            for suffix in ("/".join(parts[index:]) for index in range(1, len(parts))):
                matches = [trial for location, trial in copies if location.endswith(f"/{suffix}")]
                yield self._filter_in_scope(matches, reference)
        elif is_from_another_machine(path):
            suffix = "/".join(path.split("/")[-2:])
            matches = [trial for location, trial in same_stem if has_common_suffix(location, suffix)]
            yield self._filter_in_scope(matches, reference)

    def _match_stem(self, text: str) -> list[Trial]:
        by_id = {trial.id: trial for stem in get_candidate_stems(text) for trial in self._by_stem.get(stem, ())}
        return [by_id[id_] for id_ in sorted(by_id)]

    def _build_unknown_error(self, reference: AudioReference) -> UnknownNameError:
        text = reference.path or reference.name
        name, location = map(normalize_unicode, (reference.name, reference.absolute_location))
        unscoped = self._by_id.get(name) or self._by_location.get(location)
        if unscoped and self._sets is not None and unscoped[0].set not in self._sets:
            return UnknownNameError(f"'{text}' is in the set '{unscoped[0].set}', not in a pool.")
        same_stem = self._match_stem(text)
        hint = f" Files of that name: {_format_files(same_stem)}." if same_stem else ""
        if self._sets is None and not os.path.exists(text):
            return UnknownNameError(f"'{text}' is neither a trial nor a file.{hint}")
        return UnknownNameError(f"There is no {'' if self._sets is None else 'pool '}trial '{text}'.{hint}")


def _intersect_matches(reference: AudioReference, by_id: list[Trial], by_file: list[Trial]) -> list[Trial]:
    """Return the trials that match both the id and the path. If the id is only the path's stem, the path decides."""
    digests = {trial.digest for trial in by_file}
    common = [trial for trial in by_id if trial.digest in digests]
    if common or normalize_unicode(reference.name) in get_candidate_stems(reference.path):
        return common
    raise AmbiguousNameError(
        f"{reference} is the id of {_format_files(by_id)}, but {reference.path or reference.absolute_location} "
        "is different audio. Give only the full path of the file that you mean."
    )


def _narrow_to_part(reference: AudioReference, trials: list[Trial], *, is_id: bool) -> list[Trial]:
    """Return the referenced part of the single recording in `trials`. Copies of a file count as one recording."""
    files = defaultdict(list)
    for trial in [trial for trial in trials if not trial.problem] or trials:
        files[trial.set, trial.span.location].append(trial)
    if len({members[0].digest or location for (_, location), members in files.items()}) > 1:
        candidates = _format_files(trials)
        raise AmbiguousNameError(f"{reference} matches several recordings: {candidates}. Give more of the path.")
    parts = [part for members in files.values() if (part := _filter_part(members, reference))]
    if not parts:
        spans = _format_list(map(_format_span, trials))
        is_past_end = reference.start >= max(trial.end for trial in trials)
        hint = " If times past the end count samples, pass --sample-rate HZ." if is_past_end else ""
        raise UnknownNameError(f"No trial matches {reference}. That recording has {spans}.{hint}")
    if is_id and len({frozenset(trial.content_key for trial in part) for part in parts}) > 1:
        raise AmbiguousNameError(
            f"{reference} is different audio in each of {_format_files(trials)}. Give its channel, span or set."
        )
    by_key: dict[str | int, Trial] = {}
    for trial in chain.from_iterable(parts):
        by_key.setdefault(trial.content_key or trial.id, trial)
    return list(by_key.values())


def _filter_part(trials: list[Trial], reference: AudioReference) -> list[Trial]:
    """Filter one file's `trials` by the channel and span of `reference`."""
    if reference.channel is not None:
        on_channel = [trial for trial in trials if trial.span.channel == reference.channel]
        mixed = [trial for trial in trials if trial.span.channel is None]
        is_equivalent = not on_channel and mixed and _is_mix_equal_to_channel(mixed[0], reference.channel)
        trials = mixed if is_equivalent else on_channel
    return clip_trials_to_span(trials, reference.start, reference.end) if reference.has_span else trials


def _is_mix_equal_to_channel(mixed: Trial, channel: int) -> bool:
    """A mix equals a channel only if all channels are identical. A bare name has no audio, so it always does."""
    try:
        return not mixed.digest or is_only_distinct_channel(mixed.span.location, channel)
    except AudioError:
        return False


def _format_files(trials: Iterable[Trial]) -> str:
    return _format_list(trial.span.location + (f" (in '{trial.set}')" if trial.set else "") for trial in trials)


def _format_span(trial: Trial) -> str:
    channel = "the mix" if trial.span.channel is None else f"channel {trial.span.channel}"
    return f"{channel} from {trial.span.start:.2f} to {trial.end:.2f} s"


def _format_list(candidates: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(candidates))
    suffix = f" and {len(distinct) - _MAX_LISTED:,} more" if len(distinct) > _MAX_LISTED else ""
    return ", ".join(distinct[:_MAX_LISTED]) + suffix


def load_resolver(
    context: Context,
    tx: Transaction,
    names: Iterable[AudioReference | str],
    *,
    roles: Collection[str] | None = None,
    include_removed: bool = False,
) -> NameResolver:
    """Return a resolver for `names` in the sets with `roles`. It loads only the trials that may match."""
    references = [AudioReference(name) if isinstance(name, str) else name for name in names]
    texts = {text for ref in references for text in (ref.name, ref.path) if text}
    texts |= {AudioReference.parse_name(text).name for text in texts}
    texts |= {stem for text in texts for stem in get_candidate_stems(text)}
    spellings = texts | {unicodedata.normalize(form, text) for text in texts for form in ("NFC", "NFD")}
    trials = context.catalog.find_by_name(tx, spellings, include_removed=include_removed)

    ids = {name for trial in trials for name in (trial.name, trial.recording)}
    paths = {ref.absolute_location for ref in references if _is_path_like(ref) or ref.name not in ids}
    if copies := set(map(compute_local_digest, paths - {trial.span.location for trial in trials})) - {""}:
        trials += context.catalog.find_by_column(tx, "digest", copies, include_removed=include_removed)
    sets = None if roles is None else {info.name for info in catalog.list_sets(tx) if info.role in roles}
    return NameResolver({trial.id: trial for trial in trials}.values(), within_sets=sets)


def resolve_pool_trials(context: Context, tx: Transaction, names: Sequence[str]) -> list[Trial]:
    resolver = load_resolver(context, tx, names, roles=["pool"])
    return [trial for name in names for trial in resolver.resolve(name)]


def resolve_trials_or_file(context: Context, target: str) -> list[Trial]:
    """Return the usable trials that match `target`, or else segment that file as `add` would, with trial id 0."""
    with context.db.read() as tx:
        resolver = load_resolver(context, tx, [target])
    is_file = os.path.isfile(target)
    matches = resolver.resolve_or_empty(target) if is_file else resolver.resolve(target)
    if matches and not matches[0].problem:
        return matches
    if not is_file:
        raise CuratorError(f"'{target}' was set aside ({matches[0].problem}).")
    try:
        return list(_segment_external_file(os.path.abspath(target)))
    except AudioError as error:
        raise CuratorError(f"Cannot use {target} ({error}).") from error


def _segment_external_file(location: str) -> Iterator[Trial]:
    recording, stem = inspect_recording(location), get_file_stem(location)
    for channel, start, end, seconds, speech in recording.find_segments():
        name = format_segment_name(format_channel_name(stem, channel), start, end)
        key, span = compute_content_key(recording.digest, channel, start, end), Span(location, channel, start, end)
        yield Trial(0, name, "", stem, key, span, seconds, digest=recording.digest, speech=speech, recording=stem)
