from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks.calibration import Sampling, World
from edgewise.circuits.soft import Blocks
from edgewise.options.groups import AnalysisOptions
from edgewise.stats.subtasks import SubtaskScores
from edgewise.stats.top_edges import differences, mean_score, shared_core, side_by_side


def test_a_changed_head_is_found_under_a_change_of_scale(graph):
    world = World(graph.n_edges, seed=0, shared=0, decades=0)
    signal = world.signal()
    changed = signal + 3 * (graph.edge_sources == graph.nodes.index("a2.h1"))
    a = SubtaskScores("a", world.blocks(changed, Sampling(noise=0.5)))
    b = SubtaskScores("b", world.blocks(signal, Sampling(noise=0.5, scale=100)))
    found = differences(a, b, graph)
    assert all(gap.name.startswith("a2.h1->") and gap.difference > 5 * gap.error for gap in found.edges)
    assert (found.heads[0].name, found.layers[0].name) == ("a2.h1", "a2")


def test_differences_and_errors_match_sums_by_name(graph, world):
    a, b = world.subtasks([world.signal(), world.signal()])
    found = differences(a, b, graph, AnalysisOptions(top=graph.n_edges))
    for gaps, ends in [(found.edges, ("$",)), (found.heads, ("->",)), (found.layers, (".", "->"))]:
        gap = gaps[0]
        starts = tuple(gap.name + end for end in ends)
        inside = np.array([f"{name}$".startswith(starts) for name in graph.edge_names()])

        def share(scores, inside=inside):
            mean = scores.mean(0, dtype=float)
            return mean[inside].sum() / abs(mean).sum()

        variances = [9 * np.var([share(np.delete(c.blocks.scores, i, 0)) for i in range(10)]) for c in (a, b)]
        assert gap.difference == pytest.approx(share(a.blocks.scores) - share(b.blocks.scores))
        assert gap.error == pytest.approx(np.sqrt(sum(variances)))


def test_the_core_needs_every_subtask_and_one_sign(graph):
    scores = np.zeros((3, 1, graph.n_edges), dtype=np.float32)
    scores[:, 0, :5] = [[3, -9, 5, 4, 1], [3, -9, -5, 4, 1], [3, -9, 5, 1, 4]]
    subtasks = [SubtaskScores(str(i), Blocks(row, np.array([1]))) for i, row in enumerate(scores)]
    core = shared_core(subtasks, graph, top=4)
    assert [edge.name for edge in core.edges] == [graph.edge_name(1), graph.edge_name(0)]
    assert [edge.score for edge in core.edges] == pytest.approx([-9, 3])
    assert core.held_by == [1, 2, 2]


@pytest.mark.parametrize("top", [15, 200])
def test_every_pair_has_the_gaps_of_its_own_differences_among_the_top_edges(graph, world, top):
    subtasks = world.subtasks([world.signal() for _ in range(4)], Sampling(n=60, blocks=30))
    found = side_by_side(subtasks, graph, top)
    assert [(pair.a, pair.b) for pair in found.pairs] == [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)]
    for pair in found.pairs:
        a, b = subtasks[pair.a], subtasks[pair.b]
        strong = {graph.edge_name(e) for subtask in (a, b) for e in np.argsort(-np.abs(subtask.blocks.mean()))[:top]}
        every = differences(a, b, graph, AnalysisOptions(top=top), count=graph.n_edges)
        expected = [pytest.approx(gap.to_json()) for gap in every.edges if gap.name in strong][:10]
        assert [gap.to_json() for gap in pair.edges] == expected
        assert pair.scales == pytest.approx(every.scales)


def test_an_edges_interval_is_students(world):
    a, b = world.subtasks([world.signal()] * 2)
    scores = a.blocks.scores[:, 7].astype(np.float64)
    alone = mean_score([a], 7)
    assert (alone.low, alone.high) == pytest.approx(stats.t.interval(0.95, 9, scores.mean(), stats.sem(scores)))
    both = mean_score([a, replace(b, weight=3)], 7)
    assert both.error == pytest.approx(np.hypot(alone.error / 4, 3 / 4 * stats.sem(b.blocks.scores[:, 7])), rel=1e-5)
    assert mean_score(world.subtasks([world.signal()], Sampling(n=1)), 7).low is None
