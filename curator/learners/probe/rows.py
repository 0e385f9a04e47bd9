"""The clips of a probe's fit, and their rows in a kernel table that refits share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress

import numpy as np
import torch
from torch import Tensor

from curator.audio.trials import measure_readable
from curator.context import Context
from curator.errors import CuratorError
from curator.inference.outputs import CachedFeatures, TrialKeys
from curator.inference.pool import PoolIndex
from curator.labels.splits import LabelUnit, TrainingData, has_both_classes, sample_per_class, take_whole_units
from curator.learners.probe.kernel import KernelTable
from curator.models.augmentation import CHANNELS
from curator.models.base import Extractor
from curator.models.channel_adaptation import AdaptedFeatures, measure_channel
from curator.models.networks.probe import KernelHead, Probe
from curator.trials.leakage import compute_leakage_mask
from curator.types import Trial

# These limit encoding time. Encoding all of a large set would take hours and add little accuracy.
_POOL_SAMPLE_SIZE = 1500  # pool clips for feature scaling, self-training and the threshold
_AUGMENTED_CLIP_COUNT = 300  # pool clips that are also encoded through each channel
_MAX_BASE_PER_CLASS = 500  # trials of the base set
_MAX_UNKNOWN_PER_CLASS = 1000  # trials of sets added with --unknown
_MAX_ADAPTED_PER_CLASS = 500  # of both, also encoded after adaptation to the pool's channel
_MAX_TRUSTED_PER_CLASS = 5000  # pool trials with trusted labels
_MAX_BAG_SEGMENTS = 5000  # segments of recordings labelled spoofed
_MAX_SIBLINGS = 1000  # unlabelled segments on the same side as a labelled spoof
_CHANNEL_PROFILE_COUNT = 48  # pool clips whose channels the train sets are adapted to
_MAX_TABLE_ROWS = 7000  # a larger kernel table is truncated to the pool sample; a memory limit
_MIN_PROFILE_SPEECH = 0.2  # the speech fraction that such a clip needs; a heuristic


@dataclass(frozen=True)
class FitTrials:
    """The readable trials of a fit. `adapted` repeats train trials; the other lists are disjoint."""

    base: list[Trial]
    unknown: list[Trial]
    adapted: list[Trial]
    labelled: list[Trial]
    bags: list[LabelUnit]
    unlabelled: list[Trial]
    sampled_keys: frozenset[str]
    """The uniform sample of the pool, whose trials are in `labelled`, `bags` or `unlabelled`."""
    adapter: AdaptedFeatures | None

    @property
    def pool(self) -> list[Trial]:
        return [*self.unlabelled, *self.labelled, *chain(*self.bags)]

    @property
    def with_labels(self) -> list[Trial]:
        """The segments of a recording labelled spoofed have the label None."""
        return [*self.base, *self.unknown, *self.labelled, *chain(*self.bags)]


def select_fit_trials(context: Context, probe: Probe, data: TrainingData, index: PoolIndex) -> FitTrials:
    """Sample `data` and the pool to the limits, and encode what is not cached."""
    untrusted = [trial for trial in data.annotated if trial.content_key not in data.trusted]
    trusted = [trial for trial in data.annotated if trial.content_key in data.trusted]
    labelled = _filter_readable(context, probe.sources, untrusted + sample_per_class(trusted, _MAX_TRUSTED_PER_CLASS))
    base = _filter_readable(context, probe.sources, sample_per_class(data.base, _MAX_BASE_PER_CLASS))
    unknown = _filter_readable(context, probe.sources, sample_per_class(data.unknown, _MAX_UNKNOWN_PER_CLASS))
    bags = _sample_bags(context, probe, data)
    bag_keys = {trial.content_key for trial in chain(*bags)}
    labelled = [trial for trial in labelled if trial.content_key not in bag_keys]

    sample = index.sample_recordings(_POOL_SAMPLE_SIZE)
    spoof_rows = index.find_rows([trial.content_key for trial in labelled if trial.label == "spoof"])
    siblings = index.trial_keys[np.isin(index.sides, index.sides[spoof_rows[spoof_rows >= 0]])]
    siblings = siblings[~np.isin(siblings.ids, index.trial_keys.ids[spoof_rows])][:_MAX_SIBLINGS]
    ids = np.union1d(sample.ids, siblings.ids)
    with context.db.read() as tx:
        trials = context.catalog.get_by_id(tx, ids[~compute_leakage_mask(context, ids)].tolist())
    excluded = data.excluded_keys | bag_keys | {trial.content_key for trial in labelled}
    unlabelled = [replace(trial, label=None) for trial in trials if trial.content_key not in excluded]
    unlabelled = _filter_readable(context, probe.sources, sorted(unlabelled, key=lambda trial: trial.content_key))

    adapted = sample_per_class(base + unknown, _MAX_ADAPTED_PER_CLASS)
    adapter = _create_adapter(context, probe, index) if has_both_classes(adapted) else None
    adapted = _filter_readable(context, [adapter], adapted) if adapter else []
    return FitTrials(base, unknown, adapted, labelled, bags, unlabelled, frozenset(sample.keys.astype(str)), adapter)


def _filter_readable(context: Context, sources: Sequence[Extractor], trials: list[Trial]) -> list[Trial]:
    return list(compress(trials, CachedFeatures(context, sources, TrialKeys.from_trials(trials)).available))


def _sample_bags(context: Context, probe: Probe, data: TrainingData) -> list[LabelUnit]:
    """Return whole bags. A bag with an unreadable segment is dropped, since that segment may be its only spoof."""
    bags = sorted(data.bags, key=lambda bag: min(trial.content_key for trial in bag))
    bags = take_whole_units(bags, _MAX_BAG_SEGMENTS)
    readable_keys = {trial.content_key for trial in _filter_readable(context, probe.sources, list(chain(*bags)))}
    complete = [bag for bag in bags if readable_keys.issuperset(trial.content_key for trial in bag)]
    return [[replace(trial, label=None) for trial in bag] for bag in complete]


def _create_adapter(context: Context, probe: Probe, index: PoolIndex) -> AdaptedFeatures | None:
    if not (context.config.probe.augment and probe.takes_audio):
        return None
    keys = index.trial_keys[index.speech >= _MIN_PROFILE_SPEECH][:_CHANNEL_PROFILE_COUNT]
    with context.db.read() as tx:
        trials = context.catalog.get_by_id(tx, keys.ids.tolist())
    measured = context.get_or_compute(
        "channel profiles", keys.keys.tobytes(), lambda: measure_readable(measure_channel, trials)
    )
    return AdaptedFeatures(probe.sources, [profile for _, profile in measured]) if measured else None


class KernelBasis:
    """The feature scaling and the kernel, both fitted to a pool sample. Other clips are added to `table` on demand."""

    def __init__(self, context: Context, sources: Sequence[Extractor], pool: TrialKeys, paired: TrialKeys) -> None:
        features = CachedFeatures(context, sources, pool)
        rows = np.flatnonzero(features.available)
        if len(rows) < 2:
            raise CuratorError(
                f"A probe needs at least 2 readable pool trials, and has {len(rows)}. "
                "`curator check` lists missing files."
            )
        self.head, self._sources = KernelHead.from_feature_groups(features.read_groups(rows)), sources
        sample = self.head.standardize(features.read_matrix(rows))
        original, clean, augmented = CachedFeatures(context, sources, paired), [sample[:0]], [sample[:0]]
        for view in range(1, len(CHANNELS) + 1):
            view_features = CachedFeatures(context, sources, paired, view)
            if len(pair_rows := np.flatnonzero(original.available & view_features.available)):
                clean.append(self.head.standardize(original.read_matrix(pair_rows)))
                augmented.append(self.head.standardize(view_features.read_matrix(pair_rows)))
        self.table = KernelTable(sample, clean=torch.cat(clean), augmented=torch.cat(augmented))
        self._keys, self._sample_size = [("", key) for key in pool.keys[rows].astype(str).tolist()], len(rows)

    def get_or_add_rows(self, context: Context, trials: list[Trial], adapted: FitTrials) -> Tensor:
        """Return the row indices in `table` of `trials`, followed by those of `adapted.adapted`."""
        parts = [("", self._sources, trials)]
        parts += [(adapted.adapter.fingerprint, [adapted.adapter], adapted.adapted)] if adapted.adapter else []
        keys = [(variant, trial.content_key) for variant, _, members in parts for trial in members]
        if len({*self._keys, *keys}) > _MAX_TABLE_ROWS:
            self.table.truncate(self._sample_size)
            del self._keys[self._sample_size :]
        for variant, sources, members in parts:
            present = set(self._keys)
            if new := [trial for trial in members if (variant, trial.content_key) not in present]:
                features = CachedFeatures(context, sources, TrialKeys.from_trials(new))
                self.table.add_rows(self.head.standardize(features.read_matrix(np.arange(len(new)))))
                self._keys += [(variant, trial.content_key) for trial in new]
        rows_by_key = {key: row for row, key in enumerate(self._keys)}
        return torch.tensor([rows_by_key[key] for key in keys])


def get_kernel_basis(context: Context, probe: Probe, index: PoolIndex, labelled: TrialKeys) -> KernelBasis:
    """The samples are the same in every round, so they are encoded once."""
    pool = index.sample_recordings(_POOL_SAMPLE_SIZE)
    paired = index.trial_keys[: _AUGMENTED_CLIP_COUNT if context.config.probe.augment and probe.takes_audio else 0]
    if len(pool) < len(labelled) // 10:  # too few to estimate the feature scale
        pool = TrialKeys.concatenate([pool, labelled[~np.isin(labelled.keys, pool.keys)]])[:_POOL_SAMPLE_SIZE]
    inputs = [source.fingerprint for source in probe.sources], pool.keys.tobytes(), paired.keys.tobytes()
    return context.get_or_compute("basis", inputs, lambda: KernelBasis(context, probe.sources, pool, paired))
