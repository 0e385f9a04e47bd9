"""Checks for files, audio content and speakers that occur in more than one split."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations

from curator.analysis.checks.findings import Finding
from curator.context import Context
from curator.progress import format_count
from curator.trials.leakage import find_matching_references
from curator.types import Role, Trial

_PLACEHOLDER_SPEAKERS = {"", "-", "unknown", "none", "n/a", "na"}
# Each near-duplicate search, as (query roles, reference roles).
_ROLE_SEARCHES = ((("train", "pool"), ("dev", "test")), (("dev",), ("test",)), (("pool",), ("train",)))
_LEAKAGE_NOTE = "curator never selects or trains on a copy of dev or test audio."


def _format_pair(first: Trial, second: Trial) -> str:
    return f"{first.name} ({first.set}) and {second.name} ({second.set})"


def check_duplicates(trials: list[Trial], roles: Mapping[str, Role]) -> Iterator[Finding]:
    by_digest: dict[str, dict[str, Trial]] = defaultdict(dict)
    for trial in trials:
        by_digest[trial.digest].setdefault(roles[trial.set], trial)
    if pairs := [_format_pair(*pair) for by_role in by_digest.values() for pair in combinations(by_role.values(), 2)]:
        summary = f"One recording is in two splits, in {format_count(len(pairs), 'pair')} of trials."
        advice = f"{_LEAKAGE_NOTE} Remove the copies from one list so that set sizes and results are accurate."
        yield Finding("copies", "warning", summary, advice, pairs)


def check_conflicting_labels(trials: list[Trial]) -> Iterator[Finding]:
    by_content_key: dict[str, dict[str, Trial]] = defaultdict(dict)
    for trial in trials:
        if trial.label:
            by_content_key[trial.content_key].setdefault(trial.label, trial)
    if pairs := [_format_pair(*by_label.values()) for by_label in by_content_key.values() if len(by_label) == 2]:
        summary = f"The same audio has different labels in {format_count(len(pairs), 'pair')} of trials."
        advice = "Correct the wrong label in its table, and add it again."
        yield Finding("conflicting-labels", "warning", summary, advice, pairs)


def check_near_duplicates(context: Context, trials: list[Trial], roles: Mapping[str, Role]) -> Iterator[Finding]:
    """Report acoustic fingerprint matches between different files. `check_duplicates` reports identical files."""
    pairs = []
    for search in _ROLE_SEARCHES:
        queries, references = ([trial for trial in trials if roles[trial.set] in side] for side in search)
        matches, digests = find_matching_references(context, queries, references), {t.digest for t in references}
        duplicates = (trial for trial in queries if trial.content_key in matches and trial.digest not in digests)
        pairs += [_format_pair(matches[trial.content_key], trial) for trial in duplicates]
    if pairs:
        summary = f"The same sound is in two splits, in {format_count(len(pairs), 'pair')} of different files."
        advice = f"{_LEAKAGE_NOTE} A model that was trained elsewhere may have; `curator forget` removes one of a pair."
        yield Finding("near-copies", "warning", summary, advice, pairs)


def check_shared_speakers(trials: list[Trial], roles: Mapping[str, Role]) -> Iterator[Finding]:
    roles_by_speaker = defaultdict(set)
    for trial in trials:
        if (speaker := trial.attributes.get("speaker", "")).lower() not in _PLACEHOLDER_SPEAKERS:
            roles_by_speaker[speaker].add(roles[trial.set])
    shared = [
        f"{speaker}: {', '.join(sorted(speaker_roles))}"
        for speaker, speaker_roles in sorted(roles_by_speaker.items())
        if len(speaker_roles) > 1 and speaker_roles & {"dev", "test"}
    ]
    if shared:
        summary = f"Dev or test shares {format_count(len(shared), 'speaker')} with another split."
        advice = "Results on speakers that the model trained on are optimistic. Split by speaker."
        yield Finding("shared-speakers", "warning", summary, advice, shared)
