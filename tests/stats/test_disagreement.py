import numpy as np
import pytest
from scipy import stats

from edgewise.stats.estimates import Measured, widest_disagreement


def measured(sample):
    return Measured(sample.mean(), stats.sem(sample), len(sample))


@pytest.mark.parametrize(
    ("subtasks", "expected"),
    [
        ({}, None),
        ({"a": (0.9, 0.01, 30)}, None),
        ({"a": (0.2, 0.02, 30), "b": (0.9, 0.02, 30), "c": (0.6, 0.02, 30)}, ("b", "a")),
        ({"sure": (0.95, 0.001, 30), "but small": (0.9, 0.001, 30)}, None),
        ({"large": (0.9, 0.3, 30), "but noisy": (0.2, 0.3, 30)}, None),
        ({"a": (0.9, 0.01, 30), "b": (0.6, 0.01, 30), "noisy": (-3, 5, 30)}, ("a", "b")),
        ({"a": (1, 0, 2), "b": (0, 0, 2)}, ("a", "b")),
    ],
)
def test_a_gap_must_be_beyond_noise_and_large_enough_to_matter(subtasks, expected):
    assert widest_disagreement({name: Measured(*each) for name, each in subtasks.items()}) == expected


def test_two_subtasks_are_judged_by_welchs_test():
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(200):
        a, b = rng.normal(3, 1, 3), rng.normal(0, 3, 8)
        verdicts.append(stats.ttest_ind(a, b, equal_var=False).pvalue <= 0.05)
        assert bool(widest_disagreement({"a": measured(a), "b": measured(b)})) == verdicts[-1]
    assert 0 < sum(verdicts) < 200


def test_many_subtasks_seldom_disagree_by_chance():
    samples = np.random.default_rng(0).normal(size=(300, 12, 8))
    alarms = [widest_disagreement(dict(enumerate(map(measured, each)))) is not None for each in samples]
    assert np.mean(alarms) <= 0.05
