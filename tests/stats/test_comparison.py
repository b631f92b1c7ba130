import json

import pytest

from benchmarks.calibration import Sampling, World
from edgewise.circuits.graph import transformer_graph
from edgewise.errors import EdgewiseError
from edgewise.findings.compare import setting_of
from edgewise.stats.comparison import ComparisonStatistics
from tests.stats.studied import compared


def test_a_comparison_of_runs(graph, world):
    signal, larger = world.signal(), transformer_graph(n_layers=5, n_heads=4, d_model=8)
    other, many = World(larger.n_edges, seed=1), Sampling(n=1000)
    result = compared(
        {
            "base": (graph, world.subtasks([signal] * 3, many)),
            "again": (graph, world.subtasks([signal] * 2, many)),
            "unrelated": (graph, world.subtasks([world.signal()] * 3, many)),
            "larger": (larger, other.subtasks([other.signal()] * 3)),
        }
    )
    assert ComparisonStatistics.model_validate_json(json.dumps(result.to_json(), allow_nan=False)) == result
    again, unrelated, different_graph = result.pairs[:3]
    assert [(row.name, row.verdict) for row in again.subtasks] == [("s0", "alike"), ("s1", "alike")]
    assert (again.pooled.verdict, unrelated.pooled.verdict) == ("alike", "different")
    assert (different_graph.same_graph, different_graph.pooled) == (False, None)
    text = " ".join(result.findings)
    assert "scores of base and unrelated are different" in text
    assert "the scores are different in 0, alike in 2, and too noisy or untested in 0" in text
    assert text.count("circuit") == text.count("Only the knockouts of `stability` test whether the circuit is") == 1
    assert "base and larger have different graphs" in text


@pytest.mark.parametrize(("n", "is_judged"), [(1000, True), (950, True), (800, False)])
def test_stabilities_are_judged_only_on_about_as_many_examples(graph, world, n, is_judged):
    one, many = world.subtasks([world.signal()] * 3, Sampling(n=1000)), [world.signal() for _ in range(3)]
    text = " ".join(compared({"one": (graph, one), "many": (graph, world.subtasks(many, Sampling(n=n)))}).findings)
    assert ("one is more stable than many" in text) == is_judged
    assert ("The stabilities of one and many get no verdict" in text) != is_judged
    assert text.lower().count("more examples alone raise stability") == (n != 1000)


def test_a_model_with_random_weights_is_not_named_as_the_trained_one(graph, world):
    row = compared({name: (graph, world.subtasks([world.signal()])) for name in "ab"}).runs[0]
    rows = [row.model_copy(update={"model": {"name": "m"}, "arguments": {"random_weights": x}}) for x in (False, True)]
    assert [setting_of(each)["model"] for each in rows] == ["m", "m with random weights"]


def test_runs_with_nothing_to_measure_are_compared_without_nan(graph, world):
    runs = {
        "single": (graph, world.subtasks([world.signal()], Sampling(n=1))),
        "flat": (graph, world.subtasks([world.signal()] * 3, Sampling(scale=0))),
        "thin": (graph, world.subtasks([world.signal()] * 3, Sampling(n=1))),
    }
    result = compared(runs)
    assert ComparisonStatistics.model_validate_json(json.dumps(result.to_json(), allow_nan=False)) == result
    assert {pair.pooled.verdict for pair in result.pairs} == {"untested"}
    text = " ".join(result.findings)
    assert "one subtask" in text
    assert "constant" in text
    with pytest.raises(EdgewiseError, match="two runs"):
        compared({"single": runs["single"]})
