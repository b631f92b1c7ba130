"""The families of subtasks at every α: their colours, number and network, the t-SNE map, and their table."""

import math
from collections.abc import Sequence
from itertools import combinations, cycle, product
from typing import Any, NamedTuple

import altair as alt

from edgewise.report.figures import MISSING, ColouredNumber, Control, Figure, Row, Table, format_number, rounded, slider
from edgewise.report.style import (
    GREY,
    INK,
    ONE_ROW,
    ORANGE,
    PALETTE,
    SILVER,
    SLATE,
    WIDTH,
    dataset,
    layered,
    panelled,
    title_of,
    tooltip,
)
from edgewise.stats.results import MANY_SUBTASKS, Link, StabilityStatistics

_LABEL_LIMIT = 110
_MOST_LEVEL_LABELS = 12
"""A network of more subtasks turns their labels along its radii."""
Point = tuple[float, float]
Box = tuple[float, float, float, float]
"""A centre, half the width, and half the height."""
_HALF_LINE, _HALF_POINT = 6, 5
_ANGLES = [math.radians(degrees) for degrees in (90, 270, 0, 180, 45, 135, 315, 225, 20, 160, 340, 200)]
_SHAPES = ["circle", "square", "triangle-up", "diamond", "triangle-down"]


class ShownFamily(NamedTuple):
    members: list[int]  # the subtasks' numbers, in order
    colour: str  # grey for a subtask that stands alone
    weakest_link: Link | None


def alpha_slider(stats: StabilityStatistics) -> Control:
    return slider("alpha", "α", stats.sweep.alphas, stats.analysis.alpha)


def family_tree(stats: StabilityStatistics) -> tuple[list[int], list[Row]]:
    """An order of the subtasks that keeps every family together at every α, and each family's span of that order.

    A span is a family while α is above `joins` and at most `splits`, which is the similarity of its weakest `link`.
    When it splits, its larger part keeps its colour.
    """

    def larger_first(family: tuple[int, ...]) -> tuple[int, int]:
        return -len(family), min(family)

    joined: list[tuple[int, ...]] = [(i,) for i in range(len(stats.names))]
    joins, splits = {}, {}
    for link in stats.sweep.links:  # strongest first
        larger, smaller = sorted((joined[stats.names.index(end)] for end in (link.a, link.b)), key=larger_first)
        joins[larger] = joins[smaller] = splits[larger + smaller] = link.similarity
        joined = [larger + smaller if family in (larger, smaller) else family for family in joined]
    order = [member for family in sorted(set(joined), key=larger_first) for member in family]
    colours = dict(zip(dict.fromkeys(family[0] for family in reversed(splits)), cycle(PALETTE)))
    return order, [
        {"start": order.index(family[0]), "end": order.index(family[-1]) + 1}
        | {"joins": joins.get(family), "splits": alpha, "colour": colours[family[0]], "link": link}
        for link, (family, alpha) in enumerate(splits.items())
    ]


def families_by_alpha(stats: StabilityStatistics) -> dict[float, list[ShownFamily]]:
    """The families at each α of the slider, largest first, as the statistics number them."""
    order, spans = family_tree(stats)

    def families_at(alpha: float) -> list[ShownFamily]:
        joined = [
            ShownFamily(sorted(order[span["start"] : span["end"]]), span["colour"], stats.sweep.links[span["link"]])
            for span in spans
            if span["splits"] >= alpha and (span["joins"] is None or span["joins"] < alpha)
        ]
        alone = set(order).difference(*(family.members for family in joined))
        families = [*joined, *(ShownFamily([subtask], GREY, None) for subtask in alone)]
        return sorted(families, key=lambda family: (-len(family.members), family.members[0]))

    return {alpha: families_at(alpha) for alpha in alpha_slider(stats).values}


def member_rows(stats: StabilityStatistics) -> list[Row]:
    """Each subtask's family at each α, for a CSV file."""
    return [
        {"alpha": alpha, "family": number, "subtask": [stats.names[i] for i in family.members]}
        for alpha, families in families_by_alpha(stats).items()
        for number, family in enumerate(families, 1)
    ]


def family_lookups(stats: StabilityStatistics) -> dict[str, Any]:
    """What `family_of` reads: each subtask's family at each α."""
    by_alpha = families_by_alpha(stats)
    numbers = [{i: n for n, family in enumerate(each, 1) for i in family.members} for each in by_alpha.values()]
    return {"alphas": list(by_alpha), "family_numbers": [[each[i] for i in sorted(each)] for each in numbers]}


def family_of(subtask: str) -> str:
    """An expression for the number of a subtask's family, from one for the subtask's own number."""
    return f"family_numbers[indexof(alphas, alpha)][{subtask}]"


def families_at(alpha: float | str) -> alt.Chart:
    """The spans of `family_tree` that are families at this α."""
    is_family = f"datum.splits >= {alpha} && (datum.joins === null || datum.joins < {alpha})"
    return dataset("families").transform_filter(is_family)


def families_figure(stats: StabilityStatistics) -> Figure:
    names, (order, spans), control = stats.names, family_tree(stats), alpha_slider(stats)
    strengths, likeness = [link.similarity for link in stats.sweep.links], stats.measure.values
    are_many, places = len(names) > MANY_SUBTASKS, {subtask: place for place, subtask in enumerate(order)}
    strongest = ((names.index(link.a), names.index(link.b)) for link in stats.sweep.links)
    data: dict[str, list[Row]] = {
        "counts": [{"alpha": a, "families": len(names) - sum(s >= a for s in strengths)} for a in control.values],
        "subtasks": [{"subtask": names[i], "_number": i, "place": place} for place, i in enumerate(order)],
        "links": [
            {"a": names[i], "b": names[j], "from": places[i], "to": places[j], "similarity": value}
            for i, j in (strongest if are_many else combinations(range(len(names)), 2))
            if (value := likeness[i][j]) is not None
        ],
        "families": spans,
    }
    network = _network(names, "alpha", title_of(stats.measure.key))
    curve_width = min(max(WIDTH + 70 - network.width, 200), 280)
    chart = panelled(_count_curve(stats, ["alpha"], curve_width, 220), network, columns=2, center=True)

    def paper() -> alt.ConcatChart:
        quantiles = [strengths[round(share * (len(strengths) - 1))] for share in (0.9, 0.5, 0.1)]
        alphas = sorted({stats.analysis.alpha, *(math.floor(100 * quantile) / 100 for quantile in quantiles)})
        columns = 2 if len(alphas) == 4 else len(alphas)
        networks = [
            _network(names, alpha, title_of(stats.measure.key)).properties(title=f"α = {alpha:g}") for alpha in alphas
        ]
        key = alt.Title("Lines join subtasks at α or above, and a coloured arc is a family.", fontWeight="normal")
        curve = _count_curve(stats, alphas, columns * network.width - 40, 130)
        return panelled(curve, panelled(*networks, columns=columns), columns=1, title=key)

    def exported() -> dict[str, list[Row]]:
        links = [{key: link[key] for key in ("a", "b", "similarity")} for link in data["links"]]
        return {"counts": data["counts"], "families": member_rows(stats), "links": links}

    caption = (
        f"Lines join subtasks whose {stats.measure.name} is α or more, and a coloured arc is a family. "
        "80% of the families appear in the shaded range of α."
    )
    if are_many:
        caption += " Only the strongest lines that join each family are drawn."
    return Figure(
        *("families", "Families over α", caption, chart, data, [control], paper),
        lookups=family_lookups(stats),
        exported=exported,
        tables={"": ["subtask", "family"]},
    )


def _count_curve(stats: StabilityStatistics, marked: Sequence[float | str], width: int, height: int) -> alt.LayerChart:
    lowest, count = min(stats.analysis.alpha, 0), len(stats.subtasks)
    low, high = (min(max(end, lowest), 1) for end in stats.sweep.critical or (0, 0))
    counts = dataset("counts").encode(
        alt.X("alpha:Q", title="α", scale={"domain": [lowest, 1]}, axis={"tickCount": 5}),
        alt.Y("families:Q", scale={"domain": [0, count]}, axis={"tickCount": min(count, 5), "format": "d"}),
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


def _network(names: Sequence[str], alpha: float | str, measure: str) -> alt.LayerChart:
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
    links = links.mark_rule(color=SLATE, opacity=0.5 if count > MANY_SUBTASKS else min(0.8, max(8 / count, 0.2)))
    links = links.encode(
        alt.X2("x2"), alt.Y2("y2"), [*tooltip("a", "b"), alt.Tooltip("similarity:Q", title=measure, format=".2f")]
    )
    subtasks = dataset("subtasks").transform_calculate(family=family_of("datum._number"))
    subtasks = subtasks.encode(tooltip("subtask", "family"))
    layers = [
        arcs,
        on_circle(on_circle(links, "from"), "to", end="2"),
        on_circle(
            subtasks.mark_point(size=min(40, (radius * turn) ** 2), fill="white", stroke=INK, strokeWidth=1), "place"
        ),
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


def tsne_figure(stats: StabilityStatistics) -> Figure:
    points = {name: point for name, point in zip(stats.names, stats.tsne or (), strict=True) if point}
    height = 320 if len(points) <= 16 else 480
    (left, right), (bottom, top) = (_padded(values) for values in zip(*points.values(), strict=True))
    has_labels = len(points) <= MANY_SUBTASKS
    pixels = [(WIDTH * (x - left) / (right - left), height * (top - y) / (top - bottom)) for x, y in points.values()]
    widths = [min(5.6 * len(name), _LABEL_LIMIT) for name in points]
    offsets = _label_offsets(pixels, widths, (WIDTH, height)) if has_labels else [(0, 0)] * len(points)
    rows: list[Row] = [
        {"subtask": name, "x": rounded(x), "y": rounded(y), "_number": stats.names.index(name)}
        | {"_label_x": round(dx), "_label_y": round(dy)}
        for (name, (x, y)), (dx, dy) in zip(points.items(), offsets, strict=True)
    ]
    control, now = alpha_slider(stats), "colourings[indexof(alphas, alpha)]"
    labels, legend = alt.ExprRef(f"{now}.labels"), alt.Legend(title="family")
    colours = [alt.ExprRef(f"{now}.colours[{i}] || '{GREY}'") for i in range(len(stats.names) // 2 + 1)]
    dots = alt.Chart().transform_calculate(family=f"{now}.labels[{now}.of_subtask[datum._number]]").mark_point(size=70)
    dots = dots.encode(
        alt.Color("family:N", legend=legend, scale={"domain": labels, "range": colours}),
        alt.Shape("family:N", legend=legend, scale={"domain": labels, "range": _SHAPES}),
        tooltip("subtask", "family", x=".3~g", y=".3~g"),
    )
    text = alt.Chart().mark_text(dx=alt.expr("datum._label_x"), dy=alt.expr("datum._label_y"), limit=_LABEL_LIMIT)
    text = text.encode(alt.Text("subtask:N"), tooltip("subtask"))
    layers = [_leader_lines(), dots, text] if has_labels else [dots]
    chart = layered(*layers, width=WIDTH, height=height).encode(
        alt.X("x:Q", title="t-SNE 1", scale={"domain": [left, right]}, axis={"labels": False, "ticks": False}),
        alt.Y("y:Q", title="t-SNE 2", scale={"domain": [bottom, top]}, axis={"labels": False, "ticks": False}),
    )
    caption = "Subtasks with like scores lie close together. Long distances mean little."
    caption += "" if has_labels else " Point at one for its name."
    lookups = {"alphas": control.values, "colourings": _colourings(stats)}

    def exported() -> dict[str, list[Row]]:
        families = enumerate(families_by_alpha(stats)[stats.analysis.alpha], 1)
        numbers = {member: number for number, family in families for member in family.members}
        return {"subtasks": [row | {"alpha": control.start, "family": numbers[row["_number"]]} for row in rows]}

    return Figure(
        *("map", "Map of scores", caption, chart, {"subtasks": rows}, [control]), lookups=lookups, exported=exported
    )


def _colourings(stats: StabilityStatistics) -> list[Row]:
    """At each α, the legend's labels and colours, and which of them each subtask has."""
    colourings = []
    for families in families_by_alpha(stats).values():
        joined = [family for family in families if len(family.members) > 1]
        entries = {str(number): family.colour for number, family in enumerate(joined, 1)}
        entries |= {"alone": GREY} if len(joined) < len(families) else {}
        places = {member: place for place, family in enumerate(joined) for member in family.members}
        of_subtask = [places.get(subtask, len(joined)) for subtask in range(len(stats.names))]
        colourings.append({"labels": list(entries), "colours": list(entries.values()), "of_subtask": of_subtask})
    return colourings


def _leader_lines() -> alt.Chart:
    """From a point to 7 pixels short of its label, where that is far away."""
    far = alt.Chart().transform_filter("abs(datum._label_y) > 14 || abs(datum._label_x) > 24")
    x, y = (alt.expr(f"datum._label_{axis} * (1 - 7 / hypot(datum._label_x, datum._label_y))") for axis in "xy")
    return far.mark_rule(x2Offset=x, y2Offset=y, color=SILVER).encode(alt.X2("x"), alt.Y2("y"))


def _padded(values: Sequence[float]) -> list[float]:
    margin = (max(values) - min(values)) * 0.1 or 1
    return [min(values) - margin, max(values) + margin]


def _label_offsets(points: Sequence[Point], widths: Sequence[float], size: Point) -> list[Point]:
    """Each label's offset from its point, in pixels. Each in turn takes the nearest free spot within `size`."""
    taken: list[Box] = [(x, y, _HALF_POINT, _HALF_POINT) for x, y in points]
    offsets = []
    for (x, y), width in zip(points, widths, strict=True):
        half = width / 2 + 1
        boxes = (
            (x + (half + gap) * math.cos(angle), y - (_HALF_LINE + gap) * math.sin(angle), half, _HALF_LINE)
            for gap, angle in product(range(_HALF_POINT + 1, 200, 6), _ANGLES)
        )
        box = next((box for box in boxes if _is_free(box, taken, size)), (x, y - 12, half, _HALF_LINE))
        taken.append(box)
        offsets.append((box[0] - x, box[1] - y))
    return offsets


def _is_free(box: Box, taken: Sequence[Box], size: Point) -> bool:
    x, y, half_width, half_height = box
    is_inside = half_width <= x <= size[0] - half_width and half_height <= y <= size[1] - half_height
    return is_inside and all(abs(x - a) >= half_width + w or abs(y - b) >= half_height + h for a, b, w, h in taken)


def families_table(stats: StabilityStatistics) -> Table:
    by_alpha, own_alpha, names = families_by_alpha(stats), stats.analysis.alpha, stats.names

    def rows_at(alpha: float) -> list[list[str]]:
        return [
            [
                family_number(number, family),
                "; ".join(names[i] for i in family.members),
                f"{link.a} and {link.b}: {link.similarity:z.2f}" if (link := family.weakest_link) else MISSING,
                format_number(stats.families[number - 1].support if alpha == own_alpha else None, ".0%"),
            ]
            for number, family in enumerate(by_alpha[alpha], 1)
        ]

    caption = (
        f"A family is joined by a chain of pairs whose {stats.measure.name} is α or more. Support is the fraction of "
        "resamples that give the same family, where a resample adds as much noise as the examples show. "
        f"It is measured only at α = {own_alpha:g}, which `edgewise analyze --alpha` changes."
    )
    columns, rows = ["family", "subtasks", "weakest link", "support"], rows_at(own_alpha) if stats.sweep.links else []
    return Table("Families", caption, columns, rows, alpha_slider(stats), rows_at)


def family_number(number: int, family: ShownFamily) -> str:
    cell = ColouredNumber(number)
    cell.exact, cell.colour = {"": number}, family.colour
    return cell
