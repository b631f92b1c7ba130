"""Drawings and node maps, of regular graphs and of others."""

from itertools import chain, combinations

import numpy as np
import pytest

from benchmarks.report import simulated_summary
from benchmarks.stats import addition_study
from edgewise.circuits.graph import Graph, transformer_graph
from edgewise.report.drawing import circuits_figure
from edgewise.report.figures import choice
from edgewise.report.page import Chart, render_figure
from edgewise.stats.top_edges import differences


def graph_of(*stages):
    """Each stage is a string of nodes, which read everything before that stage."""
    sources, reads = ["input"], {}
    for nodes in map(str.split, stages):
        for node in nodes:
            inputs = [f"{node}<{port}>" for port in "qkv"] if ".h" in node else [node]
            reads |= dict.fromkeys(inputs, range(len(sources)))
        sources += nodes
    reads["logits"] = range(len(sources))
    return Graph(tuple(sources), tuple(reads), tuple(reads.values()), d_model=8)


def channel_graph(sizes, reach=1):
    """Each channel reads the layers up to `reach` below it, as a sum in a ResNet does. There are ten classes."""
    layers = [[f"{name}.c{i}" for i in range(size)] for name, size in sizes.items()]
    stops = np.cumsum([0, *sizes.values()]).tolist()
    reads = {
        node: range(stops[max(i - reach, 0)], stops[i])
        for i, nodes in enumerate([*layers[1:], [f"logits<{number}>" for number in range(10)]], 1)
        for node in nodes
    }
    numbers = tuple(i for i, nodes in enumerate(layers, -1) for _ in nodes)
    return Graph(tuple(chain(*layers)), tuple(reads), tuple(reads.values()), 8, numbers)


CHANNELS = {
    "wide": channel_graph({"input": 64, "fc1": 2048, "fc2": 64}),
    "deep": channel_graph({"input": 3} | {f"encoder.stages.{i}.convolution": 16 * (i + 1) for i in range(24)}, 3),
    "long names": channel_graph(
        {"input": 3} | {f"resnet.encoder.stages.{i // 9}.layers.{i % 9}.layer.0.convolution": 8 for i in range(53)}, 3
    ),
    "narrow": channel_graph({"input": 2, "fc": 1, "out": 2}, 2),
}
IRREGULAR = {
    "hybrid": graph_of("a0.h0 a0.h1", "m0", "a1.h0 a1.h1 a1.h2 a1.h3", "s2", "m2", "a3 s3", "m3", "a4.h0 s4"),
    "no heads": graph_of("a0", "m0", "s1", "m1", "a2", "m2", "s3"),
}


# Each edge that comes within a pixel of a drawn node that is not one of its two ends.
TOUCHED = """(chart) => {
  const nodes = [...chart.querySelectorAll(".mark-symbol.role-mark > *, .mark-rect.role-mark > *")].map((shape) => {
    const { left, top, width, height } = shape.getBoundingClientRect();
    const isRound = shape.parentNode.matches(".mark-symbol");
    const holds = ({ x, y }) => {
      const dx = Math.abs(x - left - width / 2), dy = Math.abs(y - top - height / 2);
      return isRound ? Math.hypot(dx, dy) < width / 2 + 1 : dx < width / 2 + 1 && dy < height / 2 + 1;
    };
    return { name: shape.__data__.datum.node, holds };
  });
  return [...chart.querySelectorAll(".mark-line.role-mark > *")].flatMap((line) => {
    const { edge, source, target } = line.__data__.datum, toScreen = line.getScreenCTM();
    const at = (_, i) => line.getPointAtLength(4 * i).matrixTransform(toScreen);
    const points = Array.from({ length: line.getTotalLength() / 4 }, at);
    const touched = nodes.filter(({ name, holds }) => name != source && name != target && points.some(holds));
    return touched.map(({ name }) => `${edge} touches ${name}`);
  });
}"""


DRAWN = {
    "GPT-2": transformer_graph(12, 12, 8),
    "Gemma": transformer_graph(42, 16, 8),
    "two layers": transformer_graph(2, 3, 8),
    "hybrid": IRREGULAR["hybrid"],
    **CHANNELS,
}


@pytest.mark.parametrize("graph", DRAWN.values(), ids=DRAWN)
def test_an_edge_touches_only_its_two_nodes(show, tmp_path, graph):
    numbers = np.random.default_rng(0).permutation(graph.n_edges)[:100].tolist()
    circuit = dict.fromkeys(map(graph.edge_name, [*numbers, *range(graph.n_edges)[-20:]]), 1.0)
    figure = circuits_figure("circuit", "", "", [circuit], graph, edges_shown=len(circuit))
    (tmp_path / "figure.html").write_text(render_figure(figure), encoding="utf-8")
    shown = show(tmp_path / "figure.html")
    assert len(shown.marks("circuit", "line")) == len(circuit)
    assert shown.page.eval_on_selector("#circuit .chart", TOUCHED) == [] == shown.faults_of_layout()


def test_long_names_of_edges_stay_apart_where_they_are_listed(show):
    graph = CHANNELS["long names"]
    shown = show(simulated_summary(addition_study(graph, digits=2), graph).to_json())
    for figure, count in ("edge-differences", 10), ("own-edges", 200):
        names = [text for text in shown.texts(figure) if "->" in text]
        assert len(names) == count and not any(name.endswith("…") for name in names)
    assert shown.faults_of_layout() == []


def test_a_channel_with_no_drawn_edge_is_found_beside_its_layer(show, tmp_path):
    circuit = {f"input.c{i}->fc1.c{7 * i}": 1.0 for i in range(60)} | {"fc1.c0->fc2.c0": 1.0}
    figure = circuits_figure("circuit", "", "", [circuit], CHANNELS["wide"], edges_shown=len(circuit))
    (tmp_path / "figure.html").write_text(render_figure(figure), encoding="utf-8")
    shown = show(tmp_path / "figure.html")
    shown.choose("circuit", "focus", "fc1.c2047")
    heights = {row["node"]: row["y"] for row in shown.marks("circuit", "symbol")}
    assert heights["input.c0"] < heights["fc1.c2047"] <= heights["fc1.c0"] < heights["fc2.c0"]
    assert shown.page.eval_on_selector("#circuit .chart", TOUCHED) == [] == shown.faults_of_layout()


def test_a_slider_redraws_an_attention_only_circuit(show, tmp_path):
    graph, steps = transformer_graph(n_layers=2, n_heads=3, d_model=8, mlps=False), ["0", "10", "5,000"]
    scores = np.random.default_rng(0).standard_normal((3, graph.n_edges))
    circuits = [dict(zip(graph.edge_names(), row.tolist(), strict=True)) for row in scores]
    figure = circuits_figure("circuit", "", "", circuits, graph, choice("at", "step", steps, is_slider=True))
    (tmp_path / "figure.html").write_text(render_figure(figure), encoding="utf-8")
    shown = show(tmp_path / "figure.html")
    shown.choose("circuit", "shown", "5")
    for step, circuit in zip(steps[::-1], circuits[::-1], strict=True):
        shown.choose("circuit", "at", step)
        top = sorted(circuit, key=lambda edge: -abs(circuit[edge]))[:5]
        assert {row["edge"]: row["score"] for row in shown.marks("circuit", "line")} == pytest.approx(
            {edge: circuit[edge] for edge in top}, rel=1e-3
        )
    assert [panel["title"] for panel in Chart(figure).to_dict()["concat"]] == ["step 0", "step 10", "step 5,000"]
    assert list(Chart(figure).data["edges"]["step"].unique()) == [0, 10, 5000]
    shown.page.reload()
    shown.wait()
    assert shown.chosen("circuit", "at") == "0" and b"step: 0" in shown.download("circuit", "SVG")


@pytest.mark.parametrize("graph", IRREGULAR.values(), ids=IRREGULAR)
def test_a_page_shows_exactly_the_nodes_of_an_irregular_graph(show, graph):
    subtasks = addition_study(graph, digits=2)
    summary = simulated_summary(subtasks, graph)
    shown = show(summary.to_json())
    shown.choose("circuit", "shown", str(len(summary.top_edges)))
    assert shown.faults_of_layout() == []

    assert {row["edge"] for row in shown.marks("circuit", "line")} == {top.edge for top in summary.top_edges}
    nodes = shown.marks("circuit", "symbol") + shown.marks("circuit", "rect")
    assert sorted(row["node"] for row in nodes) == sorted(graph.nodes)
    assert all((a["x"], a["y"]) != (b["x"], b["y"]) for a, b in combinations(nodes, 2))
    heights = {row["node"]: row["y"] for row in nodes}
    for source, target in zip(graph.edge_sources, graph.edge_targets, strict=True):
        assert heights[graph.nodes[source]] < heights[graph.nodes[target]]

    cells = shown.marks("heads", "rect")
    scores = dict(zip(graph.sources[1:], summary.node_scores[1:], strict=True))
    assert {cell["node"]: cell["score"] for cell in cells} == pytest.approx(scores, rel=1e-3)
    assert len({(cell["layer"], cell["head"]) for cell in cells}) == len(cells)

    shown.choose("head-differences", "first", subtasks[0].name)
    shown.choose("head-differences", "second", subtasks[1].name)
    drawn = {cell["node"]: cell["difference"] for cell in shown.marks("head-differences", "rect") if "node" in cell}
    assert set(drawn) == set(graph.sources[1:])
    expected = differences(subtasks[0], subtasks[1], graph)
    gaps = {gap.name: gap.difference for gap in (*expected.heads, *expected.layers) if gap.name in drawn}
    assert gaps and {node: drawn[node] for node in gaps} == pytest.approx(gaps, abs=5e-4)
