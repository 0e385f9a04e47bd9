"""Held-out scores of a pool's own labels: annotators', trusted ones, and the outcomes of whole calls."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from curator.context import Context
from curator.evaluation.operating_points import LabelledScores, build_score_row
from curator.labels.state import LabelState, read_label_state
from curator.learners.baselines import ComparedModel
from curator.store.catalog import SetInfo
from curator.trials.recordings import compute_recording_score
from curator.types import Trial


def score_pool_labels(
    context: Context, compared: ComparedModel, sets: Sequence[SetInfo], *, by_recording: bool
) -> LabelledScores:
    """Return a row for each labelled trial of the pool `sets`, or for each recording that has a label.

    Rows are by recording too if a call was labelled spoofed as a whole, since a call's score and a segment's are not
    comparable. A recording is scored on all of its segments, and is spoofed if any label says so.
    """
    set_names = {info.name for info in sets}
    with context.db.read() as tx:
        state = read_label_state(context, tx)
        found = context.catalog.find_by_column(tx, "content", state.labelled_keys)
        labelled = _select_distinct(found, set_names)
        by_recording = by_recording or any(not state.get_label(trial.content_key) for trial in labelled)
        siblings = context.catalog.find_by_column(tx, "digest", {t.digest for t in labelled}) if by_recording else []
    labels = {trial.content_key: state.get_label(trial.content_key) or "spoof" for trial in labelled}
    units: dict[str, list[Trial]] = defaultdict(list)
    for trial in _select_distinct([*labelled, *siblings], set_names):
        units[trial.digest if by_recording else trial.content_key].append(trial)
    # An excerpt gives its label to its recording, but its audio is scored as part of the enclosing segment.
    segments = {key: [trial for trial in unit if not trial.excerpt] or unit for key, unit in units.items()}
    scores = compared.compute_held_out_scores(context, [trial for unit in segments.values() for trial in unit])
    trusted_keys = {key for bag in state.bags if bag.trusted for key in bag.contents if not state.get_label(key)}
    trusted_keys |= {key for key, consensus in state.consensus.items() if consensus.is_trusted and consensus.label}
    rows, scored, untrusted_count = [], list[Trial](), 0
    for key, unit in units.items():
        if not all(trial.content_key in scores for trial in segments[key]):
            continue
        label = "spoof" if any(labels.get(trial.content_key) == "spoof" for trial in unit) else "bonafide"
        trials = [replace(trial, label=label) for trial in segments[key]]
        values, channels = np.array([scores[t.content_key] for t in trials]), [t.span.channel for t in trials]
        name = trials[0].parent if by_recording else trials[0].name
        rows.append(build_score_row(trials[0], name, compute_recording_score(values, channels)))
        scored += trials
        untrusted_count += not any(t.content_key in trusted_keys and labels[t.content_key] == label for t in unit)
    return LabelledScores(
        set=", ".join(info.name for info in sets),
        rows=rows,
        trials=scored,
        excluded_count=len(units) - len(rows),
        untrusted_count=untrusted_count,
        notes=_list_caveats(state, labels, units, by_recording),
        by_recording=by_recording,
    )


def _select_distinct(trials: Sequence[Trial], set_names: set[str]) -> list[Trial]:
    """Return the usable `trials` of those sets, taking each file from the first recording that holds it."""
    usable = sorted((trial for trial in trials if trial.set in set_names and not trial.problem), key=lambda t: t.id)
    first = {trial.digest: (trial.set, trial.recording) for trial in reversed(usable)}
    return list({t.content_key: t for t in usable if first[t.digest] == (t.set, t.recording)}.values())


def _list_caveats(
    state: LabelState, labels: dict[str, str], units: dict[str, list[Trial]], by_recording: bool
) -> list[str]:
    notes = []
    labels_by_unit = [{labels.get(trial.content_key) for trial in unit} for unit in units.values()]
    if by_recording and (partial_count := labels_by_unit.count({"bonafide", None})):
        notes.append(f"{partial_count:,} recordings count as bona fide, though only part of each is labelled.")
    picks = {item.content_key for item in state.items if item.kind == "pick" and not state.is_drawn_at_random(item)}
    if picked_count := len(picks & labels.keys()):
        notes.append(
            f"A strategy picked {picked_count:,} of the labelled trials. They are no random sample, so error rates on "
            "the whole pool may differ; bona fide picks are usually harder."
        )
    return notes
