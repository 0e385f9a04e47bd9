"""The default strategy: search for spoofs while they are scarce, and otherwise refine the class boundary.

The labels so far and their held-out scores give the pool's class prior, which divides the budget between the two.
The search takes the lowest scores, one segment for each side of a call. The refinement selects the trials whose
labels most reduce the variance of the uncertain trials' scores. While there are no labels, the scores say little: the
search takes the most atypical sides with up to half of the budget, and the refinement covers the pool.

Each trial gets an uncertainty weight u from its distance to the boundary. Under a Bayesian linear model on the
embeddings, labelling x reduces the variance of each trial n's score by cov(x, n)^2 / (var(x) + noise). The next pick
maximizes u(x) * sum over n of u(n)^(1/3) * that reduction. This is transductive experimental design (Yu, Bi & Tresp,
ICML 2006), weighted towards the decision boundary. Each pick lowers its neighbours' gain, so a large batch is diverse.
"""

import numpy as np
from scipy.linalg import solve_triangular

from curator.metrics.class_prior import ClassPrior, estimate_class_prior, find_boundary
from curator.selection import UNUSABLE, Labelled, Pick, Pool, Selection
from curator.selection.geometry import FeatureProjection, compute_nearest_distances, select_in_partitions
from curator.types import SPOOF, Bools, Floats, Ints

# Limits on time and memory.
_DIMENSION = 256  # principal axes of the linear model
_MIN_CANDIDATES = 10_000  # size of the sample of a large pool
_CANDIDATES_PER_PICK = 5  # enlarges that sample for a large budget
_MAX_LABELLED = 20_000  # labelled trials in the posterior
# Heuristics. `make bench-labels` measures their joint effect.
_SEARCH_PRIOR_RAMP = (0.08, 0.2)  # class priors over which the search's share of the budget falls from 1 to 0
_SAME_SIDE_PENALTY = 4.0  # by which each earlier pick on a side multiplies a search rank
_LABEL_NOISE_VARIANCE = 1.5  # relative to a prior variance of 1
_DUPLICATE_DISTANCE = 0.05  # squared distance below which a trial is penalized; unrelated clips are about 2 apart
_SPEECH_RAMP = (0.05, 0.3)  # speech fractions over which a trial's weight rises from almost 0 to 1
_EXPLORATION_RANGE = (0.003, 0.87)  # bounds on the exploration weight
_DECAY_IN_BUDGETS = 2.5  # minimum decay scale of u along the confidence ranking, in budgets
_DECAY_PER_EXPLORATION = 0.3  # that scale as a fraction of the pool, at an exploration weight of 1
_MIN_WEIGHT = 1e-3  # its square weights duplicates and silence, so that they are selected last
_SAME_SIDE_WEIGHT = 0.02  # weights a segment for each pick of this round on its side
_NEAR_UNUSABLE_WEIGHT = 0.05  # weights a trial whose nearest labelled neighbour is unusable
# These affect only the text of a pick's reason.
_INFORMED_VARIANCE_FRACTION = 0.05  # a trial counts as informed if a pick reduces its variance by this much
_MAX_UNCERTAIN_RANK = 0.3  # a pick below this rank is described as uncertain


def select_frontier(pool: Pool, labelled: Labelled, budget: int, rng: np.random.Generator) -> Selection:
    sides = np.arange(len(pool)) if pool.sides is None else pool.sides
    speech_weights = np.interp(pool.speech, _SPEECH_RAMP, [_MIN_WEIGHT**2, 1])
    if (has_class := labelled.classes >= 0).any():
        scores, labelled_scores = (_get_held_out_scores(trials) for trials in (pool, labelled))
        is_spoof, all_scores = labelled.classes[has_class] == SPOOF, np.concatenate([scores, labelled_scores])
        prior = estimate_class_prior(all_scores, labelled_scores[has_class], is_spoof)
        search_count = round(budget * float(np.interp(prior.max_spoof_fraction, _SEARCH_PRIOR_RAMP, [1, 0])))
        reason = "among the lowest scores; spoofs seem scarce, so they are sought first"
        # `prior.boundary` errs towards bona fide by design, so it would aim the picks at certain spoofs.
        central_fraction = (prior.spoof_fraction + prior.max_spoof_fraction) / 2
        confidence = np.abs(scores - find_boundary(all_scores, prior.slope, central_fraction))
    else:
        prior, scores, confidence = None, -_measure_side_atypicality(pool, sides, rng), pool.confidence
        search_count = min(budget // 2, len(np.unique(sides[scores < 0])))
        reason = "its side of the call is unlike the rest of the pool"
    rows = _search_lowest_scores(scores, pool.speech < _SPEECH_RAMP[0], sides, labelled.sides)[:search_count]
    picks = [Pick(key, reason) for key in pool.scores.ids[rows]]
    if search_count == budget:
        return Selection(picks, len(pool))
    speech_weights[np.isin(sides, sides[rows])] *= _SAME_SIDE_WEIGHT
    speech_weights[rows] = 0
    refined = _refine_boundary(pool, labelled, budget - search_count, rng, confidence, speech_weights, sides, prior)
    return refined._replace(picks=picks + refined.picks)


def _measure_side_atypicality(pool: Pool, sides: Ints, rng: np.random.Generator) -> Floats:
    """Return each trial's inner product with the mean of its side's other trials, in features centred on the pool.

    It is high if a whole side deviates from the pool in one direction, as a rare voice does. Unlike a trial's own
    norm, it is not raised by a cough or a click. It is 0 for a trial that is alone on its side.
    """
    _, side_indices, side_sizes = np.unique(sides, return_inverse=True, return_counts=True)
    rows, atypicality = np.flatnonzero(side_sizes[side_indices] > 1), np.zeros(len(pool))
    if len(rows):
        points = FeatureProjection(pool.scores, rows, _DIMENSION, rng).project_features(pool.scores, rows)
        sums = np.zeros((len(side_sizes), points.shape[1]), np.float32)
        np.add.at(sums, side_indices[rows], points)
        products = np.einsum("ij,ij->i", points, sums[side_indices[rows]] - points)
        atypicality[rows] = products / (side_sizes[side_indices[rows]] - 1)
    return atypicality


def _get_held_out_scores(trials: Pool | Labelled) -> Floats:
    return trials.scores.values if trials.held_out_scores is None else trials.held_out_scores


def _search_lowest_scores(scores: Floats, is_silent: Bools, sides: Ints, labelled_sides: Ints | None) -> Ints:
    """Return all rows by score. No side gives a second segment before each has given one, and silence comes last."""
    order = np.lexsort((scores, is_silent))
    by_side = np.argsort(sides[order], kind="stable")
    sorted_sides, turns = sides[order][by_side], np.empty(len(order), int)
    turns[by_side] = np.arange(len(order)) - np.searchsorted(sorted_sides, sorted_sides)
    earlier = np.sort(labelled_sides) if labelled_sides is not None else np.zeros(0, int)
    earlier_counts = np.searchsorted(earlier, sides[order], "right") - np.searchsorted(earlier, sides[order])
    log_ranks = np.log1p(np.arange(len(order))) + np.log(_SAME_SIDE_PENALTY) * earlier_counts
    return order[np.lexsort((log_ranks, turns, is_silent[order]))]


def _compute_uncertainty_weights(confidence: Floats, prior: ClassPrior | None, budget: int) -> tuple[Floats, Floats]:
    """Return each trial's uncertainty weight, and its rank by `confidence` from 0 to 1.

    A label that is wrong with probability e carries (1 - 2e)^2 of the information of a true one. The estimate of e
    also rises if the model is wrong. So picks cover the pool while labels are noisy, or a CM fails on a new domain.
    """
    _, tie_indices, tie_counts = np.unique(confidence, return_inverse=True, return_counts=True)
    ranks = (tie_counts.cumsum() - (tie_counts + 1) / 2)[tie_indices] / len(confidence)
    information = (1 - 2 * prior.error_rate) ** 2 if prior else 0.0
    exploration_weight = float(np.clip((1 - information) ** 2, *_EXPLORATION_RANGE))
    decay_scale = max(_DECAY_IN_BUDGETS * budget / len(confidence), _DECAY_PER_EXPLORATION * exploration_weight)
    return exploration_weight + (1 - exploration_weight) * np.exp(-ranks / decay_scale), ranks


def _draw_priority_sample(weights: Floats, size: int, rng: np.random.Generator) -> tuple[Ints, Floats]:
    """Return the rows of a priority sample (Duffield et al., 2007), and their inverse inclusion probabilities."""
    if len(weights) <= size:
        return np.arange(len(weights)), np.ones(len(weights))
    priorities = weights / (1 - rng.random(len(weights)))
    order = np.argpartition(-priorities, size)
    rows = np.sort(order[:size])
    return rows, np.maximum(1, priorities[order[size]] / weights[rows])


def _normalize_rows(points: Floats) -> Floats:
    """Scale each row to unit norm, so that an outlier is not selected for its norm alone."""
    return points / (np.linalg.norm(points, axis=1, keepdims=True) + np.float32(1e-12))


def _refine_boundary(
    pool: Pool,
    labelled: Labelled,
    budget: int,
    rng: np.random.Generator,
    confidence: Floats,
    speech_weights: Floats,
    sides: Ints,
    prior: ClassPrior | None,
) -> Selection:
    """A trial whose speech weight is 0 is not selected."""
    uncertainty_weights, ranks = _compute_uncertainty_weights(confidence, prior, budget)
    eligible, sample_size = np.flatnonzero(speech_weights), max(_MIN_CANDIDATES, _CANDIDATES_PER_PICK * budget)
    sample, sample_weights = _draw_priority_sample((uncertainty_weights * speech_weights)[eligible], sample_size, rng)
    rows = eligible[sample]
    projection = FeatureProjection(pool.scores, rows, _DIMENSION, rng)
    labelled_rows = np.sort(rng.permutation(len(labelled.classes))[:_MAX_LABELLED])
    points = _normalize_rows(projection.project_features(pool.scores, rows))
    labelled_points = _normalize_rows(projection.project_features(labelled.scores, labelled_rows))
    is_unusable = labelled.classes[labelled_rows] == UNUSABLE
    to_usable = compute_nearest_distances(points, labelled_points[~is_unusable])
    to_unusable = compute_nearest_distances(points, labelled_points[is_unusable])
    usability = speech_weights[rows] * np.where(to_unusable < np.minimum(to_usable, 1), _NEAR_UNUSABLE_WEIGHT, 1)
    utility = uncertainty_weights[rows] * usability
    target_weights = np.cbrt(uncertainty_weights[rows]) * usability * sample_weights
    distances, identity = np.minimum(to_usable, to_unusable), np.eye(points.shape[1])
    precision = identity + labelled_points.T.astype(np.float64) @ labelled_points / _LABEL_NOISE_VARIANCE
    whitening = solve_triangular(np.linalg.cholesky(precision), identity, lower=True).T.astype(np.float32)

    def select_partition(part: Ints, count: int) -> list[Pick]:
        columns = (column[part] for column in (points, utility, target_weights, distances))
        picks = _select_greedily(whitening, count, sides[rows[part]], *columns)
        keys, part_ranks = pool.scores.ids[rows[part]], ranks[rows[part]]
        return [Pick(keys[row], _format_reason(part_ranks[row], informed_count)) for row, informed_count in picks]

    return Selection(select_in_partitions(len(rows), budget, rng, select_partition), len(rows))


def _select_greedily(
    whitening: Floats,
    count: int,
    sides: Ints,
    points: Floats,
    utility: Floats,
    target_weights: Floats,
    distances: Floats,
) -> list[tuple[int, int]]:
    """Return each pick's row, and the number of trials that it informs. Rank-one updates cost two passes per pick."""
    whitened, squared_norms = points @ whitening, np.einsum("ij,ij->i", points, points)
    target = (whitened * (target_weights / target_weights.sum()).astype(np.float32)[:, None]).T @ whitened
    benefit = np.einsum("ij,ij->i", whitened @ target, whitened).astype(np.float64)
    variance = np.einsum("ij,ij->i", whitened, whitened).astype(np.float64)
    covariance, is_available, picks = np.eye(len(target), dtype=np.float32), np.ones(len(points), bool), []
    for _ in range(count):
        novelty = (distances / _DUPLICATE_DISTANCE).clip(_MIN_WEIGHT, 1) ** 2
        gain = utility * novelty * (benefit.clip(0) + 1e-12) / (variance + _LABEL_NOISE_VARIANCE)
        row = int(np.where(is_available, gain, -1).argmax())
        update = covariance @ whitened[row] / np.float32(np.sqrt(variance[row] + _LABEL_NOISE_VARIANCE))
        target_update = target @ update
        shift, cross_term = whitened @ update, whitened @ (covariance @ target_update)
        is_available[row] = False
        utility = np.where(sides == sides[row], utility * _SAME_SIDE_WEIGHT, utility)
        picks.append((row, int((shift * shift > _INFORMED_VARIANCE_FRACTION * variance)[is_available].sum())))
        benefit += shift * (shift * float(update @ target_update) - 2 * cross_term)
        variance = (variance - shift * shift).clip(0)
        covariance -= np.outer(update, update)
        distances = np.minimum(distances, squared_norms + squared_norms[row] - 2 * (points @ points[row]))
    return picks


def _format_reason(rank: float, informed_count: int) -> str:
    effect = f"tells about {informed_count:,} similar trial{'s' * (informed_count > 1)}"
    cause = f"among the least confident {int(rank * 100) + 1} %"
    if rank >= _MAX_UNCERTAIN_RANK:
        cause = "unlike what is labelled, though the model is confident"
    return f"{cause}; {effect if informed_count else 'one of a kind'}"
