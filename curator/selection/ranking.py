"""Strategies that use no embeddings: those of Wang & Yamagishi (SLT 2022), and a review list by score."""

import numpy as np

from curator.selection import Labelled, Pick, Pool, Selection


def select_random(pool: Pool, labelled: Labelled, budget: int, rng: np.random.Generator) -> Selection:
    rows = rng.choice(len(pool), budget, replace=False)
    return Selection([Pick(key, "drawn at random") for key in pool.scores.ids[rows]], len(pool))


def select_lowest_confidence(pool: Pool, labelled: Labelled, budget: int, rng: np.random.Generator) -> Selection:
    rows = np.argsort(pool.confidence, kind="stable")[:budget]
    reasons = (f"number {rank:,} of {len(pool):,} from the least confident" for rank in range(1, budget + 1))
    return Selection(list(map(Pick, pool.scores.ids[rows], reasons)), len(pool))


def select_lowest_score(pool: Pool, labelled: Labelled, budget: int, rng: np.random.Generator) -> Selection:
    rows = np.argsort(pool.scores.values, kind="stable")[:budget]
    reasons = (f"number {rank:,} of {len(pool):,} from the lowest score" for rank in range(1, budget + 1))
    return Selection(list(map(Pick, pool.scores.ids[rows], reasons)), len(pool))


def select_without_most_confident(pool: Pool, labelled: Labelled, budget: int, rng: np.random.Generator) -> Selection:
    """Exclude the most confident trials, one for every pick so far, then sample uniformly.

    The paper discards them permanently. Here they are ranked again in each round, so the strategy is stateless.
    """
    rows = np.argsort(pool.confidence, kind="stable")[: max(budget, len(pool) - budget - len(labelled.classes))]
    reason = f"drawn at random, after leaving out the {len(pool) - len(rows):,} most confident"
    return Selection([Pick(key, reason) for key in pool.scores.ids[rng.choice(rows, budget, replace=False)]], len(pool))
