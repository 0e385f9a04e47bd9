"""Whether listeners' answers can pay. Where spoofs are rare, most `spoof` answers are errors on bona fide speech."""

from collections.abc import Iterable

from curator.labels.state import LabelState
from curator.metrics.intervals import compute_wilson_interval
from curator.types import CLASS_NAMES

_MIN_ANSWERS = 20  # for a rate; a heuristic
_MAX_WRONG_FRACTION = 0.5  # of `spoof` answers; above it, such an answer is more likely wrong than right
_REQUEST = (
    "More listening cannot pay. Import case outcomes instead, such as confirmed frauds, with `curator label FILE "
    '--trusted`, and audio known to be real, as in `curator label --where "audio_channel = 0" --as bonafide --trusted`.'
)


def advise_on_listeners(state: LabelState, pool_spoof_prior: float | None, pool_size: int) -> str | None:
    """Return advice if most of the listeners' `spoof` answers must be wrong, and otherwise None.

    Args:
        state: The labels.
        pool_spoof_prior: The learner's estimate of the pool's spoofed fraction, if it has one.
        pool_size: The number of pool trials.
    """
    unchecked_keys = [key for key, consensus in state.consensus.items() if not consensus.is_trusted]
    spoof_count, answer_count = _count_answers(state, unchecked_keys)
    if answer_count < _MIN_ANSWERS:
        return None
    known_labels = {key: consensus.label for key, consensus in state.consensus.items() if consensus.is_trusted}
    real_keys = [key for key, label in {**state.gold_labels, **known_labels}.items() if label == "bonafide"]
    error_count, checked_count = _count_answers(state, real_keys)
    rate = spoof_count / answer_count
    error_rate = error_count / checked_count if checked_count >= _MIN_ANSWERS else 0.0
    # At least 1 - rate of the trials are bona fide, if listeners err about equally on both classes.
    if 0 < rate < _MAX_WRONG_FRACTION and error_rate * (1 - rate) > _MAX_WRONG_FRACTION * rate:
        return (
            f"Listeners call {error_rate:.0%} of known bona fide audio spoofed, and {rate:.0%} of the pool's, "
            f"so most of their `spoof` answers are wrong. {_REQUEST}"
        )
    if pool_spoof_prior is None:
        return None
    # Two lower bounds on the fraction of the pool that listeners would flag: those flagged, and the random sample's.
    flagged_fraction = rate * len(unchecked_keys) / max(pool_size, 1)
    sample_spoof_count, sample_count = _count_answers(state, state.random_sample_keys.intersection(unchecked_keys))
    if sample_count >= _MIN_ANSWERS:
        flagged_fraction = max(flagged_fraction, compute_wilson_interval(sample_spoof_count, sample_count).low)
    if spoof_count < _MIN_ANSWERS or pool_spoof_prior >= (1 - _MAX_WRONG_FRACTION) * flagged_fraction:
        return None
    return (
        f"Listeners answer `spoof` {rate:.0%} of the time, but about {pool_spoof_prior:.0%} of the pool seems "
        f"spoofed, so most of those answers are wrong. {_REQUEST}"
    )


def _count_answers(state: LabelState, content_keys: Iterable[str]) -> tuple[int, int]:
    """Return the number of untrusted `spoof` votes on `content_keys`, and of untrusted votes for either class."""
    verdicts = [vote.verdict for key in content_keys for vote in state.get_votes(key) if not vote.trusted]
    return verdicts.count("spoof"), sum(map(verdicts.count, CLASS_NAMES))
