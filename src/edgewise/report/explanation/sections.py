"""The figures and tables of one prompt's explanation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import altair as alt

from edgewise.findings.explain import percent, share
from edgewise.report.explanation.layout import BOX_HEIGHT, Key, Layout
from edgewise.report.figures import Figure, MarkedText, Row, Section, Table, format_number, rounded
from edgewise.report.style import BLUE, GREY, INK, RED, SLATE, WIDTH, dataset, layered, restyled, tooltip
from edgewise.store.explanation import ExplainedSite, Explanation, Predicted
from edgewise.text import counted

TERMINAL_ROWS = 5
_EFFECT = (
    "An effect is in the answer's log-odds, and is the mean of two exact patches: what is lost when the prompt's run "
    "gets the contrast's output there, and what is restored when the contrast's run gets the prompt's."
)
_MONOSPACED = "Liberation Mono, Menlo, Consolas, monospace"
_WEAKEST_DIRECT = 0.02  # as a share of the strongest site's effect


def explanation_sections(found: Explanation) -> Iterator[Section]:
    yield _drawing(found)
    caption = (
        f"{_EFFECT} The direct effect is that of the edge into the logits alone. The tokens are those whose logits the "
        "site moves most: directly if that is half of its effect, and otherwise through the rest of the model."
    )
    yield _sites_table("Sites", caption, found.sites)
    yield _sites_table("Neurons", "Each is patched at one token, as a site is.", found.neurons or [])
    yield _predictions_table(found)
    yield _sizes_table(found)
    if found.circuit.size > len(found.sites):
        yield _whole_circuit(found)
    yield _edges_table(found)


def strongest_nodes(found: Explanation) -> Table:
    rows = [
        [node.name, repr(node.token), format_number(node.effect, "+.2f"), *_moved_tokens(node, 2)]
        for node in found.nodes[:TERMINAL_ROWS]
    ]
    return Table("The strongest nodes", _EFFECT, ["node", "at", "effect", "promotes", "suppresses"], rows)


def _moved_tokens(site: ExplainedSite, most: int) -> list[str]:
    return [_quoted(*tokens[:most]) for tokens in (site.promotes, site.suppresses)]


def _quoted(*tokens: str) -> str:
    """The page does not break a line at a token's own space."""
    cell = MarkedText(" ".join(map(repr, tokens)))
    cell.parts = [(" ".join(repr(token).replace(" ", "\N{NO-BREAK SPACE}") for token in tokens), False)]
    return cell


def _sites_table(title: str, caption: str, sites: Sequence[ExplainedSite]) -> Table:
    columns = ["node", "at", "position", "effect", "lost", "restored", "direct", "promotes", "suppresses"]
    rows = [
        [site.name, _quoted(site.token), format_number(site.position, "d")]
        + [format_number(value, "+.2f") for value in (site.effect, site.lost, site.restored, site.direct)]
        + _moved_tokens(site, 3)
        for site in sites
    ]
    return Table(title, caption, columns, rows)


def _predictions_table(found: Explanation) -> Table:
    def cell(predicted: Predicted) -> str:
        return f"{predicted.token!r} ({percent(predicted.probability)})"

    both = found.prompt, found.contrast
    rows = [["text", *(each.text for each in both)]]
    rows += [["the answer's log-odds", *(format_number(each.log_odds, "+.2f") for each in both)]]
    ranked = enumerate(zip_longest(*(map(cell, each.predictions) for each in both)), 1)
    rows += [[f"prediction {rank}", *cells] for rank, cells in ranked]
    caption = "Only what differs between the two can be explained."
    if found.swaps is not None:
        caption += " To ask another question of the prompt, give a `--contrast`."
    return Table("Predictions", caption, ["", "prompt", "contrast"], rows)


def _sizes_table(found: Explanation) -> Table:
    rows = [
        [format_number(each.size, ",d"), *(format_number(x, ".1%") for x in (each.keeps, each.removes))]
        for each in found.sizes
    ]
    caption = (
        "Shares of the difference between the two prompts' log-odds. Run alone, a circuit has the prompt's embeddings, "
        f"and every other site gives its output on the contrast. The prompt has {found.n_sites:,} sites."
    )
    return Table("Faithfulness", caption, ["sites", "keeps when alone", "removes when knocked out"], rows)


def _edges_table(found: Explanation) -> Table:
    rows = [
        [_named(found, (end.name, end.position)) for end in (edge.source, edge.target)]
        + [format_number(value, "+.2f") for value in (edge.effect, edge.lost, edge.restored)]
        for edge in found.edges
    ]
    caption = "To patch an edge, its target alone reads its source's output on the other prompt."
    return Table("Edges", caption, ["from", "to", "effect", "lost", "restored"], rows)


def _named(found: Explanation, key: Key) -> str:
    return key[0] if key[0] == "logits" else f"{key[0]} at {found.prompt.tokens[key[1]]!r}"


def _drawing(found: Explanation) -> Figure:
    sites, tokens = {(site.name, site.position): site for site in found.sites}, found.prompt.tokens
    largest = max((abs(site.effect) for site in found.sites), default=0) or 1
    edges = {((x.source.name, x.source.position), (x.target.name, x.target.position)): x.effect for x in found.edges}
    direct = {(key, ("logits", len(tokens) - 1)): site.direct for key, site in sites.items()}
    edges |= {ends: effect for ends, effect in direct.items() if abs(effect) >= _WEAKEST_DIRECT * largest}
    layout = Layout({key: site.layer for key, site in sites.items()}, list(edges), tokens, found.answer)

    boxes, used = list[Row](), {end for ends in edges for end in ends} | {("input", site[1]) for site in sites}
    for key, box in layout.boxes.items():
        y, half = layout.y(box.row), BOX_HEIGHT / 2
        row: Row = {"node": key[0], "token": repr(tokens[key[1]]), "position": key[1], "_label": box.label}
        row |= {"_x": box.x, "_x0": box.x - box.width / 2, "_x1": box.x + box.width / 2}
        row |= {
            "_y": y,
            "_y0": y - half,
            "_y1": y + half,
            "_is_boxed": key in used or key in sites or key[0] == "logits",
        }
        if site := sites.get(key):
            row |= {name: rounded(getattr(site, name)) for name in ("effect", "lost", "restored", "direct")}
            row |= dict(zip(("promotes", "suppresses"), _moved_tokens(site, 5), strict=True))
        boxes.append(row | {"_share": site.effect / largest if site else 0})
    lines = [
        {"from": _named(found, a), "to": _named(found, b), "effect": rounded(effect), "_edge": number}
        | {"_width": 0.7 + 4.3 * min(abs(effect) / largest, 1) ** 0.7}
        | {"_points": [{"x": round(x, 1), "y": round(y, 1)} for x, y in layout.route(a, b, number)]}
        for number, ((a, b), effect) in enumerate(edges.items())
    ]
    rows = [{"layer": layer, "_y": layout.y(row)} for row, layer in enumerate(layout.layers, 1)]
    bands = [{"_x0": left + 2, "_x1": right - 2} for left, right in layout.bands]
    data = {"nodes": boxes, "edges": lines, "rows": rows, "bands": bands}
    plotted = {"nodes": [row for row in boxes if "effect" in row], "edges": [row | {"_points": 0} for row in lines]}
    caption = (
        f"The {counted(len(sites), 'site')} of most effect: each node stands over the token at which it acts. Blue "
        "helps the answer and orange works against it. "
        "Darker nodes and wider edges have larger effects on the answer's log-odds."
    )
    if found.circuit.size > len(sites):
        drawn = found.sizes[0]
        caption += (
            f" Alone, these keep {share(drawn.keeps)} of the change. Their knockout removes {share(drawn.removes)}."
        )
    title = "The circuit's core" if found.circuit.size > len(sites) else "The circuit"
    tables = {"nodes": ["node", "position"], "edges": ["from", "to"]}
    return Figure("circuit", title, caption, _chart(layout), data, exported=lambda: plotted, tables=tables)


def _chart(layout: Layout) -> alt.LayerChart:
    bottom, top = -BOX_HEIGHT / 2 - 2, layout.y(layout.top) + BOX_HEIGHT / 2 + 2
    x = alt.X("_x:Q", axis=None, scale={"domain": [0, layout.width], "nice": False})
    y = alt.Y("_y:Q", axis=None, scale={"domain": [bottom, top], "nice": False})
    left, right, low, high = (
        restyled(x, shorthand="_x0:Q"),
        alt.X2("_x1"),
        restyled(y, shorthand="_y0:Q"),
        alt.Y2("_y1"),
    )
    bands = dataset("bands").mark_rect(fill="#f6f8fa", y=0, y2=top - bottom).encode(left, right)
    layers = dataset("rows").transform_calculate(label="'layer ' + datum.layer")
    layers = layers.mark_text(x=-6, align="right", color=SLATE).encode(y, alt.Text("label:N"))
    points = (
        dataset("edges").transform_flatten(["_points"]).transform_calculate(_x="datum._points.x", _y="datum._points.y")
    )
    sign = alt.Color("effect:Q", legend=None, scale={"type": "threshold", "domain": [0], "range": [RED, BLUE]})
    edges = points.mark_line(strokeOpacity=0.6, strokeJoin="round").encode(
        x, y, sign, alt.StrokeWidth("_width:Q", scale=None), alt.Order("_y:Q"), alt.Detail("_edge:N"),
        tooltip("from", "to", effect="+.2f"),
    )  # fmt: skip
    figures = dict.fromkeys(("effect", "lost", "restored", "direct"), "+.2f")
    nodes = dataset("nodes").encode(tooltip("node", "token", "promotes", "suppresses", position="d", **figures))
    shades = {"type": "pow", "exponent": 0.6, "domain": [-1, 0, 1], "range": ["#e58a3c", "white", "#4aa3d8"]}
    shades["interpolate"] = "lab"
    faces = nodes.transform_filter("datum._is_boxed").mark_rect(stroke=GREY, strokeWidth=0.8, cornerRadius=3)
    labels = nodes.mark_text(font=_MONOSPACED, color=INK, baseline="middle", dy=0.5)
    return layered(
        bands,
        layers,
        edges,
        faces.encode(left, right, low, high, alt.Fill("_share:Q", legend=None, scale=shades)),
        labels.encode(x, y, alt.Text("_label:N")),
        width=round(layout.width),
        height=round(top - bottom),
    )


def _whole_circuit(found: Explanation) -> Figure:
    cells = defaultdict[tuple[int, int], list[str]](list)
    for (name, position), layer in zip(found.circuit.sites, found.circuit.layers, strict=True):
        cells[position, layer].append(name)
    rows = [
        {"position": position, "token": repr(found.prompt.tokens[position]), "layer": layer}
        | {"sites": len(names), "nodes": ", ".join(names)}
        for (position, layer), names in sorted(cells.items())
    ]
    positions, layers = sorted({key[0] for key in cells}), range(max(found.circuit.layers), -1, -1)
    axis = {"title": None, "labelAngle": -90, "labelExpr": "tokens[datum.value]", "labelOverlap": True}
    chart = alt.Chart(width=min(28 * len(positions), WIDTH), height=min(16 * len(layers), 400)).mark_rect()
    chart = chart.encode(
        alt.X("position:O", axis=axis),
        alt.Y("layer:O", scale={"domain": list(layers)}, axis={"labelOverlap": True}),
        alt.Color(
            "sites:Q",
            scale={"range": ["#cfe4f3", "#08456e"], "zero": True, "interpolate": "lab"},
            legend={"tickMinStep": 1},
        ),
        tooltip("token", "nodes", position="d", layer="d"),
    )
    caption = "How many of the circuit's sites each layer has at each token. Tokens that have none are left out."
    lookups = {"tokens": list(map(repr, found.prompt.tokens))}
    return Figure("whole-circuit", "The whole circuit", caption, chart, {"cells": rows}, lookups=lookups)
