from itertools import product

import numpy as np
import pytest
from scipy import stats

from benchmarks.calibration import Sampling
from edgewise.circuits.soft import Blocks
from edgewise.options.groups import AnalysisOptions
from edgewise.stats.estimates import deviations, leave_one_out
from edgewise.stats.similarity import ranks, similarities, top_k
from edgewise.stats.subtasks import SubtaskScores


def spearman(x, y):
    return stats.spearmanr(x, y).statistic


def overlap(x, y):
    return len(set(np.argsort(-abs(x))[:30]) & set(np.argsort(-abs(y))[:30])) / 30


def kendall(x, y):
    return stats.kendalltau(x, y).statistic


def test_ranks_match_scipy_with_ties():
    scores = np.random.default_rng(0).standard_t(2, 500).round(1)
    np.testing.assert_array_equal(ranks(scores), stats.rankdata(scores))


def test_largest_goes_by_magnitude_and_leaves_out_zeros():
    scores = np.array([1.0, 0, -3, 2, -2])
    assert top_k(scores, 2).tolist() == [2, 3]
    assert top_k(scores, 9).tolist() == [2, 3, 4, 0]


@pytest.mark.parametrize(
    ("similarity", "twin"),
    [
        ("spearman", spearman),
        ("spearman-abs", lambda x, y: spearman(abs(x), abs(y))),
        ("pearson", lambda x, y: stats.pearsonr(x, y).statistic),
        ("top-k", overlap),
        (kendall, kendall),
    ],
)
def test_each_similarity_matches_its_twin(world, similarity, twin):
    subtasks = world.subtasks([world.signal()] * 3, Sampling(n=23))
    for subtask in subtasks:
        subtask.blocks.scores[:, :50] = 0
    expected = [[twin(a.blocks.mean(), b.blocks.mean()) for b in subtasks] for a in subtasks]
    measured = similarities(subtasks, AnalysisOptions(similarity=similarity, top=30))
    np.testing.assert_allclose(measured.values, expected, atol=1e-9)


def slow_stability(circuits, weights, with_self):
    pairs = [(a, b) for a, b in product(range(len(circuits)), repeat=2) if with_self or a != b]
    values = [spearman(circuits[a], circuits[b]) for a, b in pairs]
    return np.average(values, weights=[weights[a] * weights[b] for a, b in pairs])


@pytest.mark.parametrize("with_self", [False, True])
def test_stability_and_its_interval_match_deleting_blocks_one_by_one(world, with_self):
    signal, weights = world.signal(), [1, 2, 5]
    subtasks = [
        SubtaskScores(str(w), world.blocks(signal, Sampling(n=60, blocks=4 + i)), w) for i, w in enumerate(weights)
    ]
    circuits = [subtask.blocks.mean() for subtask in subtasks]
    variances = []
    for i, subtask in enumerate(subtasks):
        others = [np.delete(subtask.blocks.scores, b, 0).mean(0, dtype=float) for b in range(4 + i)]
        figures = [slow_stability([*circuits[:i], c, *circuits[i + 1 :]], weights, with_self) for c in others]
        variances.append((3 + i) * np.var(figures))
    freedom = sum(variances) ** 2 / sum(v**2 / (3 + i) for i, v in enumerate(variances))
    value = slow_stability(circuits, weights, with_self)
    expected = stats.t.interval(0.95, freedom, value, np.sqrt(sum(variances)))

    measured = similarities(subtasks)
    estimate = measured.definition_4() if with_self else measured.stability()
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx((value, *expected))


def test_a_pairs_interval_is_that_of_the_two_alone(world):
    subtasks = world.subtasks([world.signal()] * 3)
    low, high = similarities(subtasks).intervals()
    alone = similarities([subtasks[0], subtasks[2]]).stability()
    assert (low[2, 0], high[0, 2]) == pytest.approx((alone.low, alone.high))


def test_the_jackknife_is_unbiased_for_a_mean_over_unequal_blocks():
    counts = np.array([1, 1, 2, 8, 20])
    scores = np.random.default_rng(0).standard_normal((5, 50_000)) / np.sqrt(counts)[:, None]
    shifts = deviations(leave_one_out(Blocks(scores.astype(np.float32), counts)), counts)
    assert (shifts**2).sum(0).mean() == pytest.approx(1 / counts.sum(), rel=0.02)
