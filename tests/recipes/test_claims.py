"""The rules by which the recipes judge, on runs whose truth is planted."""

from collections import Counter
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from benchmarks.calibration import Sampling, World
from benchmarks.report import simulated_knockouts
from edgewise.circuits.graph import transformer_graph
from edgewise.circuits.soft import SoftCircuit
from edgewise.options.groups import AnalysisOptions
from edgewise.recipes import paper
from edgewise.recipes.claims import FAILED, HELD, INCONCLUSIVE, StabilityRun, gain, judge, judge_rise, tally
from edgewise.recipes.paper import paper_family
from edgewise.stats.subtasks import SubtaskScores
from edgewise.store.summaries import StabilitySummary
from edgewise.tasks.builtin.reasoning import boolean_consistency
from tests.stats.studied import studied

GRAPH = transformer_graph(6, 8, 8)


def stand_in(responses, circuit=None, **statistics):
    record = StabilitySummary.model_construct(**statistics)
    return StabilityRun(SimpleNamespace(_record=record, responses=pd.DataFrame(responses), circuit=circuit))


def answered(responses):
    """A run that has only its responses."""
    names = dict.fromkeys(response["subtask"] for response in responses)
    return stand_in(responses, subtasks=[SimpleNamespace(name=name, ceiling=None) for name in names])


def planted(cells, noise, **analysis):
    """A run of `cells`: (name, labels, the circuit's key, accuracy)."""
    world, subtasks, responses = World(GRAPH.n_edges, 0), {}, []
    signals = {key: world.signal() for _, _, key, _ in cells}
    for name, labels, key, accuracy in cells:
        correct = np.arange(1000) < 1000 * accuracy
        blocks = world.blocks(signals[key], Sampling(n=40, noise=noise(accuracy) if callable(noise) else noise))
        subtasks[name] = SubtaskScores(name, blocks, labels=labels, accuracy=correct.mean(), prompt_tokens=2)
        responses += [{"subtask": name, "correct": outcome} for outcome in correct]
    tests = [
        simulated_knockouts(a, b, (0.6, *[0.6 if key == other else 0.1] * 2, 0.6), n=64)
        for (a, _, key, _), (b, _, other, _) in combinations(cells, 2)
        if noise != 100
    ]
    statistics = studied([*subtasks.values()], GRAPH, AnalysisOptions(**analysis), knockouts=tests)
    return stand_in(responses, lambda name: SoftCircuit(GRAPH, subtasks[name].blocks.mean(), 1), **dict(statistics))


def addition_verdicts(key, accuracy, noise):
    cells = [
        (f"{a}+{b}", {"a_digits": a, "b_digits": b}, key(a, b), accuracy(a, b))
        for a in range(1, 6)
        for b in range(1, 6)
    ]
    return [claim.verdict for claim in paper.addition_claims(planted(cells, noise), 5)]


def test_the_papers_own_picture_holds():
    found = addition_verdicts(paper_family, lambda a, b: 0.95 ** (a + b) * (1 if a >= b else 0.5), noise=0.5)
    assert [found[0], *found[3:]] == [HELD] * 9


def test_one_circuit_and_symmetric_accuracy_do_not():
    found = addition_verdicts(lambda a, b: 0, lambda a, b: 0.5 + 0.3 * (max(a, b) % 2) * (a != b), noise=0.5)
    assert found[:7] == [FAILED, HELD, FAILED, FAILED, FAILED, FAILED, FAILED]


def test_noise_tells_nothing():
    assert set(addition_verdicts(lambda a, b: 0, lambda a, b: 0, noise=100)) == {INCONCLUSIVE}


def test_the_tally_names_the_first_claims_that_did_not_hold():
    claims = [judge("It holds.", "", holds=True), *(judge(f"Claim {i}.", "", fails=True) for i in range(4))]
    assert tally(claims[:1] * 2) == "Of 2 claims, 2 held, 0 did not hold, 0 could not be told."
    assert tally(claims[:2]).endswith("told. This did not hold: “Claim 0”.")
    assert tally(claims).endswith("These did not hold: “Claim 0”; “Claim 1”; “Claim 2” and 1 more.")


def test_the_five_families_cover_the_grid():
    counts = Counter(paper_family(a, b) for a in range(1, 9) for b in range(1, 9))
    assert sorted(counts.values()) == [7, 8, 13, 15, 21]


@pytest.mark.parametrize(("differs", "verdict"), [(True, HELD), (False, INCONCLUSIVE)])
def test_parentheses_lower_stability_only_where_that_is_planted(differs, verdict):
    cells = [(f"{n}, {d}", {"length": n, "depth": d}, d * differs, 0.5) for n in range(5) for d in (0, 1)]
    assert paper.stability_claim("not", planted(cells, 1, contrast="depth=0")).verdict == verdict


@pytest.mark.parametrize(("differs", "verdict"), [(True, HELD), (False, FAILED)])
def test_parentheses_change_the_circuit_only_where_knockouts_say_so(differs, verdict):
    cells = [("without", {}, False, 0.5), ("with", {}, differs, 0.5)]
    assert paper.circuit_claim("not", planted(cells, 1)).verdict == verdict


@pytest.mark.parametrize(
    ("operators", "without", "within", "verdicts"),
    [
        ("not", 0.9, 0.2, [HELD, HELD]),
        ("not", 0.9, 0.86, [FAILED, FAILED]),
        ("not", 0.9, 0.9, [FAILED, FAILED]),
        ("not-and", 0.9, 0.9, [HELD, HELD]),
        ("not-and", 0.9, 0.2, [FAILED, FAILED]),
        ("not-and", 0.5, 0.5, [INCONCLUSIVE, INCONCLUSIVE]),
    ],
)
def test_accuracy_and_self_consistency(operators, without, within, verdicts):
    rows = [
        {"subtask": s, "correct": i < 500 * p, "answer": i % 2}
        for s, p in (("a", without), ("b", within))
        for i in range(500)
    ]
    assert [claim.verdict for claim in paper.behaviour_claims(operators, answered(rows))] == verdicts


def test_the_interval_of_a_gain_is_newcombes():
    change = gain(list(np.arange(80) < 48), list(np.arange(70) < 56))  # his worked example: 56/70 against 48/80
    assert [change.value, change.low, change.high] == pytest.approx([0.2, 0.0524, 0.3339], abs=1e-4)
    assert judge_rise("", "", change).verdict == HELD
    assert judge_rise("", "", gain([True, False], [True, False])).verdict == INCONCLUSIVE


def test_unequal_noise_is_no_link_between_circuit_and_accuracy():
    found = addition_verdicts(
        lambda a, b: 0, lambda a, b: 0.9 if a <= 2 else 0.1, lambda accuracy: 1 if accuracy > 0.5 else 3
    )
    assert found[-1] == INCONCLUSIVE


def test_a_few_right_answers_bear_out_nothing_about_accuracy():
    found = addition_verdicts(lambda a, b: 0, lambda a, b: {(1, 1): 0.6, (2, 2): 0.05, (2, 1): 0.01}.get((a, b), 0), 1)
    assert [found[4], found[7], found[8]] == [INCONCLUSIVE] * 3


@pytest.mark.parametrize("operators", ["not", "not-and", "not-and-or"])
@pytest.mark.parametrize("constant", [" True", " False"])
def test_a_model_with_one_answer_is_at_chance(operators, constant):
    subtasks = boolean_consistency(operators=operators, n=600).subtasks
    rows = [
        {"subtask": s.name, "answer": e.answer, "correct": e.answer == constant} for s in subtasks for e in s.source
    ]
    assert [claim.verdict for claim in paper.behaviour_claims(operators, answered(rows))] == [
        INCONCLUSIVE,
        INCONCLUSIVE,
    ]
