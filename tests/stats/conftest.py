import pytest

from benchmarks.calibration import World
from edgewise.circuits.graph import Graph


@pytest.fixture
def graph():
    return Graph(n_layers=4, n_heads=4, d_model=8)


@pytest.fixture
def world(graph):
    return World(graph.n_edges, seed=0)
