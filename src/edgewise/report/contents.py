"""Which figures and tables a summary gets. Needs no plotting library."""

from collections.abc import Callable, Iterable, Iterator

from edgewise.report import tables
from edgewise.report.figures import Figure
from edgewise.report.tables import Table
from edgewise.runs.folder import Json

Section = Figure | Table


def _scores(summary: Json) -> Iterator[Section]:
    from edgewise.report.charts import figures

    yield from (table for table in tables.main_tables(summary) if "claims" not in summary)
    for i, old in enumerate(figures(summary)):
        yield Figure(f"figure-{i}", old.title, old.caption, _bare(old.chart.to_dict()), {"rows": old.rows})
    yield from tables.other_tables(summary)


def _bare(chart: Json) -> Json:
    return {key: value for key, value in chart.items() if key != "datasets"}


EVIDENCE: dict[str, Callable[[Json], Iterable[Section]]] = {
    "circuit": _scores,
    "stability": _scores,
    "compare": _scores,
    "reproduce addition": _scores,
    "reproduce chain-of-thought": _scores,
}
"""For each kind of summary, what its page shows between the claims and the summary's own `tables`."""


def kind(summary: Json) -> str:
    recipe = summary.get("arguments", {}).get("recipe")
    return f"{summary['command']} {recipe}" if recipe else summary["command"]


def sections(summary: Json) -> list[Section]:
    """In the page's order."""
    evidence = EVIDENCE[kind(summary)](summary) if kind(summary) in EVIDENCE else ()
    found = [*tables.claims(summary), *evidence, *(Table(**table) for table in summary.get("tables", ()))]
    return [section for section in found if isinstance(section, Figure) or section.rows]


def closing_tables(summary: Json) -> list[Table]:
    """What a command prints before its findings."""
    if kind(summary) in ("circuit", "stability", "compare", "reproduce chain-of-thought"):
        return [*tables.claims(summary), *tables.main_tables(summary)]
    return list(tables.claims(summary))
