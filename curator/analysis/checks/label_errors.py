"""Detection of labels that are probably wrong.

Selected trials are hard by design, so a model also disagrees with many of their correct labels. A label is flagged
only if the model's own error rate cannot explain the disagreement.
"""

from collections.abc import Iterator, Mapping
from itertools import compress

import numpy as np
from scipy.special import expit, softmax

from curator.analysis.checks.findings import Finding
from curator.analysis.checks.shortcuts import MIN_TRIALS_PER_CLASS, is_significantly_higher
from curator.analysis.similarity_features import compute_cached_mask
from curator.context import Context
from curator.inference import stored_models
from curator.inference.outputs import TrialKeys, score_trials
from curator.labels.splits import get_class_indices, has_both_classes, sample_trials
from curator.progress import format_count
from curator.ridge import KernelRidge
from curator.types import Floats, Scores, Trial

_MAX_TRIALS_PER_SET = 3000  # Resource limit: the ridge fit is cubic in the trial count.
_MIN_MISLABEL_PROBABILITY = 0.8  # A label is flagged from this probability up. Heuristic.
_RIDGE_PENALTY = 0.5  # Relative to features of unit length. Heuristic.
_SLOPE_FACTORS = np.geomspace(0.8, 3, 7)  # The grid's slopes, as multiples of the Gaussian slope. Heuristic.
_BOUNDARY_COUNT = 15  # The grid's decision boundaries between the class means. Heuristic.
# The prior probability of each label flip rate. Heuristic: most label sets are nearly correct.
_FLIP_RATE_PRIORS = {0.001: 0.8, 0.005: 0.06, 0.02: 0.04, 0.05: 0.04, 0.1: 0.03, 0.2: 0.02, 0.3: 0.01}


def predict_leave_one_out(embeddings: Floats, signs: Floats) -> Floats:
    """Return the closed-form leave-one-out ridge prediction of each label in `signs` (1 or -1)."""
    std = embeddings.std(0) + 1e-3 * embeddings.std() + 1e-12
    points = ((embeddings - embeddings.mean(0)) / std).astype(float)
    kernel_with_offset = points @ points.T / points.shape[1] + 1
    return KernelRidge(kernel_with_offset, _RIDGE_PENALTY).predict_leave_one_out(signs)


def estimate_mislabel_probabilities(predictions: Floats, signs: Floats) -> Floats:
    """Return each label's probability of being flipped, by robust logistic regression (Bootkrajang and Kabán 2012).

    It averages over a parameter grid, since on few labels the best single fit treats every error as a flip.
    """
    z_scores = (predictions - predictions.mean()) / (predictions.std() or 1)
    # Two Gaussian classes give this slope. Flipped labels bias it low, so the grid includes steeper ones.
    bonafide_mean, spoof_mean = z_scores[signs > 0].mean(), z_scores[signs < 0].mean()
    within_class_variance = np.var(z_scores - np.where(signs > 0, bonafide_mean, spoof_mean))
    gaussian_slope = (bonafide_mean - spoof_mean) / (within_class_variance + 1e-3)
    grid = np.meshgrid(gaussian_slope * _SLOPE_FACTORS, np.linspace(spoof_mean, bonafide_mean, _BOUNDARY_COUNT))
    slopes, boundaries = (axis.reshape(-1, 1) for axis in grid)
    likelihoods = expit(signs * slopes * (z_scores - boundaries))
    log_posteriors, probabilities = [], []
    for flip_rate, prior in _FLIP_RATE_PRIORS.items():
        flipped, correct = flip_rate * (1 - likelihoods), (1 - flip_rate) * likelihoods
        log_posteriors.append(np.log(prior) + np.log(flipped + correct).sum(1))
        probabilities.append(flipped / (flipped + correct))
    return softmax(np.concatenate(log_posteriors)) @ np.concatenate(probabilities)


def _find_mislabelled_trials(scores: Scores, trials: list[Trial]) -> list[Trial]:
    if not has_both_classes(trials, MIN_TRIALS_PER_CLASS):
        return []
    signs = 2.0 * get_class_indices(trials) - 1
    # Scores are a fallback: they agree with every training label, and disagree wherever the model errs.
    predictions = predict_leave_one_out(scores.embeddings[:], signs) if scores.embeddings.shape[1] else scores.values
    if not is_significantly_higher(predictions[signs > 0], predictions[signs < 0]):
        return []
    return list(compress(trials, estimate_mislabel_probabilities(predictions, signs) >= _MIN_MISLABEL_PROBABILITY))


def check_label_errors(
    context: Context, model_name: str, trials_by_set: Mapping[str, list[Trial]], *, cached_only: bool
) -> Iterator[Finding]:
    """Check each set separately. With `cached_only`, skip trials whose features would have to be computed."""
    model, flagged = stored_models.load_stored_model(context, model_name)[1], []
    for trials in trials_by_set.values():
        labelled = sample_trials((trial for trial in trials if trial.label), _MAX_TRIALS_PER_SET)
        if cached_only:
            keys = TrialKeys.from_trials(labelled)
            labelled = list(compress(labelled, compute_cached_mask(context, model.sources, keys)))
        flagged += _find_mislabelled_trials(*score_trials(context, model, labelled))
    if flagged:
        summary = f"'{model_name}' flags {format_count(len(flagged), 'label')} as probably wrong."
        advice = (
            "Listen again. `curator round second-opinion TRIAL...` sends pool trials back; "
            "correct the others in their table."
        )
        examples = [f"{trial.name} ({trial.set}) is labelled {trial.label}" for trial in flagged]
        yield Finding("doubted-labels", "warning", summary, advice, examples)
