"""The charts of a summary."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import altair as alt

from edgewise.runs.folder import Json


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    chart: Any  # Altair's, over data named "rows"
    rows: Sequence[Json]

    def definition(self) -> Json:
        """Vega-Lite. The rows are added here, past Altair's slow validation and its limit of 5,000."""
        return dict(self.chart.to_dict()) | {"datasets": {"rows": self.rows}}


def figures(summary: Json) -> Iterator[Figure]:
    if "families" in summary:
        yield _similarity(summary)
        if any(subtask["accuracy"] is not None for subtask in summary["subtasks"]):
            yield _accuracy(summary["subtasks"])
        if summary["sweep"]["links"]:
            yield _sweep(summary)
        if summary["tsne"]:
            yield _map(summary)
    if "transfer" in summary:
        yield _transfer(summary)
    if "runs" in summary:
        yield _conditions(summary["runs"])
    if any(summary.get("circuits", {}).values()):
        yield _circuits(summary["circuits"], summary["graph"])


def _base() -> alt.Chart:
    return alt.Chart(alt.NamedData(name="rows"))


def _heat_map(
    x: alt.X, y: alt.Y, shape: tuple[int, int], value: str, scale: alt.Scale, form: str, tips: list[str]
) -> Any:
    cell = max(min(44, 620 // max(shape)), 4)
    grid = _base().encode(x=x, y=y, tooltip=tips).properties(width=cell * shape[0], height=cell * shape[1])
    cells = grid.mark_rect().encode(color=alt.Color(f"{value}:Q", scale=scale, legend=alt.Legend(format=form)))
    if cell < 32:
        return cells
    is_dark = f"abs(datum.{value}) > 0.6"
    ink = alt.when(is_dark).then(alt.value("white")).otherwise(alt.value("black"))
    return cells + grid.mark_text(fontSize=11).encode(text=alt.Text(f"{value}:Q", format=form), color=ink)


def _square(order: Sequence[str], x: str | None, y: str | None, value: str, tips: list[str]) -> Any:
    size = 10 if len(order) <= 40 else 8
    across = alt.X("column:N", sort=list(order), title=x, axis=alt.Axis(labelFontSize=size))
    down = alt.Y("row:N", sort=list(order), title=y, axis=alt.Axis(labelFontSize=size))
    scale = alt.Scale(scheme="blueorange", domain=[-1, 1], reverse=True, clamp=True)
    return _heat_map(across, down, (len(order), len(order)), value, scale, ".2f", ["row:N", "column:N", *tips])


def _similarity(summary: Json) -> Figure:
    subtasks = summary["subtasks"]
    rows = [
        {
            "row": a["name"],
            "column": b["name"],
            "similarity": round(value, 4),
            "verdict": summary["verdicts"][i][j] or "noise ceiling",
        }
        for i, a in enumerate(subtasks)
        for j, b in enumerate(subtasks)
        if (value := a["ceiling"] if i == j else summary["similarity"][i][j]) is not None
    ]
    order = [name for family in summary["families"] for name in family["members"]]
    caption = (
        f"The similarity ({summary['analysis']['similarity']}) of each two subtasks' circuits, in order of family. "
        "The diagonal holds each subtask's noise ceiling, which is as high as its row can be expected to go."
    )
    return Figure(
        "Similarity", caption, _square(order, "subtask", "subtask", "similarity", ["similarity:Q", "verdict:N"]), rows
    )


def _accuracy(subtasks: Sequence[Json]) -> Figure:
    labels = list(subtasks[0]["labels"])
    places = {tuple(subtask["labels"].get(label) for label in labels) for subtask in subtasks}
    is_grid = len(labels) == 2 and len(places) == len(subtasks) and not any(None in place for place in places)
    rows = [
        {"subtask": s["name"], "accuracy": s["accuracy"], "examples": s["accuracy_n"]}
        | ({"y": s["labels"][labels[0]], "x": s["labels"][labels[1]]} if is_grid else {"y": s["name"], "x": ""})
        for s in subtasks
    ]
    x = alt.X("x:O", title=labels[1] if is_grid else None, axis=alt.Axis(labelAngle=0))
    y = alt.Y("y:O", title=labels[0]) if is_grid else alt.Y("y:O", title="subtask", sort=None)
    shape = len({row["x"] for row in rows}), len({row["y"] for row in rows})
    chart = _heat_map(
        x,
        y,
        shape,
        "accuracy",
        alt.Scale(scheme="blues", domain=[0, 1]),
        ".0%",
        ["subtask:N", "accuracy:Q", "examples:Q"],
    )
    return Figure("Accuracy", "The share of greedy responses that match the answer exactly.", chart, rows)


def _sweep(summary: Json) -> Figure:
    sweep = summary["sweep"]
    rows = [{"alpha": alpha, "families": count} for alpha, count in zip(sweep["alphas"], sweep["counts"], strict=True)]
    low, high = (min(max(end, 0), 1) for end in sweep["critical"])
    once = _base().transform_sample(1)
    band = once.mark_rect(color="#e69f00", opacity=0.25).encode(x=alt.datum(low), x2=alt.datum(high))
    chosen = once.mark_rule(strokeDash=[4, 3]).encode(x=alt.datum(summary["analysis"]["alpha"]))
    line = (
        _base()
        .mark_line(interpolate="step-before")
        .encode(
            x=alt.X("alpha:Q", title="α"),
            y=alt.Y("families:Q", axis=alt.Axis(tickMinStep=1)),
            tooltip=["alpha:Q", "families:Q"],
        )
    )
    caption = (
        "The number of families as α rises. 80% of them appear in the shaded range; the dashed line is this run's α."
    )
    return Figure("Families over α", caption, (band + line + chosen).properties(width=480, height=220), rows)


def _map(summary: Json) -> Figure:
    sizes = [len(family["members"]) for family in summary["families"]]
    rows = [
        {
            "subtask": s["name"],
            "x": point[0],
            "y": point[1],
            "family": str(s["family"] + 1) if sizes[s["family"]] > 1 else "alone",
        }
        for s, point in zip(summary["subtasks"], summary["tsne"], strict=True)
        if point
    ]
    bare, loose = alt.Axis(labels=False, ticks=False, grid=False), alt.Scale(zero=False, padding=30)
    points = _base().encode(
        alt.X("x:Q", title="t-SNE 1", axis=bare, scale=loose), alt.Y("y:Q", title="t-SNE 2", axis=bare, scale=loose)
    )
    dots = points.mark_point(filled=True, size=70).encode(color="family:N", shape="family:N", tooltip="subtask:N")
    chart = (dots + points.mark_text(dy=-10, fontSize=9).encode(text="subtask:N")).properties(width=560, height=400)
    return Figure(
        "Map of circuits", "Subtasks with similar circuits lie close together. Long distances mean little.", chart, rows
    )


def _transfer(summary: Json) -> Figure:
    names, transfer = [subtask["name"] for subtask in summary["subtasks"]], summary["transfer"]
    rows = [
        {"row": a, "column": b, "faithfulness": value, "error": transfer["error"][i][j]}
        for i, a in enumerate(names)
        for j, b in enumerate(names)
        if (value := transfer["faithfulness"][i][j]) is not None
    ]
    chart = _square(names, "run on fresh examples of", "circuit of", "faithfulness", ["faithfulness:Q", "error:Q"])
    caption = (
        f"The faithfulness of each subtask's top {transfer['top']:,} edges: 1 is the whole model, 0 no edge at all."
    )
    return Figure("Transfer", caption, chart, rows)


def _conditions(runs: Sequence[Json]) -> Figure:
    rows = [
        {"run": run["name"], "ceiling": run["ceiling"], **{k: run["stability"][k] for k in ("value", "low", "high")}}
        for run in runs
    ]
    each = _base().encode(y=alt.Y("run:N", sort=None, title=None, axis=alt.Axis(labelLimit=260)))
    chart = (
        each.mark_point(filled=True, size=70).encode(
            x=alt.X("value:Q", title="stability"), tooltip=["value:Q", "ceiling:Q"]
        )
        + each.mark_rule().encode(x="low:Q", x2="high:Q")
        + each.mark_tick(color="#e69f00", thickness=2).encode(x="ceiling:Q")
    )
    caption = "Each run's stability with its 95% interval. The orange tick is its noise ceiling."
    return Figure("Stability by run", caption, chart.properties(width=400, height=alt.Step(30)), rows)


def _circuits(circuits: Json, graph: Json) -> Figure:
    def place(node: str) -> tuple[float, float]:
        numbers = [int(number) for number in re.findall(r"\d+", node)]
        if not numbers:
            return graph["n_heads"], -1 if node == "input" else graph["n_layers"] + 0.5
        return (numbers[1], numbers[0]) if len(numbers) == 2 else (graph["n_heads"], numbers[0] + 0.5)

    shared = set.intersection(*map(set, circuits.values()))
    rows = [
        {"circuit": f"{name} ({len(edges)} edges)", "edge": edge, "found in": "all" if edge in shared else "some"}
        | dict(zip(("x", "y", "x2", "y2"), [end for node in edge.split("->") for end in place(node)], strict=True))
        for name, edges in circuits.items()
        for edge in edges
    ]
    ticks = [*range(0, graph["n_heads"] * 5 // 6, max(graph["n_heads"] // 4, 1)), graph["n_heads"]]
    heads = alt.Axis(labelExpr=f"datum.value == {graph['n_heads']} ? 'MLP' : datum.value", values=ticks, grid=False)
    colours = alt.Scale(domain=["all", "some"], range=["#0072b2", "#e69f00"])
    lines = (
        _base()
        .mark_rule(opacity=0.5)
        .encode(
            x=alt.X(
                "x:Q", title="head", axis=heads, scale=alt.Scale(domain=[0, graph["n_heads"]], nice=False, padding=8)
            ),
            y=alt.Y("y:Q", title="layer", axis=alt.Axis(grid=False, tickMinStep=1), scale=alt.Scale(nice=False)),
            x2="x2:Q",
            y2="y2:Q",
            color=alt.Color(
                "found in:N", scale=colours, legend=alt.Legend(orient="bottom") if len(circuits) > 1 else None
            ),
            tooltip="edge:N",
        )
    )
    chart = lines.properties(width=560 // len(circuits), height=380).facet(
        column=alt.Column("circuit:N", sort=list(dict.fromkeys(row["circuit"] for row in rows)), title=None)
    )
    return Figure(
        "Hard circuits",
        "The edges of largest absolute score, from the input at the bottom to the logits at the top.",
        chart,
        rows,
    )
