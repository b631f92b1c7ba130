import pytest

from edgewise.stats.comparison import Evidence, judge
from edgewise.stats.estimates import Estimate


def evidence(low, ceiling, p):
    similarity = Estimate(value=low + 0.02, low=low, high=low + 0.04, error=0.01)
    return Evidence(similarity=similarity, ceilings=(ceiling, ceiling), p_value=p, n=32)


@pytest.mark.parametrize(
    ("pair", "verdict"),
    [
        (evidence(0.3, 0.8, 0.01), "different"),
        (evidence(0.75, 0.8, 0.01), "different"),
        (evidence(0.73, 0.8, 0.4), "alike"),
        (evidence(0.71, 0.8, 0.4), "too noisy"),
        (evidence(0.1, 0.1, 0.4), "too noisy"),
        (evidence(0.75, 0.8, None), "untested"),
    ],
)
def test_verdicts(pair, verdict):
    (judgement,) = judge([pair], margin=0.1)
    assert judgement.verdict == verdict
    assert (judgement.n_needed is not None) == (verdict == "too noisy")


def test_verdicts_are_corrected_for_the_number_of_pairs():
    pairs = [evidence(0.3, 0.8, p) for p in (0.001, 0.04, 0.5, 0.6)]
    assert [j.verdict == "different" for j in judge(pairs, 0.1)] == [True, False, False, False]


def test_lower_ceilings_need_more_examples():
    high, low, none = judge([evidence(c / 2, c, 0.5) for c in (0.6, 0.02, 0.0)], 0.1)
    assert 32 < high.n_needed < low.n_needed
    assert none.n_needed is None
