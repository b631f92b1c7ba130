import numpy as np

from edgewise.circuits.blocks import Blocks
from edgewise.circuits.graph import Graph
from edgewise.stats.cells import Cell
from edgewise.stats.comparison import compare
from edgewise.stats.findings import findings
from edgewise.stats.summary import summarise

GRAPH = Graph(4, 4, 8)


def cell(name, seed, noise):
    scores = np.random.default_rng(seed).normal(size=GRAPH.n_edges) + noise
    return Cell(name, Blocks(scores.astype(np.float32), np.full(len(noise), 4)))


def test_noise_that_two_runs_share_does_not_pass_for_likeness():
    noise = np.random.default_rng(0).normal(scale=3, size=(10, GRAPH.n_edges))
    runs = {name: (GRAPH, [cell("s", seed, noise)]) for name, seed in (("a", 1), ("b", 2))}
    assert compare(runs, origins={"a": 0, "b": 1})["pairs"][0]["pooled"]["verdict"] == "alike"  # what it must not say
    found = compare(runs, origins={"a": 0, "b": 0})
    assert found["pairs"][0]["pooled"]["verdict"] == "different"
    assert abs(found["pairs"][0]["pooled"]["similarity"]["value"]) < 0.1
    assert "opposite halves" in found["notes"][-1]


def test_too_few_blocks_are_named_rather_than_too_few_examples():
    cells = [cell(str(i), i, np.random.default_rng(9 + i).normal(scale=0.1, size=(3, GRAPH.n_edges))) for i in (1, 2)]
    said = " ".join(findings(summarise(cells, GRAPH)))
    assert "With only 3 blocks" in said
    assert "would settle" not in said
