from itertools import permutations

import numpy as np
import pytest
from scipy import stats

from edgewise.stats.mantel import mantel


def gaps(values):
    return abs(values[:, None] - values)


def test_mantel_matches_every_reordering():
    x, y = (gaps(row) for row in np.random.default_rng(0).random((2, 5)))
    upper = np.triu_indices(5, 1)
    r = [np.corrcoef(x[np.ix_(order, order)][upper], y[upper])[0, 1] for order in permutations(range(5))]
    result = mantel(x, y)
    assert (result.r, result.p_value) == pytest.approx((r[0], np.mean(np.array(r) >= r[0] - 1e-12)))


def test_holding_a_common_cause_fixed_removes_the_link():
    rng = np.random.default_rng(0)
    length = gaps(rng.random(20))
    x, y = (length + 0.3 * gaps(rng.random(20)) for _ in range(2))
    xy, xz, yz = (
        stats.pearsonr(a[np.triu_indices(20, 1)], b[np.triu_indices(20, 1)]).statistic
        for a, b in [(x, y), (x, length), (y, length)]
    )
    partial = mantel(x, y, length)
    assert partial.r == pytest.approx((xy - xz * yz) / np.sqrt((1 - xz**2) * (1 - yz**2)))
    assert mantel(x, y).p_value < 0.001
    assert partial.p_value > 0.05


def test_nothing_to_correlate():
    x = gaps(np.arange(5.0) ** 2)
    assert mantel(x, 0 * x) is None
    assert mantel(x[:3, :3], x[:3, :3]) is None
    assert mantel(x, x, 2 * x) is None
    assert mantel(x, x, 0 * x) == mantel(x, x)
