"""Every head's attention on one held-out sequence, at each checkpoint of a training run."""

from typing import Any

import altair as alt

from edgewise.report.figures import Control, Figure
from edgewise.report.nodes import heads
from edgewise.report.style import (
    BLUE,
    INK,
    RED,
    colour_scale,
    panelled,
)
from edgewise.store.formation import TrainingSummary
from edgewise.tasks.builtin.completions import BRACKETS

_CELL = 13  # in pixels
_TOKENS: dict[str, Any] = {
    "labelFont": "Menlo, Consolas, DejaVu Sans Mono, monospace",
    "labelFontSize": 12,
    "labelFontWeight": "bold",
    "labelColor": alt.expr("inks[datum.value]"),
    "labelAngle": 0,
    "labelOverlap": False,
    "labelPadding": 4,
    "ticks": False,
}
_SPACE = "\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}"  # Vega trims white space from the end of a label
_TYPE_COLOURS = (INK, RED, BLUE)


def attention_figure(run: TrainingSummary, step_slider: Control) -> Figure:
    tokens = run.tokens
    rows = [
        {"checkpoint": i, "node": node, "layer": layer, "head": head, "query": query, "query_token": tokens[query]}
        | {"key": list(range(query + 1)), "key_token": tokens[: query + 1], "percent": row[: query + 1]}
        for i, point in enumerate(run.checkpoints)
        for node, layer, head in heads(run.graph)
        for query, row in enumerate(point.attention[layer][head])
    ]
    cells = _cells(len(tokens))
    # With two layers, each has a column.
    order = sorted(heads(run.graph), key=lambda each: each[2]) if run.graph.n_layers == 2 else heads(run.graph)
    panels = [cells.transform_filter(node=node).properties(title=node) for node, _, _ in order]
    caption = (
        "Each row shows where one token of a held-out sequence attends, as the model predicts the next token. "
        f"The sequence starts with the BOS token, {tokens[0]}."
    )
    chart, title = panelled(*panels, columns=2, spacing=10), "Attention on one sequence"
    return Figure("attention", title, caption, chart, {"attention": rows}, [step_slider], lookups=_labels(run))


def _labels(run: TrainingSummary) -> dict[str, list[str]]:
    """In a column, brackets would run together. So each type has a colour, and open ones stand to the left."""
    types = {b: i for i, pair in enumerate(BRACKETS) for b in pair} if run.arguments["language"] == "dyck" else {}
    opens = {BRACKETS[i][0] for i in types.values()}
    return {
        "tokens": run.tokens,
        "staggered": [token + _SPACE * (token in opens) for token in run.tokens],
        "inks": [_TYPE_COLOURS[types.get(token, 0) % len(_TYPE_COLOURS)] for token in run.tokens],
    }


def _cells(n_tokens: int) -> alt.Chart:
    positions, shades = alt.Scale(domain=range(n_tokens)), colour_scale(100, signed=False)
    shades.type = "sqrt"
    cells = alt.Chart(width=_CELL * n_tokens, height=_CELL * n_tokens)
    cells = cells.transform_filter("datum.checkpoint == checkpoint").transform_flatten(["key", "key_token", "percent"])
    titles = {"node": "head", "query_token": "from", "query": "from position", "key_token": "to", "key": "to position"}
    return cells.mark_rect().encode(
        alt.X("key:N", title="attends to", scale=positions, axis={"labelExpr": "tokens[datum.value]", **_TOKENS}),
        alt.Y("query:N", title="from", scale=positions, axis={"labelExpr": "staggered[datum.value]", **_TOKENS}),
        alt.Color("percent:Q", title="attention (%)", scale=shades, legend={"orient": "top"}),
        [alt.Tooltip(f"{field}:N", title=title) for field, title in (titles | {"percent": "attention (%)"}).items()],
    )
