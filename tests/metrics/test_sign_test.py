import numpy as np
import pytest

from curator.metrics.sign_test import compute_sign_test_p_value


def test_the_sign_test_counts_each_recording_once():
    gains = np.array([1] * 9 + [-1] + [0] * 5)
    assert compute_sign_test_p_value(gains, list("abcdefghijklmno")) == pytest.approx(2 * 11 / 2**10)
    assert compute_sign_test_p_value(gains, list("aaaaaaaaajklmno")) == 1
    assert compute_sign_test_p_value(gains[10:], list("klmno")) == 1
    assert compute_sign_test_p_value(gains[:0], []) is None
