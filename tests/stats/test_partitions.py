import numpy as np
import pytest
from scipy import stats

from benchmarks.calibration import Sampling, World
from edgewise.errors import EdgewiseError
from edgewise.options.groups import AnalysisOptions
from edgewise.stats.families import infimum, partitions
from edgewise.stats.similarity import similarities
from edgewise.stats.subtasks import SubtaskScores


def grid(world, signals, columns):
    """The circuit depends on the row alone."""
    return [
        SubtaskScores(f"{row},{column}", world.blocks(signal, Sampling()), column + 1, {"row": row, "column": column})
        for row, signal in enumerate(signals)
        for column in range(columns)
    ]


def analyse(subtasks, **settings):
    return partitions(subtasks, similarities(subtasks), AnalysisOptions(**settings))


def test_a_coarser_partition_compares_weighted_means(world):
    subtasks = grid(world, [world.signal(), world.signal()], 3)
    _, rows, columns = analyse(subtasks)
    circuits = [np.average([c.blocks.mean() for c in row], 0, [1, 2, 3]) for row in (subtasks[:3], subtasks[3:])]
    rho = stats.spearmanr(*circuits).statistic
    assert (rows.by, rows.cells, rows.n, columns.by) == ("row", ["row=0", "row=1"], 120, "column")
    assert rows.stability.value == pytest.approx(rho, abs=1e-6)
    assert rows.definition_4.value == pytest.approx((1 + rho) / 2, abs=1e-6)


def test_matching_n_takes_away_what_pooling_adds():
    world = World(4_000, seed=0, shared=0)
    fine, rows = analyse(grid(world, [world.signal()] * 3, 6), pool_by=("row",))
    assert rows.stability.value > fine.stability.value + 0.15
    assert rows.matched.stability == pytest.approx(fine.stability.value, abs=0.03)


def test_the_infimum_is_tested_against_epsilon(world):
    found = analyse(grid(world, [world.signal(), world.signal()], 3))
    value = min(partition.definition_4.value for partition in found)
    for epsilon, expected in [(0.05, (True, True)), (value, (False, False)), (0.9, (False, True))]:
        least = infimum(found, epsilon)
        assert (least.value, least.by) == (value, None)
        assert (least.stable, least.settled) == expected
    assert infimum(found, None).stable is None


def test_an_unknown_label_is_refused_with_the_known_ones(world):
    with pytest.raises(EdgewiseError, match=r"'digits'.*row, column"):
        analyse(grid(world, [world.signal()], 2), pool_by=("digits",))
