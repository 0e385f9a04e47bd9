"""`drift`: detect clusters in a new batch that are absent from the data that the model was trained on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from curator.analysis.novel_clusters import find_novel_clusters
from curator.analysis.similarity import SimilaritySpace
from curator.analysis.similarity_features import get_feature_extractors, load_feature_groups
from curator.context import Context
from curator.errors import CuratorError
from curator.inference.outputs import CachedFeatures, TrialKeys, score_trials
from curator.labels.splits import sample_trials
from curator.learners.training import load_or_fit_model
from curator.progress import format_count, log_info
from curator.store import catalog, lineage
from curator.store.catalog import SetInfo
from curator.store.samples import sample_trial_ids
from curator.types import Bools, Floats, Ints, Trial

_MAX_SAMPLED_TRIALS = 2500  # Per side. Resource limit: the similarity matrix is quadratic in the trial count.
_MAX_LABELLED_TRIALS = 500  # Resource limit on the train-set trials, and on the training labels, in the reference.
_MIN_TRIALS = 20  # Per side, to run the test at all. Heuristic.
_MIN_RECORDINGS = 10  # Per side, to permute recordings instead of trials. Heuristic.
_EXAMPLE_COUNT = 5  # Display limit on the examples of a cluster.
_MIN_FRACTION_IN_CLUSTER = 0.6  # A column value describes a cluster if this fraction of it has the value. Heuristic.
_MAX_FRACTION_OUTSIDE = 0.3  # At most this fraction of the other batch trials may have that value. Heuristic.


@dataclass(frozen=True)
class NovelCluster:
    name: str
    size: int
    share: float
    """The cluster's fraction of the batch."""
    accepted: float
    """The fraction of the cluster that the model classifies as bona fide."""
    columns: dict[str, str]
    """Column values that are common in the cluster and rare in the remainder of the batch."""
    examples: list[str]
    trials: list[str]
    """The members among the compared trials, the most typical first."""


@dataclass(frozen=True)
class DriftReport:
    set: str
    model: str
    against: list[str]
    """The sets that the reference was sampled from."""
    compared: int
    """The number of batch trials in the test."""
    reference: int
    drifted: bool
    clusters: list[NovelCluster]


def detect_drift(context: Context, set_name: str, *, against: Sequence[str]) -> DriftReport:
    record, model = load_or_fit_model(context)
    batch, reference, labelled = _sample_sides(context, record.name, set_name, against)
    if min(len(batch), len(reference)) < _MIN_TRIALS:
        raise CuratorError(
            f"`drift` needs {_MIN_TRIALS} trials on each side: '{set_name}' has {len(batch):,}, and the reference has "
            f"{len(reference):,}. Add the new batch as a set of its own with `curator add DIRECTORY --name NAME`, "
            "or name another set with --against."
        )
    # Audio that is on both sides counts as reference.
    trials = list({trial.content_key: trial for trial in batch + labelled + reference}.values())
    features = CachedFeatures(context, get_feature_extractors(context, model), TrialKeys.from_trials(trials))
    trials = list(compress(trials, features.available))
    keys = [trial.content_key for trial in trials]
    in_reference, is_labelled = (np.isin(keys, [t.content_key for t in side]) for side in (reference, labelled))
    in_batch = ~in_reference & ~is_labelled
    compared_count = len({trial.content_key for trial in batch}.intersection(keys))
    if min(compared_count, in_reference.sum()) < _MIN_TRIALS:
        raise CuratorError(
            f"`drift` needs {_MIN_TRIALS} readable trials on each side: '{set_name}' has {compared_count:,}, and the "
            f"reference has {in_reference.sum():,}. `curator check` lists missing and changed files."
        )
    groups = load_feature_groups(features, np.flatnonzero(features.available))
    points, units = SimilaritySpace(groups).project_features(groups), _assign_permutation_units(trials, in_batch)
    clusters = []
    for number, rows in enumerate(find_novel_clusters(points, in_batch, units, in_batch | in_reference), 1):
        members = [trials[row] for row in rows]
        margins = score_trials(context, model, members)[0].margins
        clusters.append(_describe_cluster(f"new-{number}", members, margins, batch))
    sets = sorted({trial.set for trial in compress(trials, ~in_batch)})
    return DriftReport(set_name, record.name, sets, compared_count, int((~in_batch).sum()), bool(clusters), clusters)


def _sample_sides(
    context: Context, model_name: str, set_name: str, against: Sequence[str]
) -> tuple[list[Trial], list[Trial], list[Trial]]:
    """Return samples of the batch, of the reference sets, and of the model's training data (empty with `against`)."""
    with context.db.read() as tx:
        batch_sets, ancestry = catalog.find_sets(tx, set_name), lineage.get_ancestry(tx, model_name)
        other_sets = [info for info in catalog.list_sets(tx) if info not in batch_sets]
        training_keys = {key for record in ancestry for key in lineage.get_training_labels(tx, record.name)}
        trained_on = context.catalog.find_by_column(tx, "content", training_keys)

        def sample_sets(sets: list[SetInfo], count: int = _MAX_SAMPLED_TRIALS) -> list[Trial]:
            return context.catalog.get_by_id(tx, sample_trial_ids(tx, sets, count))

        batch = sample_sets(batch_sets)
        if against:
            named_sets = [info for name in against for info in catalog.find_sets(tx, name) if info not in batch_sets]
            return batch, sample_sets(named_sets), []
        # The default reference is the pools that supplied labels, or else the pools that were added before the batch.
        pools, training_sets = [info for info in other_sets if info.role == "pool"], {t.set for t in trained_on}
        earlier_pools = [info for info in pools if info.id < batch_sets[0].id]
        reference = sample_sets([info for info in pools if info.name in training_sets] or earlier_pools)
        labelled = sample_sets([info for info in other_sets if info.role == "train"], _MAX_LABELLED_TRIALS)
    labelled += sample_trials((trial for trial in trained_on if not trial.problem), _MAX_LABELLED_TRIALS)
    return batch, reference or labelled, labelled


def _assign_permutation_units(trials: list[Trial], in_batch: Bools) -> Ints:
    """Return each trial's recording index, or its own index if a side has too few recordings to permute."""
    recording_indices = np.unique([trial.digest for trial in trials], return_inverse=True)[1]
    min_count = min(len(np.unique(recording_indices[side])) for side in (in_batch, ~in_batch))
    if min_count >= _MIN_RECORDINGS:
        return recording_indices
    if 0 < min_count < min(in_batch.sum(), (~in_batch).sum()):
        log_info(f"One side has only {format_count(min_count, 'recording')}, so any new voice or line forms a cluster.")
    return np.arange(len(trials))


def _describe_cluster(name: str, members: list[Trial], margins: Floats, batch: list[Trial]) -> NovelCluster:
    cluster_counts, batch_counts = (Counter(c for t in side for c in t.attributes.items()) for side in (members, batch))
    max_outside = _MAX_FRACTION_OUTSIDE * max(1, len(batch) - len(members))
    columns = {
        column: value
        for (column, value), count in cluster_counts.items()
        if count >= _MIN_FRACTION_IN_CLUSTER * len(members) and batch_counts[column, value] - count <= max_outside
    }
    names, accepted = [trial.name for trial in members], float((margins > 0).mean())
    return NovelCluster(name, len(members), len(members) / len(batch), accepted, columns, names[:_EXAMPLE_COUNT], names)
