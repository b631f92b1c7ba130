"""The knockouts as rows: for `run.knockouts`, and for the tables of the page and the terminal."""

from collections.abc import Iterator

from edgewise.report.figures import Row
from edgewise.report.run_tables import accuracy_cells, accuracy_columns
from edgewise.report.tables import MISSING, Table, format_interval, format_number
from edgewise.stats.pair_tests import Knockout, PairTest, Side
from edgewise.stats.results import StabilityStatistics

KNOCKOUT_COLUMNS = (
    *("edges_of", "against", "control", "edges", "subtask", "n"),
    *("damage", "low", "high", "accuracy_before", "accuracy_after", "forced"),
)


def knockout_rows(test: PairTest) -> Iterator[Row]:
    """For each of the two sets: on its own subtask, on the other, and random edges on its own subtask."""
    for a, b in test.sides, test.sides[::-1]:
        whose = {"edges_of": a.subtask, "against": b.subtask}
        yield whose | {"control": False, "edges": len(a.edges)} | _effect(a, a.own)
        yield whose | {"control": False, "edges": len(a.edges)} | _effect(b, b.other)
        yield whose | {"control": True, "edges": a.random_edges} | _effect(a, a.random)


def _effect(side: Side, knockout: Knockout) -> Row:
    damage = {"damage": knockout.damage.value, "low": knockout.damage.low, "high": knockout.damage.high}
    accuracies = {"accuracy_before": side.accuracy, "accuracy_after": knockout.accuracy, "forced": bool(side.forced)}
    return {"subtask": side.subtask, "n": side.n} | damage | accuracies


def groups_table(stats: StabilityStatistics) -> Table:
    rows = [
        [row.name, format_number(row.n, ","), *accuracy_cells(stats.subtasks, row), format_number(number, "d")]
        + [format_number(verdicts.count(verdict), "d") for verdict in ("alike", "different", "too noisy")]
        for number, group in enumerate(stats.groups or (), 1)
        for row, verdicts in zip(stats.subtasks, stats.verdicts, strict=True)
        if stats.knockouts and row.name in group
    ]
    caption = "The subtasks of one group share a circuit. The last columns count each one's verdicts."
    return Table(
        "Groups",
        caption,
        ["subtask", "n", *accuracy_columns(stats.subtasks), "group", "alike", "different", "too noisy"],
        rows,
    )


def verdicts_table(stats: StabilityStatistics) -> Table:
    def kept(side: Side) -> str:
        if side.alone is None:
            return MISSING
        return f"{format_number(side.alone.other.value, '.0%')} ({format_number(side.alone.own.value, '.0%')})"

    rows = [
        [*test.names, stats.verdict_of(test), format_interval(test.dissociation), *map(kept, test.sides)]
        for test in sorted(stats.knockouts or (), key=lambda test: -(test.dissociation.value or 0))
    ]
    caption = (
        "D has its 95% interval. Where it is below the margin, each circuit was also run alone on the other subtask. "
        "The last columns say how much of the prediction it keeps, with that subtask's own circuit in brackets."
    )
    columns = ["first", "second", "verdict", "D", "second's circuit on first", "first's circuit on second"]
    return Table("The pairs that were tested", caption, columns, rows)
