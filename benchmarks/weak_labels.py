"""What a probe learns from labels that need no annotator: known bona fide clips, and the outcomes of whole calls.

python -m benchmarks.weak_labels [known_real] [calls]
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

from benchmarks.data import SHARED, get_or_measure, print_table
from benchmarks.rare_spoofs import Case, create_workspace
from benchmarks.timing import run_benchmarks
from curator.inference import stored_models
from curator.inference.pool import PoolIndex
from curator.labels.splits import load_training_data, resolve_evaluation_sets
from curator.learners.probe.learner import fit_probe
from curator.metrics.detection import compute_eer
from curator.models.base import Countermeasure
from curator.types import BONAFIDE, Trial

SEED_COUNT, KNOWN_REAL_COUNT, CALL_COUNT, CLIPS_PER_CALL = 5, 300, 200, 6


class Corpus:
    def __init__(self, name: str) -> None:
        self.context = context = create_workspace(Case(name), f"weak-labels-{name}", 0)._context
        self.index, self.data = PoolIndex.read(context), load_training_data(context)
        self.model = stored_models.load_stored_model(context)[1]
        sets = resolve_evaluation_sets(context, ["new"])
        with context.db.read() as tx:
            trials = context.catalog.get_by_id(tx, self.index.trial_keys.ids.tolist())
            self.test = context.catalog.list_in_sets(tx, sets)
        self.truth = pd.read_csv(SHARED / "data" / name / "pool_truth.csv", index_col="trial")
        labels = self.truth.label.to_dict()
        self.real, self.spoofs = (
            [replace(trial, label=label) for trial in trials if labels[trial.name] == label]
            for label in ("bonafide", "spoof")
        )

    def compute_error_rates(self, model: Countermeasure) -> list[float]:
        """Return the test EER, and the fraction of bona fide test clips that the model's own threshold rejects."""
        with self.context.use_temporary_cache(*[model.fingerprint] * (model is not self.model)) as context:
            scores, classes = stored_models.score_labelled_trials(context, model, self.test)
        real = scores[classes == BONAFIDE]
        return [compute_eer(real, scores[classes != BONAFIDE]), float((real < 0).mean())]

    def fit_and_evaluate(
        self, labels: Sequence[Trial], *, bags: Sequence[list[Trial]] = (), pool: Sequence[Trial] = ()
    ) -> list[float | None]:
        """Return the error rates after trusted `labels`, and the estimated spoof fraction. `pool` replaces the pool."""
        content_keys = {trial.content_key for trial in (*pool, *labels)}
        index = self.index.select_rows(np.sort(self.index.find_rows(content_keys))) if pool else self.index
        data = replace(
            self.data, annotated=list(labels), bags=list(bags), trusted=frozenset(t.content_key for t in labels)
        )
        fit = fit_probe(self.context, self.model, data, index)
        return [*self.compute_error_rates(fit.probe), fit.estimates.prior.spoof_fraction]


get_corpus = cache(Corpus)


def draw_trials(trials: Sequence[Trial], count: int, seed: int) -> list[Trial]:
    return [trials[row] for row in np.random.default_rng(seed).permutation(len(trials))[:count]]


def format_mean_cells(results: Sequence[Sequence[float | None]]) -> list[str]:
    means = pd.DataFrame(results, dtype=float).mean()
    return ["" if np.isnan(mean) else f"{100 * mean:.1f} %" for mean in means]


def measure_known_real(name: str, *, speakers: int | None = None, spoof_fraction: float | None = None) -> list[str]:
    def measure() -> object:
        corpus = get_corpus(name)
        speaker = corpus.truth.speaker[[trial.name for trial in corpus.real]]
        allowed = speaker.isin(speaker.value_counts().index[:speakers])
        known = [trial for trial, is_allowed in zip(corpus.real, allowed, strict=True) if is_allowed]
        pool = (
            []
            if spoof_fraction is None
            else corpus.real + corpus.spoofs[: round(len(corpus.real) * spoof_fraction / (1 - spoof_fraction))]
        )
        return [
            corpus.fit_and_evaluate(draw_trials(known, KNOWN_REAL_COUNT, seed), pool=pool) for seed in range(SEED_COUNT)
        ]

    case = name + (f", known clips from {speakers} of the speakers" if speakers else "")
    case += "" if spoof_fraction is None else f", {100 * spoof_fraction:.0f} % spoofs"
    return [case, *format_mean_cells(get_or_measure(f"known real, {case}", measure))]


def benchmark_known_real() -> None:
    rows = []
    for name in ("field", "wild"):
        rows.append(
            [
                f"{name}, the LCNN",
                *format_mean_cells([[*get_corpus(name).compute_error_rates(get_corpus(name).model), None]]),
            ]
        )
        rows += [measure_known_real(name), measure_known_real(name, speakers=1), measure_known_real(name, speakers=3)]
    rows += [measure_known_real("field", spoof_fraction=spoof_fraction) for spoof_fraction in (0.1, 0.01, 0.0)]
    rows.append(measure_known_real("field", speakers=3, spoof_fraction=0.1))
    print_table(["Case", "Test EER", "Real rejected", "Spoofs estimated"], rows)


def benchmark_calls() -> None:
    """Half of the calls are real, and each of the others has one spoofed clip. The pool contains nothing else."""

    def measure() -> object:
        corpus, results = get_corpus("field"), {}
        spoofs = corpus.spoofs[: CALL_COUNT // 2]
        real = corpus.real[: CALL_COUNT * CLIPS_PER_CALL - len(spoofs)]
        for seed in range(SEED_COUNT):
            shuffled = iter(draw_trials(real, len(real), seed))
            bags = [[spoof, *(next(shuffled) for _ in range(CLIPS_PER_CALL - 1))] for spoof in spoofs]
            bonafide_calls, pool = list(shuffled), real + spoofs
            spread = [replace(trial, label="spoof") for bag in bags for trial in bag]
            for name, result in {
                "Each call's label spread over its segments": corpus.fit_and_evaluate(
                    bonafide_calls + spread, pool=pool
                ),
                "Call labels alone": corpus.fit_and_evaluate(bonafide_calls, bags=bags, pool=pool),
                "Only the spoofed calls labelled": corpus.fit_and_evaluate([], bags=bags, pool=pool),
                "Every segment labelled": corpus.fit_and_evaluate(pool, pool=pool),
            }.items():
                results.setdefault(name, []).append(result[:2])
        return results

    rows = [[name, *format_mean_cells(results)] for name, results in get_or_measure("calls", measure).items()]
    print_table(["Labels", "Test EER", "Real rejected"], rows)


if __name__ == "__main__":
    run_benchmarks([benchmark_known_real, benchmark_calls])
