from itertools import combinations, product

import numpy as np
import pytest
from scipy import stats

from benchmarks.calibration import Sampling, World
from edgewise.circuits.soft import Blocks
from edgewise.stats import significance as permutation_test
from edgewise.stats.significance import groupings, p_values, same_circuit_p
from edgewise.stats.similarity import split_halves


def slow_curvature(blocks, half):
    parts = [Blocks(blocks.scores[half == i], blocks.counts[half == i]) for i in (0, 1)]
    singles, means = [part.scores for part in parts], [[part.mean()] for part in parts]

    def rho(left, right):
        return np.mean([stats.spearmanr(x, y).statistic for x, y in product(left, right)])

    fine, coarse = rho(*singles), rho(*means)
    crossed = np.sqrt(rho(singles[0], means[1]) * rho(singles[1], means[0]))
    return (1 - crossed / np.sqrt(fine * coarse)) / (coarse**0.5 - fine**0.5) ** 2


def slow_p_values(a, b):
    """`b` is the noisier."""
    kappa = max(0.35, 1.5 * min(slow_curvature(b, half) for half, _ in split_halves(len(b.counts), 0)))
    rho = stats.spearmanr(np.vstack([a.scores, b.scores]), axis=1).statistic

    def statistic(first, second):
        x, y = (max(np.mean([rho[p] for p in combinations(g, 2)]), 0) ** 0.5 for g in (first, second))
        across = np.mean([rho[p] for p in product(first, second)])
        return max(x * y * (1 - kappa * (x - y) ** 2), min(x, y) ** 2) - across

    first, second = np.split(np.arange(len(rho)), [len(a.counts)])
    permuted = stats.permutation_test((first, second), statistic, alternative="greater", vectorized=False)
    u = (len(first) - 1) * np.var([statistic(first[first != i], second) for i in first])
    v = (len(second) - 1) * np.var([statistic(first, second[second != i]) for i in second])
    freedom = (u + v) ** 2 / (u**2 / (len(first) - 1) + v**2 / (len(second) - 1))
    return permuted.pvalue, stats.t.sf(permuted.statistic / np.sqrt(u + v), freedom)


def test_the_p_value_is_the_larger_of_its_two_twins(world):
    signal, winners = world.signal(), set()
    for correlation in (1, 0.9, 0.7, 0):
        a = world.blocks(signal, Sampling(blocks=4, noise=1))
        b = world.blocks(world.signal(signal, correlation), Sampling(blocks=5, noise=2))
        twins = slow_p_values(a, b)
        winners.add(int(np.argmax(twins)))
        assert same_circuit_p(a, b) == pytest.approx(max(twins), rel=1e-3)
    assert winners == {0, 1}


def test_the_matrix_holds_each_pairs_own_p_value(world):
    signal = world.signal()
    samples = [world.blocks(signal, Sampling(blocks=blocks)) for blocks in (10, 2, 40, 5)]
    matrix = p_values(samples)
    for a, b in combinations(range(4), 2):
        alone = same_circuit_p(samples[a], samples[b])
        assert (alone is None) == (1 in (a, b))
        assert matrix[b, a] == pytest.approx(np.nan if alone is None else alone, abs=1e-3, nan_ok=True)


def test_a_copy_is_the_same_circuit_and_a_constant_block_is_left_out(world):
    a, b = world.blocks(world.signal()), world.blocks(world.signal())
    assert same_circuit_p(a, Blocks(a.scores * 8, a.counts)) > 0.5
    padded = Blocks(np.vstack([0 * a.scores[:1], a.scores]), np.append(1, a.counts))
    assert same_circuit_p(padded, b) == pytest.approx(same_circuit_p(a, b), rel=1e-3)


@pytest.mark.parametrize(("decades", "tail", "fixed"), [(1, 3, 0), (0, 1, 0.5)])
def test_many_edges_do_not_turn_unequal_noise_into_a_difference(monkeypatch, decades, tail, fixed):
    world = World(75_000, seed=0, shared=0, decades=decades, tail=tail)
    signal = world.signal()
    a, b = world.blocks(signal, Sampling(n=400, noise=8)), world.blocks(signal, Sampling(n=400, noise=30))
    assert same_circuit_p(a, b) > 0.05
    monkeypatch.setattr(permutation_test, "curvature", lambda *_: fixed)
    assert same_circuit_p(a, b) < 0.05


@pytest.mark.parametrize(("size", "n_first", "count"), [(6, 2, 15), (20, 10, 10_000)])
def test_groupings_start_from_the_observed_one(size, n_first, count):
    in_first = groupings(size, n_first, 0)
    assert in_first.shape == (count, size)
    assert in_first[0, :n_first].all()
    assert (in_first.sum(1) == n_first).all()
