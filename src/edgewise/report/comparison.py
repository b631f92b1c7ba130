"""Results side by side: runs, groups of subtasks, and a publication's claims."""

from collections.abc import Iterator, Mapping, Sequence

import altair as alt

from edgewise.findings.compare import setting_of
from edgewise.findings.similarity import p_text
from edgewise.report.figures import (
    MISSING,
    Figure,
    Table,
    choice,
    format_interval,
    format_number,
)
from edgewise.report.style import (
    SHARE,
    interval_row,
    intervals,
    panelled,
    picked_figure,
    tooltip,
)
from edgewise.stats.accuracy import wilson
from edgewise.stats.comparison import RunPair, RunRow
from edgewise.stats.estimates import LEVEL, Interval
from edgewise.stats.results import GroupTests
from edgewise.store.summaries import Behaviour, Reproduction

_STAR = f"A star marks p < {LEVEL:g}."
_TOTAL = "The total score is the sum of all nodes' absolute scores."
_FORMATS = {"stability": ".2f", "accuracy": SHARE, "total": ".3g"}


def comparison_figures(runs: Sequence[RunRow], pairs: Sequence[RunPair]) -> Iterator[Figure]:
    if any(run.stability.value is not None or run.accuracy_n or run.total for run in runs):
        yield _conditions(runs)
    if tested := [pair for pair in pairs if pair.difference.value is not None]:
        yield _tests(tested)
    if judged := [pair for pair in pairs if pair.pooled and pair.pooled.similarity.value is not None]:
        yield _between_runs(judged)


def contrasts(tests: Mapping[str, GroupTests], label_a: str, label_b: str) -> Figure:
    """A panel for each named contrast between two groups of subtasks."""
    rows = []
    for i, (group, test) in enumerate(tests.items()):
        p_values = _p_values({"blocks": test.block_p, "permutation": test.permutation_p})
        estimates = (
            (label_a, test.within_a, ""),
            (label_b, test.within_b, ""),
            ("across the two", test.across, p_values),
        )
        rows += [{"_panel": i, "group": group, **interval_row(name, mean, note=note)} for name, mean, note in estimates]
        rows[-1] |= {"block_p": test.block_p, "permutation_p": test.permutation_p}
    panels, details = [], tooltip("group", "name", block_p=".3f", permutation_p=".3f")
    for i, group in enumerate(tests):
        panel = intervals(rows, "stability" if i == len(tests) - 1 else None, ".2f", 340, details=details)
        title = alt.Title(group, limit=340, frame="group")
        panels.append(panel.transform_filter(f"datum._panel == {i}").properties(title=title))
    caption = (
        "The scores of two groups of subtasks differ if stability across them is below that within each. "
        f"Lines are 95% intervals. {_STAR}"
    )
    chart = panelled(*panels, columns=1, spacing=14)
    return Figure("contrast", "Stability within and across groups", caption, chart, {"groups": rows})


def parentheses(behaviours: Mapping[str, Behaviour]) -> Figure:
    change = [interval_row(name, behaviour.change, measure="change") for name, behaviour in behaviours.items()]
    consistency = [
        interval_row(name, behaviour.consistency, measure="consistency") for name, behaviour in behaviours.items()
    ]
    left = intervals(change, "change in accuracy", "+.0%", 280, line_at=0)
    right = intervals(consistency, "self-consistency", SHARE, 280, line_at=0.5, labels=False)
    chart = panelled(left, right.properties(data=alt.NamedData("consistency")))
    caption = "The same expressions are answered without and with parentheses. Lines are 95% intervals."
    data = {"change": change, "consistency": consistency}
    return Figure("parentheses", "What parentheses change", caption, chart, data)


def _conditions(runs: Sequence[RunRow]) -> Figure:
    data = {
        "stability": [interval_row(run.name, run.stability, measure="stability", ceiling=run.ceiling) for run in runs],
        "accuracy": [interval_row(run.name, wilson(run.accuracy, run.accuracy_n), measure="accuracy") for run in runs],
        "total": [interval_row(run.name, run.total or Interval(), measure="total score") for run in runs],
    }
    data = {name: rows for name, rows in data.items() if any(row["value"] is not None for row in rows)}
    panels: list[alt.LayerChart] = []
    for name, rows in data.items():
        panel = intervals(rows, rows[0]["measure"], _FORMATS[name], 480 // len(data), labels=not panels)
        panels.append(panel.properties(data=alt.NamedData(name)))
    caption = "Lines are 95% intervals."
    if "total" in data:
        caption += f" {_TOTAL}"
    if "stability" in data:
        caption += " An orange tick is the noise ceiling."
    return Figure("conditions", "Runs side by side", caption, panelled(*panels), data)


def _tests(pairs: Sequence[RunPair]) -> Figure:
    rows = []
    for pair in pairs:
        note = _p_values({"blocks": pair.block_p, "t-test": pair.t_test_p})
        apart = {"run": pair.a, "minus": pair.b, "block_p": pair.block_p, "t_test_p": pair.t_test_p}
        rows.append(interval_row(f"{pair.a}\nminus {pair.b}", pair.difference, note=note, **apart))
    details = tooltip("run", "minus", block_p=".3f", t_test_p=".3f")
    chart = intervals(rows, "difference in stability", "+.3f", 260, line_at=0, details=details)
    caption = (
        f"A difference is more than noise if its 95% interval excludes zero. {_STAR} The paper's t-test is the less "
        "cautious test, since it treats pairs of subtasks as independent."
    )
    return Figure("tests", "Differences in stability", caption, chart, {"pairs": rows})


def _between_runs(pairs: Sequence[RunPair]) -> Figure:
    names, rows = [f"{pair.a} and {pair.b}" for pair in pairs], []
    by_shared = all(pair.pooled and pair.pooled.shared for pair in pairs)
    for i, pair in enumerate(pairs):
        for judged in filter(None, [pair.pooled, *pair.subtasks]):
            value, ceiling = (judged.shared or Interval(), 1.0) if by_shared else (judged.similarity, judged.ceiling)
            name = "(all subtasks)" if judged is pair.pooled else judged.name
            rows.append({"pair": i, **interval_row(name, value, ceiling=ceiling, note=judged.verdict)})
    measure = "similarity"
    caption = "Two runs' scores for a subtask are alike if the 95% interval reaches the orange noise ceiling."
    if by_shared:
        measure = "likeness of scores"
        caption = "At 0 the scores are only as alike as those of any two texts, and at 1 as two samples of one task."
    chart = intervals(rows, f"{measure} between the two runs", ".2f", line_at=0)
    figure = Figure("between-runs", "The same subtask in two runs", caption, chart, {"subtasks": rows})
    return picked_figure(figure, choice("pair", "runs", names), columns=1 if len(pairs) < 3 else 2)


def _p_values(tests: Mapping[str, float | None]) -> str:
    return "\n".join(f"{name}: {p_text(p)}{' *' if p < LEVEL else ''}" for name, p in tests.items() if p is not None)


def claims_table(summary: Reproduction) -> Table:
    rows = [[claim.claim, claim.measured, claim.verdict] for claim in summary.claims]
    caption = "A publication's figures are of its own models, so a result on another model does not refute them."
    return Table("The publication's claims", caption, ["claim", "measured here", "verdict"], rows)


def settings_table(runs: Sequence[RunRow]) -> Table:
    columns = ["model", "task", "method"]
    rows = [[run.name, *(setting_of(run).get(column, MISSING) for column in columns)] for run in runs]
    return Table("What was compared", "Each run's own page has the rest of its settings.", ["run", *columns], rows)


def zeros_table(pairs: Sequence[RunPair]) -> Table:
    rows = [
        [zero, other, ", ".join(nodes)]
        for pair in pairs
        for zero, other, nodes in ((pair.b, pair.a, pair.zero_in_b), (pair.a, pair.b, pair.zero_in_a))
        if nodes
    ]
    caption = "These have a score in one run, and nothing but rounding in the other. The largest come first."
    return Table("Nodes that fell to zero", caption, ["zero in", "but not in", "nodes"], rows)


def runs_table(compared: Sequence[RunRow]) -> Table:
    rows = [
        [
            *(run.name, format_number(run.n, "g"), format_number(run.accuracy, ".0%")),
            *(format_number(run.response_tokens, ".1f"), format_number(run.scored_tokens, ".1f")),
            *(format_number(run.ceiling), format_interval(run.stability)),
        ]
        for run in compared
    ]
    caption = (
        "More examples or scored tokens mean less noise, which alone raises stability. Brackets hold 95% intervals."
    )
    columns = ["run", "n", "accuracy", "response tokens", "scored tokens", "ceiling", "stability"]
    return Table("Runs", caption, columns, rows)
