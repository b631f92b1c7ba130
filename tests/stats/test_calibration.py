"""A small run of benchmarks/calibration.py, held to the same limits."""

import pytest

from benchmarks.calibration import SCENARIOS, calibrate, group_rates, recovery

QUICK = {"equal noise", "noise, n and scale unequal", "independent noise, 1 against 4"}


@pytest.mark.parametrize("name", sorted(QUICK))
def test_false_alarms_power_and_coverage(name):
    (scenario,) = (scenario for scenario in SCENARIOS if scenario.name == name)
    rates = calibrate(scenario, trials=100, edges=1_000)
    assert rates.false_alarms <= 0.07
    assert rates.power >= 0.9
    assert min(rates.pair_coverage, rates.stability_coverage) >= 0.9
    assert rates.ceiling == pytest.approx(rates.fresh, abs=0.1)


def test_block_level_tests_of_groups_and_conditions():
    rates = group_rates(trials=30, edges=500)
    for test in ("groups, block-level", "conditions, block-level"):
        false_alarms, power = rates[test]
        assert false_alarms <= 0.07
        assert power >= 0.9


def test_planted_families_are_recovered():
    assert recovery(trials=10, edges=1_000) >= 0.9
