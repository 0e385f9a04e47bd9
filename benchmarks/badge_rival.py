"""One selection of 500 from saved arrays, in a process of its own so that its memory can be measured.

python -m benchmarks.badge_rival ARRAYS.npz scikit-activeml|STRATEGY
"""

import sys
import time
from collections.abc import Callable

import numpy as np


def prepare_scikit_activeml(scores: np.ndarray, embeddings: np.ndarray) -> Callable[[], object]:
    from skactiveml.base import SkactivemlClassifier
    from skactiveml.pool import Badge

    class PrecomputedClassifier(SkactivemlClassifier):
        def fit(self, *_: object) -> "PrecomputedClassifier":
            return self

        def predict_proba(self, _: np.ndarray) -> np.ndarray:
            bonafide = 1 / (1 + np.exp(-scores))
            return np.stack([1 - bonafide, bonafide], 1)

    unlabelled, model = np.full(len(scores), np.nan), PrecomputedClassifier(classes=[0, 1])
    return lambda: Badge(random_state=0).query(embeddings, unlabelled, model, fit_clf=False, batch_size=500)


def prepare_curator(scores: np.ndarray, embeddings: np.ndarray, strategy: str) -> Callable[[], object]:
    from curator.selection import STRATEGIES, Labelled, Pool, run_strategy
    from curator.types import Scores

    STRATEGIES[strategy]  # imports it, since scikit-activeml's import time is excluded too
    ids, logits = np.char.zfill(np.arange(len(scores)).astype("S32"), 32), np.stack([-scores, scores], 1) / 2
    pool = Pool(Scores(ids, logits, embeddings), np.abs(scores), np.ones(len(scores)))
    no_labels = Labelled(Scores(ids[:0], logits[:0], embeddings[:0]), np.zeros(0, int))
    return lambda: run_strategy(strategy, pool, no_labels, 500, np.random.default_rng(0))


if __name__ == "__main__":
    arrays, name = np.load(sys.argv[1]), sys.argv[2]
    run_selection = (
        prepare_scikit_activeml(**arrays) if name == "scikit-activeml" else prepare_curator(**arrays, strategy=name)
    )
    start_time = time.perf_counter()
    run_selection()
    print(time.perf_counter() - start_time)
