from types import SimpleNamespace as Fields

import numpy as np
import pytest

from edgewise.recipes.claims import FAILED, HELD, INCONCLUSIVE, in_every_seed, is_highest
from edgewise.recipes.dyck import Seeds


@pytest.mark.parametrize(("values", "verdict"), [([1, 2], HELD), ([1, -2], INCONCLUSIVE), ([-1, -2], FAILED)])
def test_a_claim_holds_or_fails_only_in_every_seed(values, verdict):
    assert in_every_seed("", "", np.array(values), np.array(values) > 0).verdict == verdict


@pytest.mark.parametrize(
    ("high", "lows", "verdict"),
    [
        ([3, 4], [[1, 2], [0, 1]], HELD),
        ([3, 4], [[1, 2], [0, 3.5]], INCONCLUSIVE),
        ([3, 4], [[1, 2], [5, 6]], FAILED),
        ([9], [[1]], INCONCLUSIVE),
    ],
)
def test_models_differ_only_if_their_seeds_lie_apart(high, lows, verdict):
    assert is_highest("", "", *map(np.array, (high, *lows))).verdict == verdict


def test_the_gap_is_a_median_over_the_steps_before_the_checkpoint():
    curve = [Fields(step=step, gap=gap) for step, gap in [(0, 9), (600, 1), (800, 2), (1000, 7), (2000, 0.5)]]
    seeds = Seeds([Fields(curve=curve, checkpoints=[Fields(step=step) for step in (0, 1000, 2000)])])
    assert [*seeds.at(1500).gap, *seeds.gap] == [2, 0.5]
