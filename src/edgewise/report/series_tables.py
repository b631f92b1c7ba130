"""The tables of a series of checkpoints."""

from collections.abc import Sequence

from edgewise.report.figures import Control, choice
from edgewise.report.tables import MISSING, Table, format_interval, format_number, format_p
from edgewise.stats.changes import LARGEST_FACTOR, MARGIN, NodeChange
from edgewise.stats.series import Series
from edgewise.text import listed

_MOST_CHANGES = 40


def comparisons(series: Series) -> dict[str, Sequence[NodeChange]]:
    """The changes from the first checkpoint to the last, and then at each step between."""
    labels = [point.label for point in series.checkpoints]
    steps = {
        f"{before} to {point.label}": point.changes
        for before, point in zip(labels, series.checkpoints[1:], strict=False)
    }
    return {f"{labels[0]} to {labels[-1]}": series.overall.nodes, **steps}


def comparison_picker(series: Series) -> Control:
    """It starts at the first comparison in which any node changed."""
    changes = comparisons(series)
    return choice("comparison", "from", list(changes), next((i for i, each in enumerate(changes.values()) if each), 0))


def has_changes(series: Series) -> bool:
    return any(comparisons(series).values())


def checkpoints_table(series: Series) -> Table:
    rows = [
        [
            point.label,
            format_number(point.accuracy, ".0%"),
            format_number(point.stability.value if point.stability else None),
            *(format_number(each.value) for each in (point.likeness_to_first, point.likeness_to_last)),
            (listed(point.changed) or "none") if number and series.blocks > 1 else MISSING,
        ]
        for number, point in enumerate(series.checkpoints)
    ]
    columns = ["checkpoint", "accuracy", "stability", "likeness to first", "likeness to last", "nodes that changed"]
    return Table("Checkpoints", "The last column is since the checkpoint before, largest change first.", columns, rows)


def _share(share: float) -> str:
    """Most heads of a large model have far less than 1%."""
    return format_number(share, ".2%" if share >= 0.001 else ".4%")


def changes_table(series: Series) -> Table:
    picker, changes = comparison_picker(series), list(comparisons(series).values())

    def rows_at(comparison: float) -> list[list[str]]:
        return [
            [
                *(change.node, _share(change.before), _share(change.after)),
                *(format_interval(change.factor, ".3g"), format_p(change.p_value)),
            ]
            for change in changes[int(comparison)][:_MOST_CHANGES]
        ]

    caption = (
        f"The largest changes come first, up to {_MOST_CHANGES}. The factor is what a node's score was multiplied by "
        f"on typical examples, beyond the median node's, and stops at {LARGEST_FACTOR:,.0f} either way. Brackets hold "
        f"its 95% interval. The p-value is for a factor beyond {MARGIN:g}, and is corrected for the number of nodes."
    )
    columns = ["node", "share before", "share after", "factor", "p"]
    return Table("Nodes that changed", caption, columns, rows_at(float(picker.start)), control=picker, rows_at=rows_at)
