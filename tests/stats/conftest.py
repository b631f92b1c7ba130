import pytest

from benchmarks.calibration import World
from edgewise.circuits.graph import transformer_graph


@pytest.fixture
def graph():
    return transformer_graph(n_layers=4, n_heads=4, d_model=8)


@pytest.fixture
def world(graph):
    return World(graph.n_edges, seed=0)
