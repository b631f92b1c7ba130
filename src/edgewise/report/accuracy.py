"""Charts of accuracy: by subtask, against the similarity of scores, and its decay within families."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

import altair as alt
import numpy as np

from edgewise.report.comparison import SHARE, interval_row, intervals
from edgewise.report.family_tree import families_by_alpha
from edgewise.report.figures import Figure, Row, rounded
from edgewise.report.grids import Categories, Grid
from edgewise.report.style import BLUE, GREY, ORANGE, SILVER, WIDTH, dataset, layered, tooltip
from edgewise.stats.accuracy import wilson
from edgewise.stats.findings import p_text
from edgewise.stats.results import FamilyFit, Mantel, StabilityStatistics, SubtaskRow

_VERDICT_COLOURS = {"different": ORANGE, "alike": BLUE, "too noisy": GREY, "untested": SILVER}
_MEANING = "the share of a subtask's greedy responses that give the right answer"


def accuracy_figures(stats: StabilityStatistics) -> Iterator[Figure]:
    if graded := [subtask for subtask in stats.subtasks if subtask.accuracy is not None]:
        yield _grid(graded) or _list(graded)
    if stats.mantel.accuracy:
        yield _against_similarity(stats, stats.mantel.accuracy)
    if stats.fits:
        yield _decay(stats, stats.fits)


def _grid(subtasks: Sequence[SubtaskRow]) -> Figure | None:
    """None unless two labels give each subtask a cell of its own, and at least half of the cells are filled."""
    labels = list(subtasks[0].labels)
    cells = [tuple(subtask.labels.get(label) for label in labels) for subtask in subtasks]
    size = math.prod(len(set(values)) for values in zip(*cells, strict=True))
    if len(labels) != 2 or len(set(cells)) < len(cells) or any(None in cell for cell in cells) or size > 2 * len(cells):
        return None
    rows: list[Row] = [
        {"subtask": s.name, "row": row, "column": column, "accuracy": s.accuracy, "examples": s.accuracy_n}
        for s, (row, column) in zip(subtasks, cells, strict=True)
    ]

    def axis(field: str, title: str) -> Categories:
        values = list(dict.fromkeys(row[field] for row in rows))
        return Categories(field, title, values if any(isinstance(value, str) for value in values) else sorted(values))

    details = tooltip("subtask", accuracy=SHARE, examples=",d")
    chart = Grid(axis("column", labels[1]), axis("row", labels[0]), details, 420).heat_map("accuracy", SHARE)
    plain = [{"subtask": s.name, "accuracy": s.accuracy, "examples": s.accuracy_n} for s in subtasks]
    caption = f"A cell is {_MEANING}."
    return Figure("accuracy", "Accuracy", caption, chart, {"subtasks": rows}, exported=lambda: {"subtasks": plain})


def _list(subtasks: Sequence[SubtaskRow]) -> Figure:
    rows = [interval_row(s.name, wilson(s.accuracy, s.distinct_responses or s.accuracy_n)) for s in subtasks]
    caption = f"A dot is {_MEANING}, with its 95% interval."
    return Figure("accuracy", "Accuracy", caption, intervals(rows, "accuracy", SHARE), {"subtasks": rows})


def _against_similarity(stats: StabilityStatistics, test: Mantel) -> Figure:
    rows = [
        {"a": a.name, "b": b.name, "similarity": rounded(stats.similarity[i][j]), "verdict": stats.verdicts[i][j]}
        | {"gap": rounded(abs(a.accuracy - b.accuracy))}
        for (i, a), (j, b) in combinations(enumerate(stats.subtasks), 2)
        if stats.similarity[i][j] is not None and a.accuracy is not None and b.accuracy is not None
    ]
    verdicts = [verdict for verdict in _VERDICT_COLOURS if any(row["verdict"] == verdict for row in rows)]
    title = alt.Title(f"Mantel r = {test.r:z.2f}, {p_text(test.p_value)}", fontWeight="normal")
    size, opacity = (45, 0.8) if len(rows) < 200 else (18, 0.55)
    points = alt.Chart(width=WIDTH - 80, height=280, title=title).mark_point(size=size, opacity=opacity)
    chart = points.encode(
        alt.X("similarity:Q", title="similarity of scores").scale(zero=False, padding=10).axis(tickCount=6),
        alt.Y("gap:Q", title="gap in accuracy").scale(padding=8, nice=False).axis(format=SHARE, tickCount=5),
        alt.Color("verdict:N", title="circuits").scale(domain=verdicts, range=[_VERDICT_COLOURS[v] for v in verdicts]),
        alt.Shape("verdict:N", title="circuits").scale(domain=verdicts),
        tooltip("a", "b", "verdict", similarity=".2f", gap=SHARE),
    )
    caption = "A dot is a pair of subtasks. If similar scores go with similar accuracy, the dots fall toward the right."
    return Figure("accuracy-gap", "Similarity against the gap in accuracy", caption, chart, {"pairs": rows})


def _decay(stats: StabilityStatistics, families: Sequence[FamilyFit]) -> Figure:
    colours = [family.colour for family in families_by_alpha(stats)[stats.analysis.alpha]]
    points, curves = [], list[Row]()
    for family in families:
        fit, xs = family.fit, np.linspace(min(family.x), max(family.x), 40)
        label = f"{family.family + 1}: a = {fit.a:.2g}, R² = {fit.r2:.2f}"
        members = zip(family.members, family.x, family.y, strict=True)
        points += [{"family": label, "subtask": name, "x": x, "accuracy": y} for name, x, y in members]
        curves += [{"family": label, "x": list(map(rounded, xs)), "accuracy": list(map(rounded, fit.predict(xs)))}]
    labels = [curve["family"] for curve in curves]
    x_title = "; ".join(dict.fromkeys(family.x_label for family in families))
    lines = dataset("fits").transform_flatten(["x", "accuracy"]).mark_line(clip=True)
    lines = lines.encode([*tooltip("family", x=".3~g"), alt.Tooltip("accuracy:Q", title="fit", format=SHARE)])
    shape = alt.Shape("family:N").scale(domain=labels)
    dots = alt.Chart().mark_point(opacity=0.8).encode(shape, tooltip("subtask", "family", x=".3~g", accuracy=SHARE))
    chart = layered(lines, dots, width=WIDTH - 120, height=280).encode(
        alt.X("x:Q").scale(zero=False, padding=10, nice=False).axis(title=x_title, tickMinStep=1),
        alt.Y("accuracy:Q").scale(domain=[0, 1]).axis(format=SHARE, tickCount=5),
        alt.Color("family:N").scale(domain=labels, range=[colours[f.family] for f in families]),
    )
    caption = (
        f"A line is the fit of b − c · 0.95^(a·x) to one family at α = {stats.analysis.alpha:g}, wherever the slider "
        "stands. Three parameters can fit a few points by chance."
    )
    return Figure("decay", "Decay of accuracy", caption, chart, {"subtasks": points, "fits": curves})
