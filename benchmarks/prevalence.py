"""Coverage and width of the prevalence interval on simulated scores, beside design-based estimates of the same cost.

The pool has 3,000 clips, or 300 calls of which 4 % are spoofed, and gets five rounds of 100 labels. The model's EER is
10 % unless stated, and 25 % with the simulated listeners, who err on 35 % of their answers. Each reference spends the
same budget on its own sample, and is given the listeners' error rate. The estimator's priors were tuned on this
simulator and on the call corpus's pool. Cells are the coverage in 20 runs, and the mean width in points.

| Pool | `prevalence` | Random sample | Stratified | Prediction-powered |
|---|---|---|---|---|
| 0 % | 100 %, 0.7 | 100 %, 0.8 | 100 %, 0.0 | 100 %, 0.0 |
| 0.5 % | 100 %, 0.5 | 100 %, 1.4 | 70 %, 0.2 | 90 %, 0.9 |
| 2 % | 100 %, 0.9 | 100 %, 2.5 | 80 %, 0.9 | 90 %, 1.9 |
| 10 % | 100 %, 2.8 | 95 %, 5.2 | 90 %, 2.3 | 95 %, 3.6 |
| 50 % | 90 %, 8.0 | 100 %, 8.7 | 100 %, 7.1 | 95 %, 5.2 |
| 2 %, EER 20 % | 95 %, 2.2 | 100 %, 2.6 | 85 %, 1.5 | 95 %, 2.3 |
| 2 %, a model at chance | 100 %, 3.6 | 100 %, 2.4 | 85 %, 2.8 | 95 %, 2.3 |
| 2 %, a fifth unranked | 100 %, 1.1 | 95 %, 2.5 | 75 %, 1.3 | 100 %, 2.1 |
| 2 %, listeners | 100 %, 41.5 | 95 %, 18.6 | 85 %, 20.2 | 95 %, 18.3 |
| 50 %, listeners | 95 %, 56.8 | 95 %, 29.1 | 95 %, 36.5 | 95 %, 28.8 |
| Calls, by segment | 90 %, 0.9 | 100 %, 2.2 | 90 %, 0.9 | 85 %, 1.7 |
| Calls, by call | 100 %, 4.4 | 95 %, 10.2 | 75 %, 2.8 | 90 %, 6.6 |
| Calls, by call, listeners | 95 %, 87.8 | 85 %, 33.7 | 100 %, 55.2 | 80 %, 31.5 |
"""

import argparse
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from curator.metrics.intervals import Z_95, compute_wilson_interval
from curator.metrics.prevalence import PICKED, RANDOM, ChannelLabels, estimate_prevalence
from curator.types import Bools, Floats, Ints

ROUND_COUNT, PICKS_PER_ROUND, AUDITS_PER_ROUND = 5, 90, 10
BUDGET = ROUND_COUNT * (PICKS_PER_ROUND + AUDITS_PER_ROUND)


@dataclass(frozen=True)
class Scenario:
    name: str
    prevalence: float
    eer: float = 0.1
    """Of the final model, on the spoofs that it can rank."""
    hidden_fraction: float = 0.0
    """Of the spoofs: from a generator that scores like bona fide speech."""
    listener_error: float = 0.0
    is_calls: bool = False
    by_recording: bool = False


SCENARIOS = [
    *(Scenario(f"{100 * prevalence:g} %", prevalence) for prevalence in (0, 0.005, 0.02, 0.1, 0.5)),
    Scenario("2 %, EER 20 %", 0.02, eer=0.2),
    Scenario("2 %, a model at chance", 0.02, eer=0.5),
    Scenario("2 %, a fifth unranked", 0.02, hidden_fraction=0.2),
    *(Scenario(f"{100 * p:g} %, listeners", p, eer=0.25, listener_error=0.35) for p in (0.02, 0.5)),
    Scenario("Calls, by segment", 0.04, is_calls=True),
    Scenario("Calls, by call", 0.04, is_calls=True, by_recording=True),
    Scenario("Calls, by call, listeners", 0.04, eer=0.25, listener_error=0.35, is_calls=True, by_recording=True),
]


@dataclass(frozen=True)
class SimulatedPool:
    labels: ChannelLabels
    is_spoof: Bools
    """For each unit that is counted."""
    scores: Floats


def simulate_pool(scenario: Scenario, rng: np.random.Generator) -> SimulatedPool:
    """Simulate 3,000 clips or 300 two-sided calls, and rounds picked by models that differ from the final one."""
    count = 600 if scenario.is_calls else 3000
    recordings = np.arange(count) // (1 + scenario.is_calls)
    sizes = 1 + rng.poisson(6 * scenario.is_calls, count)
    is_spoofed = (rng.random(count) < scenario.prevalence) & (np.arange(count) % 2 >= scenario.is_calls)
    spoof_counts = is_spoofed * np.maximum(1, rng.binomial(sizes, rng.choice([0.9, 0.9, 0.2], count)))
    # Generators differ in difficulty, and bona fide scores have heavy tails. The estimator assumes neither.
    separation = -2 * ndtri(scenario.eer) * rng.choice([0.7, 1.1, 1.5], count)
    signal = -separation * (is_spoofed & (rng.random(count) >= scenario.hidden_fraction))
    noise = rng.standard_t(6, count) / np.sqrt(1.5)
    difficulty = rng.standard_normal(count) * 0.6 - 0.1 * noise  # listeners also suspect what the model suspects

    answers, design, heard_counts = np.zeros((count, 2)), np.full(count, RANDOM), np.zeros(count, int)

    def record_answers(channels: Ints) -> None:
        is_spoof = (
            rng.random(len(channels)) * (sizes - heard_counts)[channels] < (spoof_counts - found_counts)[channels]
        )
        found_counts[channels] += is_spoof
        heard_counts[channels] += 1
        suspicion = (1 - 2 * is_spoof) * ndtri(scenario.listener_error) + difficulty[channels]
        answers[channels, (suspicion + 0.8 * rng.standard_normal(len(channels)) < 0).astype(int)] += 1

    found_counts = np.zeros(count, int)
    for quality in np.linspace(0.2, 1, ROUND_COUNT):
        free_counts = sizes - heard_counts
        record_answers(rng.choice(count, AUDITS_PER_ROUND, replace=False, p=free_counts / free_counts.sum()))
        scores = quality * signal + 0.8 * noise + 0.6 * rng.standard_normal(count)
        # Where spoofs are common, picks lie near the class boundary. Otherwise they are the lowest scores.
        priority = np.abs(scores - np.median(scores)) if scenario.prevalence > 0.3 else scores
        picks = np.argsort(priority + 100 * heard_counts)[:PICKS_PER_ROUND]
        record_answers(picks)
        design[picks] = PICKED
    scores = signal + noise
    labels = ChannelLabels(scores, recordings, sizes, np.zeros((count, 2), int), answers, np.zeros(count, bool), design)
    if scenario.by_recording:
        return SimulatedPool(labels, is_spoofed.reshape(-1, 2).any(1), scores.reshape(-1, 2).min(1))
    is_spoof = np.concatenate([np.arange(size) < spoofs for size, spoofs in zip(sizes, spoof_counts, strict=True)])
    return SimulatedPool(labels, is_spoof, np.repeat(scores, sizes))


def compute_reference_intervals(pool: SimulatedPool, size: int, error: float, rng: np.random.Generator) -> Floats:
    """Return the random-sample, stratified and prediction-powered intervals, each from `size` labels of its own.

    They are told the listeners' error rate, and correct for it (Rogan & Gladen, 1978).
    """
    answers = (pool.is_spoof ^ (rng.random(len(pool.is_spoof)) < error))[np.argsort(pool.scores)]
    rows = rng.choice(len(answers), size, replace=False)
    random_sample = compute_wilson_interval(answers[rows].sum(), size)
    # Equal allocation to five strata of rank, each twice the size of the one below it.
    strata = np.split(answers, len(answers) * np.array([1, 3, 7, 15]) // 31)
    samples = [rng.permutation(stratum)[: size // 5] for stratum in strata]
    weights, counts = np.array(list(map(len, strata))) / len(answers), np.array(list(map(len, samples)))
    rates = np.array([sample.mean() for sample in samples])
    variance = weights**2 @ (rates * (1 - rates) / counts * (1 - counts / (weights * len(answers))).clip(0))
    stratified = weights @ rates + Z_95 * np.sqrt(variance) * np.array([-1, 1])
    # PPI++ (Angelopoulos et al., 2023), with an oracle's threshold for its predictions.
    predictions = np.arange(len(answers)) < max(1, pool.is_spoof.sum())
    weight = np.cov(answers[rows], predictions[rows])[0, 1] / (predictions[rows].var() or 1)
    residuals = answers[rows] - weight * predictions[rows]
    powered = weight * predictions.mean() + residuals.mean() + Z_95 * residuals.std() / size**0.5 * np.array([-1, 1])
    return ((np.array([random_sample, stratified, powered]) - error) / (1 - 2 * error)).clip(0, 1)


def measure_scenario(scenario: Scenario, seeds: range) -> tuple[Floats, Floats]:
    """Return the coverage and the mean width of `prevalence` and of the three references."""
    is_covered, widths = [], []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        pool = simulate_pool(scenario, rng)
        result = estimate_prevalence(pool.labels, by_recording=scenario.by_recording)
        size = BUDGET // 7 if scenario.by_recording else BUDGET  # a call's label costs the 7 segments of its caller
        references = compute_reference_intervals(pool, size, scenario.listener_error, rng)
        low, high = np.vstack([[result.low, result.high], references]).T
        is_covered.append((low - 1e-9 <= pool.is_spoof.mean()) & (pool.is_spoof.mean() <= high + 1e-9))
        widths.append(high - low)
    return np.mean(is_covered, 0), np.mean(widths, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="For each row.")
    parser.add_argument("--first-seed", type=int, default=3000)
    arguments = parser.parse_args()
    print("Coverage, and mean width in points\n| Pool | `prevalence` | Random | Stratified | Prediction-powered |")
    for scenario in SCENARIOS:
        results = measure_scenario(scenario, range(arguments.first_seed, arguments.first_seed + arguments.runs))
        cells = [f"{100 * coverage:.0f} %, {100 * width:.1f}" for coverage, width in zip(*results, strict=True)]
        print(f"| {scenario.name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
