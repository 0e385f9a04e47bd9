"""Scored pools built from arrays."""

import numpy as np

from curator.selection import Labelled, Pool, run_strategy
from curator.types import Scores


def make_pool(embeddings, scores=None, speech=None):
    """Return a `Pool` in which each trial's id is its row index."""
    embeddings = np.array(embeddings, np.float32)
    scores = np.linspace(-3, 3, len(embeddings)) if scores is None else np.array(scores, float)
    ids = np.array([f"{row:09}" for row in range(len(scores))], "S32")
    speech = np.ones(len(scores)) if speech is None else np.array(speech, float)
    return Pool(Scores(ids, np.stack([-scores, scores], 1) / 2, embeddings), np.abs(scores), speech)


NO_LABELS = Labelled(make_pool(np.zeros((0, 0))).scores, np.zeros(0, int))


def select_rows(strategy, pool, budget, labelled=NO_LABELS, seed=0):
    return [int(pick.id) for pick in run_strategy(strategy, pool, labelled, budget, np.random.default_rng(seed)).picks]
