"""Pairs that are measured together get what each would get alone."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from edgewise.circuits.soft import Blocks, Origin
from edgewise.stats.families import families
from edgewise.stats.significance import p_values
from edgewise.stats.similarity import shared_circuits, similarities
from edgewise.stats.subtasks import blocks_of, overlapping_pairs
from tests.stats.studied import studied
from tests.stats.test_families import measured
from tests.stats.test_shared import GRAPH, Simulation


def test_wordings_of_the_same_facts_get_the_figures_of_each_two_alone():
    simulation = Simulation()
    facts = [range(10), range(10), range(4, 12), range(10), range(20, 27), range(10)]
    subtasks = []
    for i, own in enumerate(facts):
        plain = simulation.subtask(str(i), simulation.own(0.8), counts=range(1, len(own) + 1))
        subtasks.append(replace(plain, blocks=replace(plain.blocks, origins=[Origin(frozenset([x])) for x in own])))
    floor = simulation.subtask("floor", 0).blocks
    together = studied(subtasks, GRAPH)
    assert len(together.overlapping) == 10
    for a, b in combinations(range(len(facts)), 2):
        two = [subtasks[a], subtasks[b]]
        assert together.p_values[a][b] == pytest.approx(p_values(blocks_of(two))[0, 1], rel=1e-3)
        for measure in similarities, lambda some: shared_circuits(some, floor):
            (low, high), alone = measure(subtasks).intervals(), measure(two).pair(0, 1)
            assert (low[a, b], high[b, a]) == pytest.approx((alone.low, alone.high))


def test_samples_overlap_where_their_origins_do():
    rng = np.random.default_rng(0)

    def some(most):
        return frozenset(rng.integers(30, size=rng.integers(most)).tolist())

    origins = [[Origin(some(3), some(3)) for _ in range(2)] for _ in range(30)]
    samples = [Blocks(np.zeros((2, 1), np.float32), np.ones(2, int), each) for each in origins]
    pairs = combinations(range(30), 2)
    expected = [(a, b) for a, b in pairs if any(x.overlaps(y) for x in origins[a] for y in origins[b])]
    assert list(overlapping_pairs(samples)) == expected and 20 < len(expected) < 400


def test_support_is_the_same_when_the_resamples_do_not_fit_in_one_batch():
    values = np.kron(np.eye(20), [[0.4, 0], [0, 0.4]]) + np.kron(np.eye(20), np.full((2, 2), 0.6))
    found = families(measured(values, error=0.05), list(map(str, range(40))), alpha=0.55)
    assert [family.support for family in found] == pytest.approx([0.84] * 20, abs=0.06)
