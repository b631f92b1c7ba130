from itertools import combinations, product

import numpy as np
import pytest
from scipy import stats

from benchmarks.calibration import Sampling, World
from edgewise.errors import EdgewiseError
from edgewise.stats.significance import compare_groups, compare_stability
from edgewise.stats.similarity import similarities


def rho(subtasks):
    return stats.spearmanr([subtask.blocks.mean() for subtask in subtasks], axis=1).statistic


@pytest.mark.parametrize("correlation", [1, 0.3])
def test_groups_match_scipys_permutation_test(world, correlation):
    signal = world.signal()
    a, b = world.subtasks([signal] * 4), world.subtasks([world.signal(signal, correlation)] * 5)
    values = rho([*a, *b])

    def means(first, second):
        pairs = combinations(first, 2), combinations(second, 2), product(first, second)
        return [np.mean([values[pair] for pair in kind]) for kind in pairs]

    def contrast(first, second):
        *within, across = means(first, second)
        return min(within) - across

    groups = np.arange(4), np.arange(4, 9)
    twin = stats.permutation_test(groups, contrast, alternative="greater", vectorized=False)
    result = compare_groups(a, b)
    assert [result.within_a.value, result.within_b.value, result.across.value] == pytest.approx(means(*groups))
    assert (result.contrast, result.permutation_p) == pytest.approx((twin.statistic, twin.pvalue))
    assert (result.block_p < 0.05) == (result.pooled_p < 0.05) == (correlation < 1)


def test_groups_of_one_still_have_the_pooled_test(world):
    result = compare_groups(world.subtasks([world.signal()]), world.subtasks([world.signal()] * 2))
    assert (result.within_a.value, result.contrast, result.permutation_p, result.block_p) == (None,) * 4
    assert result.pooled_p < 0.05
    with pytest.raises(EdgewiseError, match="at least one"):
        compare_groups([], world.subtasks([world.signal()]))


def test_conditions_on_different_graphs_match_scipys_t_test(world):
    other = World(900, seed=1)
    a, b = world.subtasks([world.signal()] * 5, Sampling(noise=1)), other.subtasks([other.signal()] * 4)
    twin = stats.ttest_ind(rho(a)[np.triu_indices(5, 1)], rho(b)[np.triu_indices(4, 1)])
    result = compare_stability(similarities(a), similarities(b))
    assert (result.t, result.t_test_p) == pytest.approx((twin.statistic, twin.pvalue))
    first, second = similarities(a).stability(), similarities(b).stability()
    assert result.difference.value == pytest.approx(first.value - second.value)
    assert result.difference.error == pytest.approx(np.hypot(first.error, second.error))
    assert result.block_p < 0.05
