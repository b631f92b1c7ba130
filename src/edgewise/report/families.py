"""The chart of families: their number and their network as α rises."""

import math
from collections.abc import Sequence
from itertools import combinations

import altair as alt

from edgewise.report.family_tree import alpha_slider, family_measure, family_tree, member_rows
from edgewise.report.figures import Figure, Row
from edgewise.report.style import INK, ONE_ROW, ORANGE, SLATE, WIDTH, dataset, layered, panelled, tooltip
from edgewise.stats.results import StabilityStatistics

_LABEL_LIMIT = 110
_MOST_LEVEL_LABELS = 12
"""A network of more subtasks turns their labels along its radii."""


def families_at(alpha: float | str) -> alt.Chart:
    """The spans of `family_tree` that are families at this α."""
    is_family = f"datum.splits >= {alpha} && (datum.joins === null || datum.joins < {alpha})"
    return dataset("families").transform_filter(is_family)


def families_figure(stats: StabilityStatistics) -> Figure:
    names, (order, spans), control = stats.names, family_tree(stats), alpha_slider(stats)
    strengths = [link.similarity for link in stats.sweep.links]
    data: dict[str, list[Row]] = {
        "counts": [{"alpha": a, "families": len(names) - sum(s >= a for s in strengths)} for a in control.values],
        "subtasks": [{"subtask": names[subtask], "place": place} for place, subtask in enumerate(order)],
        "links": [
            {"a": names[i], "b": names[j], "from": order.index(i), "to": order.index(j), "similarity": value}
            for i, j in combinations(range(len(names)), 2)
            if (value := stats.likeness[i][j]) is not None
        ],
        "families": spans,
    }
    network = _network(names, "alpha")
    curve_width = min(max(WIDTH + 70 - network.width, 200), 280)
    chart = panelled(_count_curve(stats, ["alpha"], curve_width, 220), network, columns=2, center=True)

    def paper() -> alt.ConcatChart:
        quantiles = [strengths[round(share * (len(strengths) - 1))] for share in (0.9, 0.5, 0.1)]
        alphas = sorted({stats.analysis.alpha, *(math.floor(100 * quantile) / 100 for quantile in quantiles)})
        columns = 2 if len(alphas) == 4 else len(alphas)
        networks = [_network(names, alpha).properties(title=f"α = {alpha:g}") for alpha in alphas]
        curve = _count_curve(stats, alphas, columns * network.width - 40, 130)
        return panelled(curve, panelled(*networks, columns=columns), columns=1)

    def exported() -> dict[str, list[Row]]:
        links = [{key: link[key] for key in ("a", "b", "similarity")} for link in data["links"]]
        return {"counts": data["counts"], "families": member_rows(stats), "links": links}

    caption = (
        f"Lines join subtasks whose {family_measure(stats)} is α or more, and a coloured arc is a family. "
        "80% of the families appear in the shaded range of α."
    )
    return Figure("families", "Families over α", caption, chart, data, [control], paper, exported=exported)


def _count_curve(stats: StabilityStatistics, marked: Sequence[float | str], width: int, height: int) -> alt.LayerChart:
    lowest, count = min(stats.analysis.alpha, 0), len(stats.subtasks)
    low, high = (min(max(end, lowest), 1) for end in stats.sweep.critical or (0, 0))
    counts = dataset("counts").encode(
        alt.X("alpha:Q", title="α").scale(domain=[lowest, 1]).axis(tickCount=5),
        alt.Y("families:Q").scale(domain=[0, count]).axis(tickCount=min(count, 5), format="d"),
        [alt.Tooltip("alpha:Q", title="α"), *tooltip(families="d")],
    )
    chosen = counts.transform_filter(" || ".join(f"datum.alpha == {alpha}" for alpha in marked))
    layers = [
        ONE_ROW.mark_rect(color=ORANGE, opacity=0.2).encode(alt.XDatum(low), alt.X2Datum(high)),
        counts.mark_line(interpolate="step-before"),
        chosen.mark_rule(color=INK, strokeDash=[3, 3]).encode(alt.Y2Datum(0)),
        chosen.mark_point(color=INK),
        chosen.mark_text(dx=-5, dy=-10, align="right", fontSize=12, fontWeight="bold").encode(alt.Text("families:Q")),
    ]
    return layered(*layers, width=width, height=height)


def _network(names: Sequence[str], alpha: float | str) -> alt.LayerChart:
    """The subtasks stand on a circle in the tree's order, so a family is an arc and nothing moves with α."""
    count, turn, are_level = len(names), 2 * math.pi / len(names), len(names) <= _MOST_LEVEL_LABELS
    radius = min(max(70 if count < 5 else 100, 2.1 * count), 190)
    centre_x = round(radius + 16 + min(6 * max(map(len, names)), _LABEL_LIMIT))
    centre_y = radius + 26 if are_level else centre_x

    def on_circle(chart: alt.Chart, place: str, distance: float = radius, end: str = "") -> alt.Chart:
        angle = f"{turn} * (datum.{place} + 0.5)"
        chart = chart.transform_calculate(f"x{end}", f"{centre_x} + {distance} * sin({angle})")
        chart = chart.transform_calculate(f"y{end}", f"{centre_y} - {distance} * cos({angle})")
        return chart.encode(alt.X("x:Q", scale=None), alt.Y("y:Q", scale=None))

    margin = max(0.5 - 7 / (radius * turn), 0.12)
    arcs = families_at(alpha).mark_arc(radius=radius + 7, radius2=radius - 7, cornerRadius=7, opacity=0.65)
    arcs = arcs.transform_calculate(a=f"{turn} * (datum.start + {margin})", b=f"{turn} * (datum.end - {margin})")
    arcs = arcs.encode(alt.Theta("a:Q", scale=None, stack=None), alt.Theta2("b"), alt.Color("colour:N", scale=None))
    links = dataset("links").transform_filter(f"datum.similarity >= {alpha}")
    links = links.mark_rule(color=SLATE, opacity=min(0.8, max(8 / count, 0.2)))
    links = links.encode(alt.X2("x2"), alt.Y2("y2"), tooltip("a", "b", similarity=".2f"))
    subtasks = dataset("subtasks").encode(tooltip("subtask"))
    layers = [
        arcs,
        on_circle(on_circle(links, "from"), "to", end="2"),
        on_circle(subtasks.mark_point(size=40, fill="white", stroke=INK, strokeWidth=1), "place"),
        on_circle(_network_labels(subtasks, count, radius), "place", radius + (16 if are_level else 12)),
    ]
    return layered(*layers, width=2 * centre_x, height=2 * centre_y)


def _network_labels(subtasks: alt.Chart, count: int, radius: float) -> alt.Chart:
    is_right = f"datum.place + 0.5 <= {count / 2}"
    align = f"{is_right} ? 'left' : 'right'"
    angle = f"{360 / count} * (datum.place + 0.5) + ({is_right} ? -90 : 90)"
    if count <= _MOST_LEVEL_LABELS:
        align, angle = f"datum.place + 0.5 == {count / 2} ? 'center' : {align}", "0"
    font = min(11, 2 * math.pi * (radius + 12) / count)
    labels = subtasks.mark_text(fontSize=font, limit=_LABEL_LIMIT, angle=alt.expr(angle), align=alt.expr(align))
    return labels.encode(alt.Text("subtask:N"))
