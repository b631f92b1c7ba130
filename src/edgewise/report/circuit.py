"""One circuit: its top edges, its heads and its examples, its faithfulness, and its scores against exact patching."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from statistics import fmean, median
from typing import Any

import altair as alt

from edgewise.circuits.graph import Graph
from edgewise.circuits.hard import HardCircuit
from edgewise.circuits.soft import SoftCircuit, node_values
from edgewise.findings.circuit import sign_sentence
from edgewise.options.groups import DIVERGENCES
from edgewise.report.descriptions import descriptions_table, explored
from edgewise.report.drawing import MOST_EDGES, Circuit, Details, circuits_figure, unscored_figure
from edgewise.report.figures import (
    MISSING,
    Control,
    Figure,
    MarkedText,
    Row,
    Section,
    Table,
    choice,
    format_number,
    pictured,
    rounded,
)
from edgewise.report.nodes import Node, inner_nodes, node_map
from edgewise.report.style import BLUE, DASHED_LINE, GREY, ORANGE, WIDTH, layered, picked_figure, restyled, tooltip
from edgewise.stats.results import CircuitOutline, SideBySide, StabilityStatistics
from edgewise.stats.top_edges import DRAWN_EDGES, node_edges, outline
from edgewise.store.evaluations import Curve, CurvePoint, Verification
from edgewise.store.summaries import AdditionReproduction, ExamplePair, RunSummary
from edgewise.text import counted

ExploredRun = RunSummary | AdditionReproduction

_WHOLE_TASK_EXAMPLES = 4
FLOW = "Information flows from the input at the bottom to the logits at the top."
_ABLATIONS: dict[str | None, str] = {
    "corrupted": "its value on the corrupted prompt",
    "zero": "zero",
    "mean": "its mean over the examples",
}
_METRICS = {
    **dict.fromkeys(DIVERGENCES, "the KL divergence from the intact model's prediction of the answer, in nats"),
    "logit-diff": "the logit of the right answer minus that of the wrong one",
    "prob-diff": "the probability of the right answers minus that of the wrong ones",
}
_NO_PROMPTS = (
    "This run was stored without what its heads attend to. Repeat its command, with the same --out, to add that."
)


def circuit_sections(run: ExploredRun) -> Iterator[Section]:
    """The whole task's circuit, and each subtask's if the run compares them."""
    picker, outlines = subtask_picker(run), outlines_of(run)
    title = "One circuit" if picker else "The circuit"
    if run.top_edges:
        circuits, details = list(map(edge_scores, outlines)), _details(run, outlines)
        figure = circuits_figure("circuit", title, FLOW, circuits, run.graph, picker, details=details, one_scale=False)
        yield replace(figure, paper=None)
    if run.node_scores and any(run.node_scores) and inner_nodes(run.graph):
        yield _heads(outlines, run.graph, picker)
    if isinstance(run, RunSummary) and run.descriptions:
        yield descriptions_table(run.descriptions, picker)
    yield samples_table(run)
    yield top_edges_table(run)


def compared_circuits(outlines: SideBySide | None) -> Iterator[Figure]:
    if outlines and any(circuit.top_edges for circuit in outlines.circuits):
        table, picker = outlines.edge_table, choice("run", "run", [circuit.name for circuit in outlines.circuits])
        details = Details([circuit.node_scores for circuit in outlines.circuits])
        details = replace(details, edges=table.edges, scores=table.scores) if table else details
        circuits = list(map(edge_scores, outlines.circuits))
        yield circuits_figure(
            "circuit", "One run's circuit", FLOW, circuits, outlines.graph, picker, details=details, one_scale=False
        )


def evidence_sections(run: RunSummary) -> Iterator[Section]:
    if curves := [curve for curve in run.curves or () if curve.cpr is not None]:
        yield _faithfulness(curves, run.arguments.metric, run.arguments.has_direction)
    if run.verification:
        yield _verification(run.verification)
        yield verification_table(run)


def hard_circuits(edges: dict[str, list[str]], outlines: SideBySide) -> Figure:
    """Some subtasks' pruned circuits, whose `edges` take their scores from the `outlines`."""
    scores = {outline.name: edge_scores(outline) for outline in outlines.circuits}
    circuits = [{edge: scores[name].get(edge, 0) for edge in edges[name]} for name in edges]
    picker = choice("hard", "subtask", list(edges))
    caption = f"A subtask's top {DRAWN_EDGES} edges, without those on no path from the input to the logits."
    return circuits_figure("hard-circuits", "Hard circuits", caption, circuits, outlines.graph, picker, DRAWN_EDGES)


def edge_scores(outline: CircuitOutline, count: int | None = None) -> Circuit:
    return {top.edge: top.score or 0 for top in outline.top_edges[:count]}


def _details(run: ExploredRun, outlines: Sequence[CircuitOutline]) -> Details:
    shown = [examples_of(run, circuit) for circuit in range(len(outlines))]
    prompts = [
        pair.model_dump(include={"subtask", "tokens", "scored", "attention"}) | {"circuits": circuits}
        for pair in run.examples or ()
        if (circuits := [i for i, pairs in enumerate(shown) if any(pair is each for each in pairs)])
    ]
    node_scores = [outline.node_scores for outline in outlines]
    details = Details(node_scores, run.node_edges or {}, prompts=prompts, no_prompts=_NO_PROMPTS)
    if isinstance(run, RunSummary):
        details = replace(details, descriptions=explored(run.descriptions or (), subtask_picker(run)))
    if isinstance(run, RunSummary) and run.model.classifier:
        details = replace(details, prompts=(), no_prompts="Attention is shown only for language models.")
    table = run.side_by_side.edge_table if isinstance(run, StabilityStatistics) and run.side_by_side else None
    return replace(details, edges=table.edges, scores=[table.mean, *table.scores]) if table else details


def _heads(outlines: Sequence[CircuitOutline], graph: Graph, picker: Control | None) -> Figure:
    nodes = inner_nodes(graph)
    scores = [
        list(map(rounded, (outline.node_scores or [0] * len(graph.sources))[graph.n_inputs :])) for outline in outlines
    ]
    limits = [
        max((abs(score or 0) for node, score in zip(nodes, row, strict=True) if node.node[0] != "m"), default=0) or 1
        for row in scores
    ]
    caption = "A cell is the score of ablating that node as a whole, which is all the edges out of it together."
    if graph.heads_in(0) and any(node.node[0] == "m" for node in nodes):
        caption += " A node beyond the heads' scale gets its darkest colour."
    chosen = picker.name if picker else 0
    signed = any((score or 0) < 0 for row in scores for score in row)
    chart = node_map(nodes, "score", f"limits[{chosen}]", ".2~g", signed=signed, root=True).encode(
        tooltip("node", score=".3~g")
    )
    chart = chart.transform_calculate(score=f"scores[{chosen}][datum.number]", focus="datum.node")
    rows = [node._asdict() | {"number": number} for number, node in enumerate(nodes)]

    def exported() -> dict[str, list[Row]]:
        names = dict(zip(Node._fields, map(list, zip(*nodes, strict=True)), strict=True))
        return {
            "nodes": [({picker.name: i} if picker else {}) | names | {"score": row} for i, row in enumerate(scores)]
        }

    caption += " Click a cell to explore that node."
    return Figure(
        *("heads", "Each node's score", caption, chart, {"nodes": rows}),
        controls=[picker] if picker else [],
        lookups={"scores": scores, "limits": limits},
        clicks=["focus"],
        exported=exported,
    )


def _faithfulness(curves: Sequence[Curve], own_metric: str, has_direction: bool) -> Figure:
    rows = [
        {"curve": i, **row}
        for i, curve in enumerate(curves)
        for point in curve.curve
        for row in _points(point, has_direction)
    ]
    names = [
        f"{'whole task' if curve.subtask is None else curve.subtask}, {'fresh' if curve.fresh else 'scored'} examples"
        + ("" if curve.metric_name == own_metric else f", under {curve.metric_name}")
        for curve in curves
    ]
    x = alt.X("share:Q", title="fraction of all edges, before pruning", scale={"type": "log"})
    x = restyled(x, axis={"format": "~%", "values": [point.fraction for point in curves[0].curve]})
    y = alt.Y("faithfulness:Q", axis={"title": "faithfulness", "tickCount": 6})
    rankings = list(dict.fromkeys(row["chosen"] for row in rows))
    colours = [BLUE, ORANGE, GREY] if has_direction else [BLUE, GREY]
    colour = alt.Color("chosen:N", title="edges chosen", scale={"domain": rankings, "range": colours})
    base = alt.Chart().encode(x, y, colour)
    details = tooltip("chosen", edges=",d", faithfulness=".3f", low=".3f", high=".3f")
    details.insert(1, alt.Tooltip("share:Q", title="fraction of all edges", format=".2~%"))
    layers = [
        *(DASHED_LINE.encode(alt.YDatum(level)) for level in (0, 1)),
        base.mark_area(opacity=0.18).encode(alt.Y("low:Q"), alt.Y2("high")),
        base.mark_line().encode(details),
        base.mark_point(size=35).encode(details),
    ]
    caption = (
        "A point is the faithfulness of a circuit of that many edges. A band is one standard error or, for random "
        "circuits as large as the pruned top ones, their range."
    )
    if others := list(dict.fromkeys(curve.metric_name for curve in curves if curve.metric_name != own_metric)):
        caption += f" A curve under {' or '.join(others)} still ranks the edges by the run's scores under {own_metric}."
    chart = layered(*layers, width=WIDTH - 60, height=260)
    figure = Figure("faithfulness", "Faithfulness", caption, chart, {"points": rows})
    return picked_figure(figure, choice("curve", "curve", names, len(names) - 1))


def _points(point: CurvePoint, has_direction: bool) -> Iterator[Row]:
    def row(chosen: str, edges: int, value: float, low: float, high: float) -> Row:
        figures = {"faithfulness": rounded(value), "low": rounded(low), "high": rounded(high)}
        return {"chosen": chosen, "share": point.fraction, "edges": edges, **figures}

    rankings = {"largest scores": point.absolute} | ({"most helpful": point.signed} if has_direction else {})
    for chosen, circuit in rankings.items():
        value, error = circuit.faithfulness or 0, circuit.error or 0
        yield row(chosen, circuit.edges, value, value - error, value + error)
    if random := [value for value in point.absolute.random or () if value is not None]:
        yield row("random", point.absolute.edges, fmean(random), min(random), max(random))


def _verification(checks: Sequence[Verification]) -> Figure:
    rows: list[Row] = [
        {"subtask": check.subtask or "all", "edge": edge.edge, "edges": "top" if edge.top else "random"}
        | {"estimate": rounded(edge.estimate), "exact": rounded(edge.exact)}
        for check in checks
        for edge in check.edges
    ]
    values = [row[key] for row in rows for key in ("estimate", "exact")]
    shown, title = "datum.estimate", "estimated score"
    if checks[0].by_magnitude:
        shown, title, values = "abs(datum.estimate)", "magnitude of the estimate", list(map(abs, values))
    scale, axis = _symmetric_log(values)
    points = alt.Chart().transform_calculate(shown=shown).mark_point(size=45, opacity=0.75)
    points = points.encode(
        alt.X("exact:Q", title="exact score", scale=scale, axis=axis),
        alt.Y("shown:Q", title=title, scale=scale, axis=axis),
        alt.Color("edges:N", scale={"domain": ["top", "random"]}),
        alt.Shape("edges:N", scale={"domain": ["top", "random"]}),
        tooltip("subtask", "edge", estimate=".3~g", exact=".3~g"),
    )
    low, high = scale.domain
    diagonal = DASHED_LINE.encode(alt.XDatum(low), alt.YDatum(low), alt.X2Datum(high), alt.Y2Datum(high))
    caption = "An edge on the diagonal was estimated exactly. The axes are logarithmic, except near zero."
    chart = layered(diagonal, points, width=340, height=340)
    return Figure("verification", "Estimated against exact scores", caption, chart, {"edges": rows})


def _symmetric_log(values: Sequence[float]) -> tuple[alt.Scale, alt.Axis]:
    """Linear over about the smallest quarter of the values, with ticks at up to four powers of ten."""
    sizes = [abs(value) for value in values if value] or [1]
    middle = median(sizes)
    lowest = math.floor(math.log10(median(size for size in sizes if size <= middle)))
    highest = math.ceil(math.log10(max(sizes)))
    ticks = [10.0**power for power in range(highest, lowest, -math.ceil((highest - lowest) / 4) or -1)]
    domain = [0, 10.0**highest]
    if min(values) < 0:
        domain[0], ticks = -domain[1], ticks + [-tick for tick in ticks]
    label = "format(datum.value, datum.value && abs(datum.value) < 0.01 ? '.0e' : '~g')"
    scale = alt.Scale(type="symlog", constant=10.0**lowest, domain=domain)
    return scale, alt.Axis(values=sorted([0, *ticks]), labelExpr=label)


def outlines_of(run: ExploredRun) -> list[CircuitOutline]:
    """The circuits of `subtask_picker`."""
    return [run, *run.side_by_side.circuits] if isinstance(run, StabilityStatistics) and run.side_by_side else [run]


def subtask_picker(run: ExploredRun) -> Control | None:
    """0 is the whole task. Only a run that compares its subtasks keeps each one's circuit in its summary."""
    if isinstance(run, StabilityStatistics) and run.side_by_side:
        return choice("subtask", "subtask", ["whole task", *run.names])
    return None


def examples_of(run: ExploredRun, circuit: int) -> list[ExamplePair]:
    """A subtask's pairs, or for the whole task the first of a few subtasks, evenly chosen."""
    by_subtask: dict[str, list[ExamplePair]] = {}
    for pair in run.examples or ():
        by_subtask.setdefault(pair.subtask, []).append(pair)
    if circuit:
        return by_subtask.get(run.subtasks[circuit - 1].name, [])
    chosen = list(by_subtask.values())[:: math.ceil(len(by_subtask) / _WHOLE_TASK_EXAMPLES) or 1]
    return [pair for pairs in chosen for pair in pairs[: _WHOLE_TASK_EXAMPLES // len(chosen)]]


def top_edges_table(run: ExploredRun) -> Table:
    def rows_at(circuit: int) -> list[list[str]]:
        return [[top.edge, format_number(top.score, ".4g")] for top in outlines_of(run)[circuit].top_edges[:20]]

    caption = f"The edge a->b carries the output of a to b. {score_key(dict(run.arguments))}"
    return Table("Top edges", caption, ["edge", "score"], rows_at(0), subtask_picker(run), rows_at)


def score_key(arguments: Mapping[str, Any]) -> str:
    """What the scores of a run with these arguments are, for a caption."""
    if "metric" not in arguments:  # a reproduction's arguments are its own
        return "An edge's score is the change in the metric when it is ablated."
    metric = arguments["metric"]
    meaning = f" {metric} is {_METRICS[metric]}." if metric in _METRICS else ""
    return (
        f"An edge's score is the change in the metric ({metric}) when it is ablated: what it carries is replaced by "
        f"{_ABLATIONS.get(arguments.get('ablation'), _ABLATIONS['corrupted'])}.{meaning} "
        f"{sign_sentence(arguments.get('method', 'exact'), metric)}"
    )


def samples_table(run: ExploredRun) -> Table:
    grades = {True: "right", False: "wrong", None: MISSING}
    if not run.examples:
        rows = [[s.subtask, s.prompt, s.answer, s.response, grades[s.correct]] for s in run.samples]
        caption = "The first example of a few subtasks. In Python, `run.responses` has them all."
        return Table("Sample responses", caption, ["subtask", "prompt", "answer", "response", "graded"], rows)

    def rows_at(circuit: int) -> list[list[str]]:
        return [
            [pair.subtask, *_marked(pair), pair.answer, pair.response or MISSING, grades[pair.correct]]
            for pair in examples_of(run, circuit)
        ]

    caption = (
        "A few of the pairs that were scored, with their difference marked, and the model's response to the prompt. "
        "A corrupted prompt is like the prompt, but has another answer. In Python, `run.responses` has every response."
    )
    if dict(run.arguments).get("metric") == "logit-diff":
        caption += " Where the right and the wrong answer start alike, the scored prompts go on with that start."
    columns = ["subtask", "prompt", "corrupted prompt", "answer", "response", "graded"]
    if isinstance(run, RunSummary) and run.model.classifier:
        caption = "A few of the pairs that were scored, and the model's class. In Python, `run.responses` has them all."
        columns = ["subtask", "input", "corrupted input", "label", "predicted", "graded"]
    return Table("Sample responses", caption, columns, rows_at(0), subtask_picker(run), rows_at)


def _marked(pair: ExamplePair) -> list[str]:
    if pair.images:
        return list(map(pictured, (pair.prompt, pair.corrupted), pair.images))
    if pair.prompt == pair.corrupted:  # under clean-to-clean patching, the response is what differs
        return [pair.prompt, "the same"]
    cells = [MarkedText(pair.prompt), MarkedText(pair.corrupted)]
    clean, corrupted = (re.findall(r"\w+|\W", cell) for cell in cells)
    stretches = SequenceMatcher(a=clean, b=corrupted).get_opcodes()
    cells[0].parts = [("".join(clean[i:j]), change != "equal") for change, i, j, _, _ in stretches]
    cells[1].parts = [("".join(corrupted[i:j]), change != "equal") for change, _, _, i, j in stretches]
    return list(cells)


def verification_table(run: RunSummary) -> Table:
    rows = [
        [
            *(check.subtask or "all", edges, format_number(agreement.edges, "d")),
            *map(format_number, (agreement.spearman, agreement.pearson)),
            format_number(agreement.same_sign, ".0%"),
        ]
        for check in run.verification or ()
        for edges, agreement in (("top", check.top), ("random", check.random))
    ]
    caption = "How well estimated scores agree with exact patching. Under a KL metric, their magnitudes are compared."
    return Table("Verification", caption, ["subtask", "edges", "count", "Spearman", "Pearson", "same sign"], rows)


def drawing_of(circuit: SoftCircuit | HardCircuit) -> Figure:
    """What a circuit's `draw()` shows."""
    return _soft_drawing(circuit) if isinstance(circuit, SoftCircuit) else _hard_drawing(circuit)


def _soft_drawing(circuit: SoftCircuit) -> Figure:
    graph, scores, nodes = circuit._graph, circuit._values * circuit._sign, node_values(circuit)
    drawn = outline(scores, graph, circuit._edges, None if nodes is None else nodes * circuit._sign)
    details = Details([drawn.node_scores], node_edges(scores, graph) if circuit._edges is None else {})
    return circuits_figure("circuit", "The circuit", FLOW, [edge_scores(drawn)], graph, details=details)


def _hard_drawing(circuit: HardCircuit) -> Figure:
    graph, edges, title = circuit._graph, circuit.edges, f"A circuit of {counted(len(circuit), 'edge')}"
    if circuit._scores is None:
        return unscored_figure("circuit", title, FLOW, edges, graph)
    scores = dict(zip(edges, circuit._scores[circuit._mask].tolist(), strict=True))
    return circuits_figure("circuit", title, FLOW, [scores], graph, edges_shown=MOST_EDGES)
