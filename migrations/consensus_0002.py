"""Format 0002's consensus, frozen with its constants, so that migration 0003 can pin the labels that it gave.

It is two-coin Dawid-Skene with even classes, in which the model that first queued a trial counts as an annotator.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import sqlalchemy as sa

_HISTORY = "SELECT origin, content, annotator, verdict, trusted, said_at, bag FROM annotations ORDER BY id"
_GOLD = """SELECT content, label FROM trials
    WHERE label IN ('spoof', 'bonafide') AND content IN (SELECT content FROM items WHERE kind = 'known')
    ORDER BY CASE WHEN problem IS NULL THEN 1 ELSE 0 END"""
_SCORES = "SELECT content, model, score FROM items ORDER BY round DESC, rank DESC"
_MODELS = sa.table("models", sa.column("name"), sa.column("details", sa.JSON))
_CLASSES = ("spoof", "bonafide")


def compute_consensus(connection: sa.Connection) -> dict[str, float]:
    """Return the probability of bona fide for each content key whose label rests on untrusted votes."""
    if not (votes := _read_class_votes(connection)):
        return {}
    gold = {row.content: _CLASSES.index(row.label) for row in connection.execute(sa.text(_GOLD))}
    thresholds = {
        row.name: float(row.details["threshold"]["value"]) if "threshold" in (row.details or {}) else 0.0
        for row in connection.execute(sa.select(_MODELS))
    }
    model_votes = {row.content: row.score > thresholds[row.model] for row in connection.execute(sa.text(_SCORES))}
    keys, trial = np.unique([row.content for row in votes], return_inverse=True)
    names, annotator = np.unique([row.annotator for row in votes], return_inverse=True)
    vote = np.array([_CLASSES.index(row.verdict) for row in votes])
    trusted, truth = np.array([row.trusted for row in votes], bool), np.array([gold.get(key, -1) for key in keys])
    fixed = 30.0 * np.where(truth >= 0, 2 * truth - 1, np.sign(np.bincount(trial, trusted * (2.0 * vote - 1))))
    is_informative = (truth >= 0) | (np.bincount(trial) > 1)
    scored = np.flatnonzero(is_informative & np.array([key in model_votes for key in keys]))
    trial = np.append(trial[~trusted], scored)
    vote = np.append(vote[~trusted], np.array([model_votes[key] for key in keys[scored]], int))
    annotator = np.append(annotator[~trusted], np.full(len(scored), len(names)))
    prior = np.append(np.full(len(names), 0.75), 0.5)[:, None]
    recall = prior.repeat(2, 1)
    for _ in range(100):
        ratios = np.log(np.stack([(1 - recall[:, 1]) / recall[:, 0], recall[:, 1] / (1 - recall[:, 0])], 1))
        log_odds = np.bincount(trial, (ratios * (recall.sum(1, keepdims=True) > 1))[annotator, vote], len(keys))
        probability = (1 + np.tanh(np.where(fixed, fixed, log_odds) / 2)) / 2
        posterior = np.stack([1 - probability, probability])[:, trial] * is_informative[trial]
        totals = np.stack([np.bincount(annotator, weights, len(prior)) for weights in posterior], 1)
        correct = np.bincount(2 * annotator + vote, posterior[vote, np.arange(len(vote))], totals.size).reshape(-1, 2)
        previous, recall = recall, (correct + 4 * prior) / (totals + 4)
        if np.allclose(previous, recall, atol=1e-4):
            break
    return dict(zip(keys[fixed == 0].tolist(), probability[fixed == 0].tolist(), strict=True))


def _read_class_votes(connection: sa.Connection) -> list[sa.Row[Any]]:
    """Return each annotator's effective vote, without those that their later label of a whole call superseded."""
    latest = {row.origin: row for row in connection.execute(sa.text(_HISTORY))}
    ordered = sorted(latest.values(), key=_get_precedence)
    votes = {(row.content, row.annotator): row for row in ordered if row.verdict in (*_CLASSES, "unsure", "unusable")}
    claims: dict[tuple[str, str], dict[str, sa.Row[Any]]] = defaultdict(dict)
    for row in ordered:
        if row.verdict == "spoof-in-part":
            claims[row.bag, row.annotator][row.content] = row
    for (_, annotator), claim in claims.items():
        keys, precedence = [(content, annotator) for content in claim], _get_precedence(next(iter(claim.values())))
        if all(key in votes and votes[key].verdict != "spoof" for key in keys):
            for key in keys:
                if _get_precedence(votes[key]) < precedence:
                    del votes[key]
    return [row for row in votes.values() if row.verdict in _CLASSES]


def _get_precedence(row: sa.Row[Any]) -> tuple[Any, Any]:
    return row.trusted, row.said_at
