"""The report of one training run: the gap, each head's scores, and the circuit, from checkpoint to checkpoint."""

from collections.abc import Iterator, Sequence

from edgewise.report import patching
from edgewise.report.drawing import READING, circuits_figure, stepper
from edgewise.report.figures import Control, Figure
from edgewise.report.steps import PANEL, SCORES, gap_axis, step_axis
from edgewise.report.style import (
    BLUE,
    GREY,
    ORANGE,
    WIDTH,
    category,
    guide,
    layers,
    let,
    mark,
    number,
    panels,
    rounded,
    sequential,
    tips,
    where,
)
from edgewise.report.tables import Table, figure
from edgewise.stats.plain import Json

_LAYER_FIGURES = {
    "depth_correlation": "depth: first component",
    "depth_probe": "depth: probe's R²",
    "ablation_cost": "cost of ablation (nats)",
}
_DASHED = {"color": GREY, "strokeDash": [4, 3]}


def evidence(summary: Json) -> Iterator[Figure | Table]:
    points = summary["checkpoints"]
    which = stepper("checkpoint", "step", [f"{point['step']:,}" for point in points])
    yield _gap(summary, which)
    yield _head_scores(summary)
    yield heads_table(summary)
    yield _layer_figures(points)
    circuits = [dict(zip(summary["edges"], point["circuit"], strict=True)) for point in points]
    helps = "above" if summary["metric"] == "kl" else "below"
    caption = f"Exact scores under {summary['metric']}: an edge that helps scores {helps} zero; {READING}"
    yield circuits_figure("circuit", "The circuit over training", caption, circuits, summary["graph"], which)
    yield _attention(summary, which)
    if points[-1]["stability"]:
        yield _subtasks(points)
    if points[-1]["withheld"]:
        yield _withheld(points)
    if summary["patching"]:
        yield from patching.evidence(summary)
    if summary["follow_ups"]:
        yield from patching.follow_ups(summary["follow_ups"])


def heads_table(summary: Json) -> Table:
    last = summary["checkpoints"][-1]
    names = [name for name in SCORES if name in last["heads"]]
    rows = [
        [f"a{layer}.h{head}", *(figure(last["heads"][name][layer][head], ".3f") for name in names)]
        for layer, head in _heads(summary["graph"])
    ]
    rows.append(["even", *(figure(summary["even_scores"].get(name), ".3f") for name in names)])
    caption = "The last row is what a head would score that attends evenly to every token so far."
    return Table(f"The heads at step {last['step']:,}", caption, ["head", *(SCORES[name] for name in names)], rows)


def _heads(graph: Json) -> list[tuple[int, int]]:
    return [(layer, head) for layer in range(graph["n_layers"]) for head in range(graph["n_heads"])]


def _gap(summary: Json, which: Control) -> Figure:
    rows = [{"step": point["step"], "gap": rounded(point["gap"])} for point in summary["curve"]]
    steps = [point["step"] for point in summary["checkpoints"]]
    line = mark("line", x=step_axis(steps[-1]), y=gap_axis(), tooltip=tips(step=",d", gap=".4f"))
    target = guide("rule", _DASHED, y=summary["arguments"]["target_gap"])
    chosen = guide("rule", {"color": ORANGE}, x=f"{steps}[{which.name}]")
    caption = "The held-out loss above the least that is possible. The dashed line is the target."
    still = layers(target, line, width=WIDTH, height=220)
    chart = layers(target, chosen, line, width=WIDTH, height=220)
    return Figure("gap", "The gap over training", caption, chart, {"curve": rows}, [which], still)


def _head_scores(summary: Json) -> Figure:
    points, even = summary["checkpoints"], summary["even_scores"]
    names = [name for name in SCORES if name in points[-1]["heads"]]
    rows = [
        {"step": point["step"], "layer": layer, "head": head}
        | {name: rounded(point["heads"][name][layer][head]) for name in names}
        for point in points
        for layer, head in _heads(summary["graph"])
    ]

    def panel(name: str) -> Json:
        lines = mark(
            "line",
            {"strokeWidth": 1.6},
            x=step_axis(points[-1]["step"]),
            y=number(name),
            color=category("head", "head", legend={"orient": "top", "symbolType": "stroke"}),
            strokeDash=category("layer", "layer", sort="descending", legend={"orient": "top", "symbolType": "stroke"}),
            tooltip=tips("layer", "head", step=",d", **{name: ".3f"}),
        )
        base = guide("rule", {"color": GREY}, y=even.get(name, 0))
        return layers(base, lines, **PANEL, title=SCORES[name])

    caption = "Each line is a head. The grey one is zero or, for a share of attention, what even attention scores."
    return Figure(
        "head-scores", "Each head over training", caption, panels(list(map(panel, names)), 3), {"heads": rows}
    )


def _layer_figures(points: Sequence[Json]) -> Figure:
    names = [name for name in _LAYER_FIGURES if name in points[-1]["layers"]]
    rows = [
        {"step": point["step"], "layer": layer} | {name: rounded(point["layers"][name][layer]) for name in names}
        for point in points
        for layer in range(len(point["layers"]["ablation_cost"]))
    ]
    whole = [
        {"step": point["step"], **{name: rounded(point[name]) for name in ("readout_concentration", "likeness")}}
        for point in points
    ]
    x, colour = step_axis(points[-1]["step"]), category("layer", "layer", legend={"orient": "top"})
    charts = [
        layers(mark("line", x=x, y=number(name), color=colour), **PANEL, title=_LAYER_FIGURES[name]) for name in names
    ] + [
        layers(mark("line", {"color": GREY}, data="model", x=x, y=number(name)), **PANEL, title=title)
        for name, title in (
            ("readout_concentration", "readout concentration"),
            ("likeness", "likeness to last circuit"),
        )
    ]
    caption = "Depth is read from the stream after each layer. A layer that costs nothing to ablate does nothing."
    return Figure("layers", "Each layer over training", caption, panels(charts, 3), {"layers": rows, "model": whole})


def _attention(summary: Json, which: Control) -> Figure:
    tokens, graph = summary["tokens"], summary["graph"]
    rows = [
        {
            "checkpoint": i,
            "step": point["step"],
            "layer": layer,
            "head": head,
            "query": query,
            "percent": row[: query + 1],
        }
        for i, point in enumerate(summary["checkpoints"])
        for layer, head in _heads(graph)
        for query, row in enumerate(point["attention"][layer][head])
    ]
    # These tokens are the language's own symbols, and never a user's text.
    axis = {"labelExpr": f"{tokens}[datum.value]", "labelAngle": 0, "labelFontSize": 8, "labelOverlap": False}
    order, side = range(len(tokens)), 8 * len(tokens)
    charts = [
        mark(
            "rect",
            steps=[
                where(f"datum.checkpoint == {which.name} && datum.layer == {layer} && datum.head == {head}"),
                *let(key="sequence(datum.query + 1)"),
                {"flatten": ["key", "percent"]},
            ],
            x=category("key", "key", order, axis=axis),
            y=category("query", "query", order, axis=axis),
            color=number(
                "percent", "attention (%)", scale=sequential(100) | {"type": "sqrt"}, legend={"orient": "top"}
            ),
            tooltip=tips(query="d", key="d", percent="d"),
        )
        | {"width": side, "height": side, "title": f"a{layer}.h{head}"}
        for layer, head in _heads(graph)
    ]
    caption = "Each row shows where one position of a held-out sequence looks, as it predicts the token after it."
    chart = panels(charts, min(graph["n_heads"], 3), spacing=10)
    return Figure("attention", "Attention on one sequence", caption, chart, {"attention": rows}, [which])


def _subtasks(points: Sequence[Json]) -> Figure:
    subtasks = [
        {"step": point["step"], "partition": name.split()[0], "subtask": name.split()[1]}
        | {key: rounded(own.get(key)) for key in ("accuracy", "likeness")}
        for point in points
        for name, own in point["subtasks"].items()
    ]
    stability = [
        {"step": point["step"], "partition": by}
        | {key: rounded(own[key]) for key in ("value", "low", "high", "ceiling")}
        for point in points
        for by, own in point["stability"].items()
    ]
    x, unit = step_axis(points[-1]["step"]), {"zero": False}

    def row(by: str) -> Json:
        own = [where(f"datum.partition == '{by}'")]
        order = list(dict.fromkeys(each["subtask"] for each in subtasks if each["partition"] == by))
        scheme = {"scheme": {"name": "viridis", "extent": [0, 0.9], "count": max(len(order), 2)}}
        colour = category("subtask", by, order, scale=scheme, legend={"orient": "top", "columns": 10}, type="ordinal")

        def lines(name: str, title: str) -> Json:
            tooltip = tips("subtask", step=",d", **{name: ".3f"})
            drawn = mark("line", steps=own, x=x, y=number(name, scale=unit), color=colour, tooltip=tooltip)
            return layers(drawn, **PANEL, title=title)

        def stable(kind: str, look: Json, name: str, **more: Json) -> Json:
            return mark(kind, look, data="stability", steps=own, x=x, y=number(name, scale=unit), **more)

        together = layers(
            stable("area", {"opacity": 0.25}, "low", y2={"field": "high"}),
            stable("line", _DASHED, "ceiling"),
            stable("line", {"color": BLUE}, "value"),
            **PANEL,
            title=f"stability by {by}",
        )
        return panels(
            [lines("accuracy", "closing accuracy"), lines("likeness", "likeness to last circuit"), together], 3
        )

    apart = {"scale": {"color": "independent"}, "legend": {"color": "independent"}}
    caption = "Each line is a subtask. Stability has its 95% interval, and its noise ceiling is dashed."
    chart = panels(list(map(row, points[-1]["stability"])), 1, resolve=apart)
    data = {"subtasks": subtasks, "stability": stability}
    return Figure("subtasks", "Accuracy and stability over training", caption, chart, data)


def _withheld(points: Sequence[Json]) -> Figure:
    rows = [
        {"step": point["step"], "measure": name, "value": rounded(value)}
        for point in points
        for name, value in (
            ("accuracy where withheld", point["withheld"]["accuracy"]),
            ("accuracy elsewhere", point["withheld"]["other_accuracy"]),
            ("similarity of their circuits", point["withheld"]["similarity"]["value"]),
        )
    ]
    lines = mark(
        "line",
        x=step_axis(points[-1]["step"]),
        y=number("value", "accuracy, or Spearman's ρ"),
        color=category("measure", sort=None, legend={"orient": "top"}),
        tooltip=tips("measure", step=",d", value=".3f"),
    )
    caption = "If a shared circuit is what generalises, accuracy where the loss was withheld rises with similarity."
    return Figure("withheld", "Generalisation", caption, layers(lines, width=WIDTH, height=220), {"withheld": rows})
