"""Where two circuits differ, for any two of a summary's `side_by_side`: by edge, by head, and overlaid."""

from collections.abc import Iterator

from edgewise.report.circuit import head_map, scores_of, source_places
from edgewise.report.drawing import READING, count_control, drawing, drawn
from edgewise.report.figures import Control, Figure, choice
from edgewise.report.style import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    category,
    diverging,
    guide,
    layers,
    let,
    mark,
    number,
    rounded,
    tips,
    where,
)
from edgewise.stats.plain import Json

OVERLAID_EDGES = 100

_TOTALS = ["first_total", "second_total"]
_CHOSEN = where("datum.first == min(first, second) && datum.second == max(first, second)")
_WHOSE = category(
    "whose",
    "circuit",
    [0, 1],
    scale={"range": [BLUE, ORANGE, "#57606a"]},
    legend={"labelExpr": "[names[first], names[second], 'both'][datum.value]"},
)


def pair_figures(summary: Json) -> Iterator[Figure]:
    if (found := summary.get("side_by_side")) and any(pair["edges"] for pair in found["pairs"]):
        yield from (figure(found, pair_controls(summary)) for figure in (_edges, _heads, _overlay))


def pair_controls(summary: Json) -> list[Control]:
    """They start at the pair that differs most."""
    names = _names(summary["side_by_side"])
    starts = [names.index(pair[side]) for pair in summary.get("differences", [])[:1] for side in "ab"] or [0, 1]
    return [choice("first", "first", names, starts[0]), choice("second", "second", names, starts[1])]


def _edges(found: Json, controls: list[Control]) -> Figure:
    columns = {"edge": "name", "first_share": "a", "second_share": "b", "error": "error"}
    rows = [
        {"first": pair["a"], "second": pair["b"]}
        | {c: [gap[k] if k == "name" else rounded(gap[k]) for gap in pair["edges"]] for c, k in columns.items()}
        for pair in found["pairs"]
    ]
    steps = [
        _CHOSEN,
        {"flatten": list(columns)},
        *let(
            a="first < second ? datum.first_share : datum.second_share",
            b="first < second ? datum.second_share : datum.first_share",
        ),
        *let(
            gap="format(datum.a - datum.b, '+.1%') + (datum.error === null ? '' : ' ± ' + format(datum.error, '.1%'))"
        ),
    ]
    y = category("edge", sort=None, axis={"grid": True})
    axis = {"format": "~%", "tickCount": 6, "title": "score, as a share of the circuit's top edges"}
    x = number("share", axis=axis, scale={"padding": 10, "nice": False})
    both = [*steps, {"fold": ["a", "b"], "as": ["side", "share"]}, *let(whose="datum.side == 'a' ? 0 : 1")]
    whose = _WHOSE | {"legend": _WHOSE["legend"] | {"orient": "top", "title": None}}
    width, right = 440, {"x": 452, "align": "left", "fontSize": 11}
    hint = {"text": {"expr": "first == second ? 'Choose two different circuits.' : ''"}, "fontSize": 13}
    chart = layers(
        guide("rule", {"color": GREY}, x=0),
        mark("rule", {"color": GREY, "strokeWidth": 2}, steps=steps, y=y, x=x | {"field": "a"}, x2={"field": "b"}),
        mark("point", {"size": 80}, steps=both, x=x, y=y, color=whose, tooltip=tips("edge", share=".2%")),
        mark("text", right, steps=steps, y=y, text=category("gap")),
        guide("text", right | {"y": -8, "text": "difference", "fontWeight": "bold", "color": INK}),
        guide("text", hint),
        width=width,
        height=220,
    )
    caption = (
        "Among the top edges of either circuit, these are the ten furthest apart, with one standard error; "
        "being the largest of many, their gaps are biased upward."
    )
    title = "Where two circuits differ"
    return Figure("edge-differences", title, caption, chart, {"gaps": rows}, controls, names=_names(found))


def _heads(found: Json, controls: list[Control]) -> Figure:
    places, graph = source_places(found["graph"]), found["graph"]
    heads = [place | {"source": i} for i, place in enumerate(places) if place["head"] not in (None, "MLP")]
    scales = [
        {"first": pair["a"], "second": pair["b"], "first_total": rounded(a), "second_total": rounded(b)}
        for pair in found["pairs"]
        for a, b in [pair["scales"]]
    ]
    nodes = [
        {"circuit": i, "score": [rounded(circuit["node_scores"][head["source"]]) for head in heads]}
        for i, circuit in enumerate(found["circuits"])
    ]
    numbers = list(range(len(heads)))
    steps = [
        where("datum.circuit == first || datum.circuit == second"),
        {"flatten": ["score", "number"]},
        *let(pair=f"min(first, second) * {len(nodes)} + max(first, second)"),
        {"lookup": "pair", "from": {"data": {"name": "totals"}, "key": "pair", "fields": _TOTALS}},
        *let(total="datum.circuit == min(first, second) ? datum.first_total : datum.second_total"),
        *let(share="((datum.circuit == first) - (datum.circuit == second)) * datum.score / (datum.total || 1)"),
        {"aggregate": [{"op": "sum", "field": "share", "as": "difference"}], "groupby": ["number"]},
        *let(layer=f"floor(datum.number / {graph['n_heads']})", head=f"datum.number % {graph['n_heads']}"),
        *let(node="'a' + datum.layer + '.h' + datum.head"),
        {"extent": "difference", "param": "ends"},
    ]
    data = {
        "heads": [row | {"number": numbers} for row in nodes],
        "totals": [row | {"pair": row["first"] * len(nodes) + row["second"]} for row in scales],
    }
    colour = number(
        "difference",
        "difference",
        scale=diverging("(max(-ends[0], ends[1]) || 1)"),
        legend={"format": "+~%", "tickCount": 5},
    )
    chart = head_map(graph | {"mlps": False}, colour, tips("node", difference="+.2%"))
    title = {"text": {"expr": "names[first] + '  minus  ' + names[second]"}, "limit": 600}
    caption = "A head is blue where the edges out of it score higher in the first circuit, and orange in the second."
    chart |= {"transform": steps, "title": title}
    return Figure("head-differences", "Which heads differ", caption, chart, data, controls, names=_names(found))


def _overlay(found: Json, controls: list[Control]) -> Figure:
    circuits = [scores_of(circuit["top_edges"][:OVERLAID_EDGES]) for circuit in found["circuits"]]
    steps = [
        {"joinaggregate": [{"op": "count", "as": "holders"}], "groupby": ["edge"]},
        where("datum.holders == 1 || datum.circuit == first"),
        *let(whose="datum.holders == 2 || first == second ? 2 : datum.circuit == first ? 0 : 1"),
    ]
    whose = _WHOSE | {"title": "among the top edges of", "scale": _WHOSE["scale"] | {"domain": [0, 1, 2]}}
    chart = drawing(found["graph"], "datum.circuit == first || datum.circuit == second", colour=whose, steps=steps)
    return Figure(
        "overlay",
        "Two circuits overlaid",
        f"Grey edges are among the top edges of both circuits, and coloured ones of only one; {READING}",
        chart,
        drawn(circuits, found["graph"], own_scales=True),
        [*controls, count_control(circuits, 40)],
        names=_names(found),
    )


def _names(found: Json) -> list[str]:
    return [circuit["name"] for circuit in found["circuits"]]
