"""Estimators that are trained networks. Their outputs are in `Scores.extras`."""

from curator.confidence import TrainingScorer
from curator.errors import CuratorError
from curator.types import Floats, Scores


def get_branch_output(scores: Scores, score_training_data: TrainingScorer) -> Floats:
    """Return the logit of the confidence branch, which is trained jointly with the CM (DeVries & Taylor, 2018)."""
    if "branch" not in scores.extras:
        raise CuratorError(
            "This model has no confidence branch. Train one with `curator init --preset lcnn-branch`, "
            "or use the novelty or max-prob estimator."
        )
    return scores.extras["branch"][:]


def get_supervised_output(scores: Scores, score_training_data: TrainingScorer) -> Floats:
    """Return l_known - l_unknown of a second network, a known/unknown classifier (Wang & Yamagishi, 2022)."""
    return scores.extras["supervised"][:]
