"""EER, DCF, Cllr and t-DCF. The arguments `bonafide` and `spoof` are the scores of each class.

A miss is a bona fide trial rejected, and a false alarm is a spoof accepted, as in ASVspoof.
"""

import math
from typing import NamedTuple

import numpy as np

from curator.errors import CuratorError
from curator.types import Floats

_MISS_WEIGHT = 1.9  # from ASVspoof 5: spoof prior 0.05, miss cost 1, false-accept cost 10


class DetCurve(NamedTuple):
    """Error rates when every score up to and including each threshold is rejected."""

    miss: Floats
    false_alarm: Floats
    thresholds: Floats

    @property
    def eer_index(self) -> int:
        return int(np.abs(self.miss - self.false_alarm).argmin())

    @property
    def eer(self) -> float:
        return float(self.miss[self.eer_index] + self.false_alarm[self.eer_index]) / 2


def validate_scores(bonafide: Floats, spoof: Floats) -> None:
    if not len(bonafide) or not len(spoof):
        raise CuratorError(
            f"This needs both classes, but has {len(bonafide)} bona fide and {len(spoof)} spoofed trials."
        )
    if not (np.isfinite(bonafide).all() and np.isfinite(spoof).all()):
        raise CuratorError("The scores contain NaN or infinite values; expected finite numbers.")


def compute_det_curve(bonafide: Floats, spoof: Floats, *, group_ties: bool = True) -> DetCurve:
    """`group_ties=False` splits equal scores like the official routine, which gives constant scores an EER of 100 %."""
    validate_scores(bonafide, spoof)
    scores = np.concatenate([bonafide, spoof]).astype(np.float64)
    order = np.argsort(scores, kind="stable")
    thresholds, miss_counts = scores[order], np.cumsum(order < len(bonafide))
    miss = miss_counts / len(bonafide)
    false_alarm = (len(spoof) - (np.arange(1, len(scores) + 1) - miss_counts)) / len(spoof)
    rows = np.append(np.diff(thresholds) > 0, True) if group_ties else slice(None)
    return DetCurve(
        np.append(0.0, miss[rows]), np.append(1.0, false_alarm[rows]), np.append(thresholds[0] - 1e-3, thresholds[rows])
    )


def compute_eer(bonafide: Floats, spoof: Floats) -> float:
    return compute_det_curve(bonafide, spoof).eer


def compute_official_eer(bonafide: Floats, spoof: Floats) -> float:
    return compute_det_curve(bonafide, spoof, group_ties=False).eer


def compute_eer_threshold(bonafide: Floats, spoof: Floats) -> float:
    """Return the midpoint of the two scores on either side of the EER."""
    curve = compute_det_curve(bonafide, spoof)
    return float(curve.thresholds[curve.eer_index : curve.eer_index + 2].mean())


def compute_error_rates(bonafide: Floats, spoof: Floats, threshold: float) -> tuple[float, float]:
    """Return the miss rate and the false-alarm rate at `threshold`."""
    return float(np.mean(bonafide <= np.float64(threshold))), float(np.mean(spoof > np.float64(threshold)))


def compute_balanced_threshold(
    bonafide: Floats, spoof: Floats, model_threshold: float, *, tolerance: float = 0.0
) -> float:
    """Return `model_threshold`, or the EER threshold if its error rates differ by more than chance plus `tolerance`."""
    miss, false_alarm = compute_error_rates(bonafide, spoof, model_threshold)
    mean, gap = (miss + false_alarm) / 2, abs(miss - false_alarm)
    chance_gap = 2 * math.sqrt(mean * (1 - mean) * (1 / len(bonafide) + 1 / len(spoof)))
    return model_threshold if gap <= chance_gap + tolerance and gap < 1 else compute_eer_threshold(bonafide, spoof)


def compute_rejection_threshold(bonafide: Floats, count: int) -> float:
    """Return the highest threshold that rejects at most `count` of the `bonafide` scores."""
    if count >= len(bonafide):
        return float(bonafide.max())
    return math.nextafter(float(np.sort(bonafide)[count]), -math.inf)


def compute_min_dcf(bonafide: Floats, spoof: Floats) -> float:
    curve = compute_det_curve(bonafide, spoof)
    return float((_MISS_WEIGHT * curve.miss + curve.false_alarm).min())


def compute_act_dcf(bonafide: Floats, spoof: Floats) -> float:
    threshold = -math.log(_MISS_WEIGHT)
    return float(_MISS_WEIGHT * np.mean(bonafide < threshold) + np.mean(spoof >= threshold))


def compute_cllr(bonafide: Floats, spoof: Floats) -> float:
    return float(np.logaddexp(0, -bonafide).mean() + np.logaddexp(0, spoof).mean()) / (2 * math.log(2))


def compute_miss_rate_at(bonafide: Floats, spoof: Floats, false_alarm: float) -> float:
    curve = compute_det_curve(bonafide, spoof)
    return float(curve.miss[curve.false_alarm <= false_alarm].min())


def compute_min_tdcf(
    bonafide: Floats, spoof: Floats, target: Floats, nontarget: Floats, asv_spoof: Floats
) -> tuple[float, float]:
    """Return the 2019 and the 2021 form, with the ASV system fixed at its EER threshold."""
    asv_curve = compute_det_curve(target, nontarget, group_ties=False)
    threshold = asv_curve.thresholds[asv_curve.eer_index]
    c0 = 0.9405 * np.mean(target < threshold) + 0.095 * np.mean(nontarget >= threshold)
    c1, c2 = 0.9405 - c0, 0.5 * np.mean(asv_spoof >= threshold)
    if min(c1, c2) <= 0:
        raise CuratorError("t-DCF is undefined: this ASV system accepts no spoofs, or is worse than rejecting all.")
    curve = compute_det_curve(bonafide, spoof)
    cost = (c1 * curve.miss + c2 * curve.false_alarm).min()
    return float(cost / min(c1, c2)), float((c0 + cost) / (c0 + min(c1, c2)))


def compute_auroc(positive: Floats, negative: Floats) -> float:
    """Return the probability that a positive scores higher than a negative. A tie counts as one half."""
    curve = compute_det_curve(positive, negative)
    return float(np.trapezoid(1 - curve.miss[::-1], curve.false_alarm[::-1]))
