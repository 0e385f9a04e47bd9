"""Feature scaling."""

from curator.types import Floats

# Fraction of the mean standard deviation that is added to each feature's. A heuristic.
_DAMPING_FRACTION = 0.01


def compute_damped_std(features: Floats) -> Floats:
    """Return a positive divisor for each column of `features`: its standard deviation plus 1 % of their mean.

    Dividing by it does not amplify the noise of a nearly constant column. If every column is constant, it is 1.
    """
    deviations = features.std(0)
    return deviations + (_DAMPING_FRACTION * deviations.mean() or 1.0)
