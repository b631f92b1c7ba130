"""Nothing in the statistics may assume layers × heads, or an MLP in every layer."""

import numpy as np
import pytest

from benchmarks.calibration import Sampling, World
from edgewise.circuits.graph import Graph
from edgewise.stats.comparison import ComparisonStatistics
from edgewise.stats.results import StabilityStatistics
from tests.stats.studied import compared, studied


def graph_of(*sublayers):
    sources, reads = ["input"], {}
    for nodes in sublayers:
        for node in nodes:
            for name in [f"{node}<{kind}>" for kind in "qkv"] if "." in node else [node]:
                reads[name] = range(len(sources))
        sources += nodes
    reads["logits"] = range(len(sources))
    return Graph(tuple(sources), tuple(reads), tuple(reads.values()), d_model=8)


def heads(layer, count):
    return [f"a{layer}.h{head}" for head in range(count)]


MIXED = graph_of(heads(0, 2), ["m0"], heads(1, 7), ["s2"], ["m2"], ["a3"], heads(4, 11), ["m4"])
HEADLESS = graph_of(*([f"{kind}{layer}"] for layer in range(12) for kind in "sm"))


def planted(graph, node):
    """Two subtasks with one circuit, and a third in which every edge out of `node` is larger."""
    world = World(graph.n_edges, seed=0, shared=0, decades=0, tail=30)
    signal = world.signal()
    changed = signal + 4 * (graph.edge_sources == graph.sources.index(node))
    return world.subtasks([signal, signal, changed], Sampling(noise=0.3))


@pytest.mark.parametrize(
    ("graph", "node", "layer"),
    [(MIXED, "a1.h6", "a1"), (MIXED, "s2", "s2"), (MIXED, "a3", "a3"), (HEADLESS, "s3", "s3")],
)
def test_a_changed_node_is_found(graph, node, layer):
    subtasks = planted(graph, node)
    stats = studied(subtasks, graph)
    assert stats.p_values[0][1] > 0.05 > stats.p_values[0][2]
    gaps = stats.differences[0]
    assert gaps.edges[0].name.startswith(f"{node}->") and gaps.layers[0].name == layer
    assert all("." in gap.name for gap in gaps.heads) and bool(gaps.heads) == (graph is MIXED)
    assert "." not in node or gaps.heads[0].name == node

    sources = np.array([name.partition("->")[0] for name in graph.edge_names()])
    by_name = [subtasks[2].blocks.mean()[sources == source].sum() for source in graph.sources]
    assert stats.side_by_side.circuits[2].node_scores == pytest.approx(by_name)
    assert StabilityStatistics.model_validate(stats.to_json()).side_by_side.graph == graph


def test_irregular_runs_are_compared():
    first, second, changed = planted(MIXED, "s2")
    runs = {"a": (MIXED, [first, second]), "b": (MIXED, [changed]), "c": (HEADLESS, planted(HEADLESS, "s3"))}
    stats = compared(runs)
    assert [pair.same_graph for pair in stats.pairs] == [True, False, False]
    assert stats.pairs[0].differences.layers[0].name == "s2"
    assert "scores of a and b are different" in " ".join(stats.findings)
    assert ComparisonStatistics.model_validate(stats.to_json()) == stats
