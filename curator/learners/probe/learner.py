"""Fitting a probe to the workspace's cached features, and setting its threshold on held-out bona fide recordings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from curator.context import Context
from curator.errors import CuratorError
from curator.inference.held_out import HeldOutScores
from curator.inference.outputs import CachedFeatures, TrialKeys, score_trials
from curator.inference.pool import PoolIndex
from curator.inference.stored_models import move_to_inference_device
from curator.labels.splits import TrainingData, compute_recording_groups, has_both_classes
from curator.learners.base import CandidateModel, Learner, PoolEstimates, TrainingJob
from curator.learners.probe import fusion
from curator.learners.probe.fit import NO_BAG, HeadFit, ProbeTrainingData, fit_head
from curator.learners.probe.rows import FitTrials, KernelBasis, get_kernel_basis, select_fit_trials
from curator.metrics.class_prior import ClassPrior
from curator.metrics.rejection import find_rejection_threshold, sample_bonafide_rows
from curator.models.base import Countermeasure, Extractor
from curator.models.networks.probe import Probe
from curator.progress import format_count, log_info
from curator.trials.recordings import aggregate_by_recording
from curator.types import Floats, Trial

_LABELS_PER_FIT = 3000  # more are partitioned and the heads averaged, which keeps time linear and loses little
_SINGLE_VOTE_ACCURACY = 0.75  # assumed for an annotator whose accuracy is not measured; a heuristic
_HIGH_LABEL_NOISE = 2.0  # from this variance, about one wrong label in five, the description mentions noise
_MIN_SCORE_RANGE = 0.05  # of targets of +-1, from the threshold to the bona fide median; bounds the score's scale
_MIN_EVIDENT_PRIOR = 0.25  # a prior that biased listeners do not produce in a bona fide pool; a heuristic
_MIN_DETECTION_TRIALS = 10  # known spoofs from which a detection rate is measured; a heuristic
_LABEL_SIGNS = {"bonafide": 1.0, "spoof": -1.0, None: 0.0}


@dataclass(frozen=True)
class ProbeFit:
    probe: Probe
    training_trials: list[Trial]
    """The labelled trials used. Segments of a recording labelled spoofed have the label None."""
    label_noise: float
    estimates: PoolEstimates


@dataclass(frozen=True)
class _PartFit:
    """A fit to one part of the labels. Its rows are `trials.pool`, then the train trials, then their adapted copies."""

    trials: FitTrials
    head: HeadFit
    tensors: dict[str, Tensor]


class ProbeLearner(Learner):
    """Fits a new head on frozen features."""

    is_cross_fitted = True

    def train_candidate(self, context: Context, job: TrainingJob) -> CandidateModel:
        if not isinstance(job.parent, Probe) and context.config.model.learner == "probe":
            log_info(context.config.describe_learner().replace("`retrain` will fit", "Fitting"))
        return build_candidate(fit_probe(context, job.parent, job.data, job.index), job.data)

    def get_feature_sources(self, context: Context, model: Countermeasure) -> list[Extractor]:
        return (model if isinstance(model, Probe) else _create_probe(context, model)).sources


def build_candidate(fit: ProbeFit, data: TrainingData) -> CandidateModel:
    bags = f" and {format_count(len(data.bags), 'spoofed recording')}" if data.bags else ""
    text = f"a head on {fit.probe.describe_sources()}, from {format_count(len(data.annotated), 'pool label')}{bags}."
    if fit.label_noise >= _HIGH_LABEL_NOISE:
        # A label with noise variance v carries 1 / (1 + v) of a true label's information.
        text += (
            f" The answers are noisy: one trusted label is worth {1 + fit.label_noise:.0f} of them or more "
            "(`curator label FILE --trusted`)."
        )
    if not data.bags and all(trial.label != "spoof" for trial in fit.training_trials):
        text += " No spoof is labelled, so a low score means only that a trial is unlike the bona fide speech."
    labels = [(trial.content_key, trial.label, data.get_weight(trial)) for trial in fit.training_trials]
    return CandidateModel(fit.probe, text, labels, fit.estimates)


def _create_probe(context: Context, parent: Countermeasure | None) -> Probe:
    probe = Probe.from_config(parent, context.config.probe, context.root, context.get_or_compute)
    move_to_inference_device(context, probe)
    return probe


def fit_probe(context: Context, parent: Countermeasure | None, data: TrainingData, index: PoolIndex) -> ProbeFit:
    """Fit a new head, on the base CM of `parent` if there is one. Its threshold is 0. The fit is deterministic."""
    probe = _create_probe(context, parent)
    trials = select_fit_trials(context, probe, data, index)
    if not trials.pool:
        raise CuratorError("A probe needs readable pool trials, and there are none. Add audio with `curator add`.")
    if probe.sources == [probe.base] and probe.base is not None:
        _require_embeddings(context, probe.base, trials.pool[:1])
    basis = get_kernel_basis(context, probe, index, TrialKeys.from_trials(trials.with_labels))
    parts = [_fit_part(context, probe, basis, part, data) for part in _partition_labels(trials)]

    scores, probabilities = (
        _average_parts(parts, [getattr(part.head, name) for part in parts])
        for name in ("held_out_scores", "bonafide_probabilities")
    )
    recordings, weights = _score_recordings(_list_representative_trials(trials), scores, probabilities)
    bonafide = recordings[sample_bonafide_rows(recordings, weights)]
    probable = recordings[sample_bonafide_rows(recordings, _discount_probable_spoofs(weights, parts[0].head.prior))]
    threshold, median = (find_rejection_threshold(probable), float(np.median(probable))) if len(probable) else (0, 1)
    scale = fusion.BONAFIDE_SCORE / max(median - threshold, _MIN_SCORE_RANGE)
    tensors = average_heads([part.tensors for part in parts], threshold=threshold, scale=scale)
    probe.head = basis.head.with_tensors(tensors)
    move_to_inference_device(context, probe)

    held_out = HeldOutScores(
        {key: scale * (score - threshold) for key, score in scores.items()}, (scale * (bonafide - threshold)).tolist()
    )
    first = parts[0].head
    estimates = PoolEstimates(held_out, first.prior, _measure_detection_rate(parts[0], threshold))
    return ProbeFit(probe, trials.with_labels, first.label_noise, estimates)


def _require_embeddings(context: Context, model: Countermeasure, trials: Sequence[Trial]) -> None:
    if not score_trials(context, model, trials)[0].embeddings.shape[1]:
        raise CuratorError(
            f"This {model.kind} model has no embeddings to fit a head on. Set probe.encoder in curator.toml, or export "
            "the labels with `curator export`, train elsewhere, and `curator model import` the result."
        )


def _partition_labels(trials: FitTrials) -> list[FitTrials]:
    """Return parts that share the train sets and the unlabelled trials, and divide the labelled recordings."""
    count = 1 + (len(trials.labelled) + sum(map(len, trials.bags))) // _LABELS_PER_FIT
    part_indices = compute_recording_groups(trials.labelled) % count
    return [
        replace(
            trials,
            labelled=[trials.labelled[row] for row in np.flatnonzero(part_indices == part)],
            bags=trials.bags[part::count],
        )
        for part in range(count)
    ]


def _list_representative_trials(trials: FitTrials) -> list[Trial]:
    """Return the uniform sample of the pool or, if none of it is in the fit, all pool trials that are."""
    return [trial for trial in trials.pool if trial.content_key in trials.sampled_keys] or trials.pool


def _fit_part(context: Context, probe: Probe, basis: KernelBasis, trials: FitTrials, data: TrainingData) -> _PartFit:
    pool, train = trials.pool, trials.base + trials.unknown
    every = [*pool, *train, *trials.adapted]
    keys, positions = [trial.content_key for trial in every], np.arange(len(every))
    bag_by_key = {trial.content_key: index for index, bag in enumerate(trials.bags) for trial in bag}
    sampled_keys = {trial.content_key for trial in _list_representative_trials(trials)}
    # An adapted copy is held out with its original.
    train_groups = len(pool) + compute_recording_groups(every[len(pool) :])
    arrays = ProbeTrainingData(
        signs=np.array([_LABEL_SIGNS[trial.label] for trial in every]),
        reliabilities=np.array([abs(2 * data.probabilities.get(key, _SINGLE_VOTE_ACCURACY) - 1) for key in keys]),
        is_trusted=np.array([bool(trial.label) and trial.content_key in data.trusted for trial in every]),
        is_picked=np.array([key in data.picked for key in keys]),
        domains=np.repeat(np.arange(4), list(map(len, (pool, trials.base, trials.unknown, trials.adapted)))),
        is_sampled=np.array([key in sampled_keys for key in keys]),
        recordings=np.concatenate([compute_recording_groups(pool), train_groups]),
        channels=np.array([trial.span.channel or 0 for trial in every]),
        bags=np.array([bag_by_key.get(key, NO_BAG) for key in keys]),
    )
    rows = basis.get_or_add_rows(context, pool + train, trials)
    kernel = basis.table.get_submatrix(rows).numpy()
    head = fit_head(kernel, arrays, self_training=context.config.training.self_training)

    familiarity, base_tensors = np.zeros_like(head.duals), {}
    if probe.base is not None and has_both_classes(trials.base):
        is_base = ~arrays.is_pool & (positions < len(pool) + len(trials.base))
        features = CachedFeatures(context, [probe.base], TrialKeys.from_trials(trials.base))
        if (base_scores := features.read_base_scores(np.arange(len(trials.base)))) is not None:
            familiarity = fusion.fit_familiarity(kernel, is_base, arrays.is_pool)
            base_tensors = fusion.fit_base_scale(base_scores, torch.from_numpy(arrays.signs[is_base]))
    duals = torch.from_numpy(np.stack([head.duals, familiarity], 1))
    return _PartFit(trials, head, basis.table.compute_head_tensors(rows, duals) | base_tensors)


def _average_parts(parts: Sequence[_PartFit], columns: Sequence[Floats]) -> dict[str, float]:
    """Return by content key each pool trial's mean value, over the parts that have it."""
    values: dict[str, list[float]] = {}
    for part, column in zip(parts, columns, strict=True):
        for trial, value in zip(part.trials.pool, column.tolist(), strict=False):
            values.setdefault(trial.content_key, []).append(value)
    return {key: sum(each) / len(each) for key, each in values.items()}


def _score_recordings(trials: list[Trial], scores: dict[str, float], probabilities: dict[str, float]) -> list[Floats]:
    """Return each recording's score, and its probability of being bona fide."""
    groups, channels = compute_recording_groups(trials).tolist(), [trial.span.channel for trial in trials]
    columns = (np.array([by_key[trial.content_key] for trial in trials]) for by_key in (scores, probabilities))
    return [aggregate_by_recording(groups, column, channels)[1] for column in columns]


def _discount_probable_spoofs(probabilities: Floats, prior: ClassPrior) -> Floats:
    """Return the recordings' weights in the threshold. Common spoofs would set it, if they had any weight.

    Listeners distrust unusual real speech, which mimics a small prior. So with such a prior and unreliable labels,
    probable spoofs keep some weight, and the threshold errs towards accepting.
    """
    floor = prior.error_rate / 2 if prior.spoof_fraction < _MIN_EVIDENT_PRIOR else 0.0
    return np.where(probabilities > 0.5, probabilities, floor)


def _measure_detection_rate(part: _PartFit, threshold: float) -> float | None:
    """Return the fraction of held-out spoofs that is rejected, for the kind of label where it is highest."""
    trials, pool_count = part.trials, len(part.trials.pool)
    is_rejected = part.head.held_out_scores <= threshold
    bag_keys = {trial.content_key for trial in chain(*trials.bags)}
    in_pool = [trial.label == "spoof" or trial.content_key in bag_keys for trial in trials.pool]
    in_train = [trial.label == "spoof" for trial in (*trials.base, *trials.unknown, *trials.adapted)]
    outcomes = is_rejected[:pool_count][np.array(in_pool)], is_rejected[pool_count:][np.array(in_train, bool)]
    return max((float(outcome.mean()) for outcome in outcomes if len(outcome) >= _MIN_DETECTION_TRIALS), default=None)


def average_heads(heads: Sequence[dict[str, Tensor]], *, threshold: float, scale: float) -> dict[str, Tensor]:
    """Return the tensors of one head whose score is `scale` times the mean score's distance from `threshold`."""
    listed = {name: [head[name] for head in heads] for name in heads[0]}
    landmarks, weights = (torch.cat(listed.pop(name)) for name in ("landmarks", "landmark_weight"))
    means = {name: torch.stack(tensors).mean(0) for name, tensors in listed.items()}
    return means | {
        "weight": scale * means["weight"],
        "bias": scale * (means["bias"] - threshold),
        "landmarks": landmarks,
        "landmark_weight": weights * torch.tensor([scale, 1.0]) / len(heads),
    }
