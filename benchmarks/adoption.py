"""The adoption rule and the intervals, on simulated scores whose true error is known: python -m benchmarks.adoption"""

import argparse
from collections.abc import Callable
from itertools import product

import numpy as np
from scipy.special import ndtri

from curator.metrics.adoption import decide_adoption
from curator.metrics.intervals import compute_eer_interval, estimate_eer_change
from curator.metrics.label_checks import find_label_issue
from curator.metrics.validation import ValidationScores, compute_importance_weights
from curator.types import Floats, Ints

POOL_SIZE, RANDOM_FRACTION = 2000, 0.2
CORRELATION = 0.5  # of two models' errors
DEV_SIZES = (0, 10, 40, 200)
LABEL_ERROR_RATES = {"true": 0.0, "20 % wrong": 0.2, "35 % wrong": 0.35, "random": 0.5, "reversed": 1.0}
ACTIVE = "active"


def simulate_model_scores(classes: Ints, eers: tuple[float, float], noise: Callable[[], Floats]) -> list[Floats]:
    """Gaussian scores with these true EERs. `noise` draws one standard normal value for each trial."""
    shared = np.sqrt(CORRELATION) * noise()
    return [shared + np.sqrt(1 - CORRELATION) * noise() - ndtri(eer) * (2 * classes - 1) for eer in eers]


def simulate_adoption(
    rng: np.random.Generator, eers: tuple[float, float], *, dev: int, error_rate: float, labels: int
) -> bool:
    """One round. Most labels are of the trials nearest the active model's threshold, which favours the candidate."""
    truth = rng.integers(2, size=POOL_SIZE)
    active, candidate = simulate_model_scores(truth, eers, lambda: rng.standard_normal(POOL_SIZE))
    random_count = round(RANDOM_FRACTION * labels)
    rows = np.append(
        np.arange(random_count), random_count + np.argsort(np.abs(active[random_count:]))[: labels - random_count]
    )
    if error_rate == 1:  # a model of reversed labels predicts them as well as it would have predicted the truth
        candidate = -candidate
    answers = truth[rows] ^ (rng.random(labels) < error_rate)
    weights = {ACTIVE: compute_importance_weights(active[rows], active)}
    sets = [ValidationScores("labels", answers, rows, candidate[rows], {ACTIVE: active[rows]}, "pool", True, weights)]
    issue = find_label_issue(sets)
    if dev:
        classes = np.arange(dev) % 2
        active, candidate = simulate_model_scores(classes, eers, lambda: rng.standard_normal(dev))
        sets.append(
            ValidationScores(
                "dev", classes, np.arange(dev), -candidate if error_rate == 1 else candidate, {ACTIVE: active}
            )
        )
    return decide_adoption(sets, [ACTIVE], label_issue=issue).adopted


def print_adoption_table(cases: list[tuple[float, float]], runs: int, max_error_rate: float = 1.0) -> None:
    """Each cell is the adoption rate, over the cases and over rounds of 100 and 500 labels."""
    rng = np.random.default_rng(0)
    print("| Labels |", " | ".join(f"Dev of {size}" for size in DEV_SIZES), "|")
    for name, error_rate in LABEL_ERROR_RATES.items():
        if error_rate > max_error_rate:
            continue
        cells = []
        for dev in DEV_SIZES:
            rates = [
                np.mean(
                    [
                        simulate_adoption(rng, eers, dev=dev, error_rate=error_rate, labels=labels)
                        for eers in cases * runs
                    ]
                )
                for labels in (100, 500)
            ]
            cells.append(", ".join(f"{100 * rate:.0f}" for rate in rates))
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def simulate_coverage(
    rng: np.random.Generator, *, calls: int, segments: int, eer: float, shared: float = 0.6
) -> list[bool]:
    """Whether the truth is within: an interval over trials, one over recordings, and the paired one over recordings."""
    groups = np.repeat(np.arange(calls), rng.integers(1, 2 * segments, calls))
    classes = groups % 2

    def draw_noise() -> Floats:
        call_noise, segment_noise = rng.standard_normal(calls)[groups], rng.standard_normal(len(groups))
        return np.sqrt(shared) * call_noise + np.sqrt(1 - shared) * segment_noise

    before, after = simulate_model_scores(classes, (eer, 1.5 * eer), draw_noise)
    intervals = compute_eer_interval(before, classes), compute_eer_interval(before, classes, groups)
    change = estimate_eer_change(before, after, classes, groups).interval
    return [low <= eer <= high for low, high in intervals] + [change.low <= eer / 2 <= change.high]


def print_coverage_table(runs: int) -> None:
    rng = np.random.default_rng(0)
    print("| Recordings | Segments each | True EER | By trial | By recording | Paired change |")
    for (calls, segments), eer in product(((10, 30), (40, 20), (40, 1), (400, 1)), (0.03, 0.2)):
        rates = np.mean([simulate_coverage(rng, calls=calls, segments=segments, eer=eer) for _ in range(runs)], axis=0)
        cells = [calls, segments, *(f"{100 * rate:.0f} %" for rate in (eer, *rates))]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300, help="For each figure.")
    runs = parser.parse_args().runs
    print("Adopted (%), of candidates 5 points worse than an active model at 5, 15 or 30 %")
    print_adoption_table([(0.05, 0.10), (0.15, 0.20), (0.30, 0.35)], runs // 3)
    print("\nAdopted (%), of candidates at 12 % against an active model at 35 %")
    print_adoption_table([(0.35, 0.12)], runs // 3, max_error_rate=0.35)
    print("\nHow often the 95 % interval holds the truth")
    print_coverage_table(runs)


if __name__ == "__main__":
    main()
