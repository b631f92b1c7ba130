"""D, its interval, the verdicts and the sentences, on simulated knockouts."""

import numpy as np
import pytest

from benchmarks.report import SMALL, simulated_knockouts
from benchmarks.stats import addition_study
from edgewise.stats.verdicts import (
    HeldOut,
    KnockedOut,
    Outcome,
    Shares,
    circuit_groups,
    dissociate,
    judge_pairs,
    least_alike,
    own_edges,
    pairs_to_test,
    stronger,
)
from tests.stats.studied import studied

MARGIN = 0.3
SUBTASKS = addition_study(SMALL, digits=2)
A, B, C, D = NAMES = [subtask.name for subtask in SUBTASKS]


def pair(a=A, b=B, damage=(0.1, 0.1, 0.1, 0.1), **options):
    return simulated_knockouts(a, b, damage, **options)


DIFFERENT = (0.9, 0.1, 0.1, 0.9)


def test_d_is_the_double_difference_of_ratios_of_means():
    def side(name, corrupted, own, other):
        runs = [Outcome(np.array(distances), np.ones(3)) for distances in ([0, 0, 0], own, other)]
        return KnockedOut(name, [], 3, HeldOut(np.array(corrupted), np.arange(3)), *runs, 0, runs[0])

    test = dissociate(
        side("a", [1, 0.5, 0.5], [0.9, 0.2, 0.3], [0.1, 0.1, 0]), side("b", [0.2] * 3, [0.1] * 3, [0.04] * 3)
    )
    assert test.dissociation.value == pytest.approx((0.7 - 0.2 + 0.5 - 0.1) / 2)
    assert [each.specificity.value for each in test.sides] == pytest.approx([0.7 - 0.2, 0.5 - 0.1])
    residuals = (np.array([0.8, 0.1, 0.3]) - 0.6 * np.array([1, 0.5, 0.5])) / 2
    assert test.dissociation.error == pytest.approx(residuals.std(ddof=1) / np.sqrt(3) / (2 / 3))


def test_the_interval_covers_the_truth_and_a_pair_on_the_margin_is_seldom_decided():
    tests = [pair(damage=(0.6, 0.3, 0.3, 0.6), seed=seed) for seed in range(400)]
    assert 0.92 < np.mean([test.dissociation.low < MARGIN < test.dissociation.high for test in tests]) < 0.98
    assert np.mean([judge_pairs([test], MARGIN) != ["too noisy"] for test in tests]) < 0.08
    assert sum(verdict != "too noisy" for verdict in judge_pairs(tests, MARGIN)) <= 1


def test_two_wordings_of_the_same_facts_are_no_more_evidence_than_one():
    own, nothing = (Outcome(x, np.ones(8)) for x in (np.random.default_rng(0).random(8), np.zeros(8)))
    facts = HeldOut(np.ones(8), np.arange(8), is_joint=True)
    side = KnockedOut("a", [], 8, facts, nothing, own, nothing, 0, nothing)
    assert dissociate(side, side).dissociation.to_json() == pytest.approx(facts.knockout(own).damage.to_json())


def test_examples_that_share_a_prompt_count_once():
    distances = np.random.default_rng(0).random(8)
    once, twice = (HeldOut(np.ones(8 * n), np.repeat(np.arange(8), n)) for n in (1, 2))
    assert twice.knockout(Outcome(distances.repeat(2), np.ones(16))).damage.to_json() == pytest.approx(
        once.knockout(Outcome(distances, np.ones(8))).damage.to_json()
    )


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({"damage": DIFFERENT}, "different"),
        ({}, "alike"),
        ({"damage": (0.6, 0.1, 0.6, 0.1)}, "alike"),  # the first subtask is merely more fragile
        ({"damage": (0.6, 0.6, 0.1, 0.1)}, "alike"),  # its edges merely matter more
        ({"damage": (0.9, 0.9, 0.1, 0.1)}, "too noisy"),  # they destroy both, and so could show no difference
        ({"damage": (0.9, 0.9, 0.9, 0.9)}, "too noisy"),
        ({"damage": (0.42, 0, 0, 0), "n": 200}, "too noisy"),  # D halves what is one-sided
        ({"kept": (0.9, 0.4)}, "too noisy"),  # the other's circuit does not do the job
        ({"kept": (0.2, 0.2)}, "too noisy"),  # nor does its own
        ({"kept": None}, "too noisy"),
        ({"damage": DIFFERENT, "n": 2}, "untested"),
    ],
)
def test_the_verdicts(options, verdict):
    assert judge_pairs([pair(**options)], MARGIN) == [verdict]


def test_a_pair_is_alike_only_if_both_searches_say_so():
    low, on_the_margin, high = pair(), pair(damage=(0.4, 0.1, 0.1, 0.4)), pair(damage=DIFFERENT)
    tests = [stronger(low, second, MARGIN) for second in (pair(seed=1), on_the_margin, high)]
    assert judge_pairs(tests, MARGIN) == ["alike", "too noisy", "different"]
    assert (tests[2].dissociation, tests[2].weaker) == (high.dissociation, low.dissociation)


def test_a_saturated_search_gives_way_to_one_that_could_show_a_difference():
    saturated, low = pair(damage=(1, 0.8, 0.8, 1), n=200), pair(seed=1)
    assert saturated.dissociation.value > low.dissociation.value
    for both in (saturated, low), (low, saturated):
        assert stronger(*both, MARGIN).sides == low.sides


def test_a_corruption_that_keeps_the_answer_gives_no_figure():
    assert HeldOut(np.full(9, 1e-3), np.arange(9)).knockout(Outcome(np.full(9, 1e-3), np.ones(9))).damage.value is None


@pytest.mark.parametrize("damage", [DIFFERENT, (0.4, 0.1, 0.1, 0.4)])
def test_a_group_never_holds_two_subtasks_that_are_different_or_undecided(damage):
    tests = [pair(A, B), pair(B, C, (0.2, 0.1, 0.1, 0.2)), pair(A, C, damage), pair(C, D)]
    assert circuit_groups(NAMES, tests, judge_pairs(tests, MARGIN)) == [[A, B], [C, D]]


def test_own_edges_pass_over_those_of_one_block_and_those_that_the_other_uses_in_any():
    a = Shares.of(np.array([[4, 3, 0, 3], [4, 3, 0, 3], [0.4, 0.3, 9, 0.3]]), True)
    b = Shares.of(np.array([[0, 0, 0, 9], [0, 0, 0, 9], [0, 9, 0, 0]]), True)
    assert own_edges(a, b, 3).tolist() == [0] and own_edges(a, b, 0.5).tolist() == [0, 1]
    assert Shares.of(np.array([[-3.0, 4]]), False).mean == pytest.approx([0.36, 0.64])


@pytest.mark.parametrize("count", [2, 12, 13, 60])
def test_past_a_dozen_subtasks_the_pairs_grow_linearly_and_still_join_them_all(count):
    rng = np.random.default_rng(0)
    kinds = rng.random((2, 50)) ** 8
    pairs = pairs_to_test([Shares.of(kinds[i % 2] + 0.01 * rng.random((3, 50)), True) for i in range(count)])
    assert len(pairs) == count * (count - 1) // 2 if count <= 12 else len(pairs) == count - 1
    tests = [pair(str(a), str(b), DIFFERENT if (a - b) % 2 else (0.1,) * 4) for a, b in pairs]
    groups = circuit_groups(list(map(str, range(count))), tests, judge_pairs(tests, MARGIN))
    assert groups == [list(map(str, range(first, count, 2))) for first in (0, 1)]


def test_a_chain_is_checked_on_its_ends():
    start, end = np.random.default_rng(0).random((2, 1, 50)) ** 8
    chain = [Shares.of(start * (1 - x) + end * x, True) for x in np.linspace(0, 1, 14)]
    assert pairs_to_test(chain) == {(i, i + 1) for i in range(13)}
    checks = least_alike(chain, [range(12), [12], [13]])
    assert (0, 11) in checks and len(checks) < 12 and all(a == 0 or b == 11 for a, b in checks)


def sentences(*tests, count=4):
    return studied(SUBTASKS[:count], SMALL, knockouts=tests).findings


def test_the_first_finding_names_the_groups_and_the_clearest_knockout():
    across = [pair(a, b, (0.7, 0.1, 0.1, 0.7)) for a, b in ((A, C), (A, D), (B, C), (C, D))]
    assert sentences(pair(A, B), *across, pair(B, D, (1, 0, 0, 1)))[0] == (
        f"The model does not use one circuit for all 4 subtasks. One circuit serves {A} and {B}. There is a circuit of "
        f"its own for each of {C} and {D}. Knocking out 5 edges takes {B} from 100% to 0%, and leaves {D} at 100%. "
        f"Knocking out another 5 takes {D} from 100% to 0%, and leaves {B} at 100%."
    )


def test_a_one_sided_difference_is_named_as_one():
    assert f"are needed by {B} and not by {A}: knocking" in sentences(pair(damage=(0, 0, 0, 1)), count=2)[0]


def test_a_one_sided_need_below_the_margin_is_named_too():
    assert f"make them alike. Some edges are needed by {A} and not by {B}" in " ".join(
        sentences(pair(damage=(0.42, 0, 0, 0), n=200), count=2)
    )


def test_saturated_knockouts_are_given_as_the_reason_for_no_verdict():
    text = " ".join(sentences(pair(damage=(1, 1, 0.1, 0.1)), count=2))
    assert f"those of {A} alone destroy {B} too" in text and "would settle" not in text


def test_a_subtask_has_no_circuit_of_its_own_while_it_is_untested_against_another():
    first = sentences(pair(A, B, n=2), pair(A, C, DIFFERENT), pair(B, C, DIFFERENT), count=3)[0]
    assert f"of its own for {C}. No group is certain for {A} and {B}." in first


def test_a_knockout_that_accuracy_does_not_show_is_told_by_its_damage():
    first = sentences(pair(damage=(1, 0, 0, 0.5)), count=2)[0]
    test = pair(damage=(1, 0, 0, 0.5))
    unmoved = test.sides[1].model_copy(update={"own": test.sides[1].own.model_copy(update={"accuracy": 1.0})})
    second = sentences(test.model_copy(update={"sides": (test.sides[0], unmoved)}), count=2)[0]
    assert f"another 5 takes {B} from" in first and f"another 5 moves the predictions of {B}" in second


def test_alike_names_its_grain_and_finding_nothing_is_not_alike():
    assert sentences(pair(), count=2)[0].startswith(
        "The model uses one circuit for both subtasks, at the grain of heads"
    )
    first, *others = sentences(pair(kept=(0.9, 0.4)), count=2)
    assert first.startswith("It cannot yet be told") and any("does not make them alike" in each for each in others)


def test_without_knockouts_there_is_no_verdict():
    stats = studied(SUBTASKS, SMALL)
    assert stats.pairs.untested == 6 and "there is no verdict" in stats.findings[0]
