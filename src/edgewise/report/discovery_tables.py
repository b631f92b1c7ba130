"""The tables of `discover`."""

from collections.abc import Iterator

from edgewise.report.run_tables import accuracy_cells, accuracy_columns, pictured
from edgewise.report.tables import MISSING, Table, format_interval, format_number, format_p
from edgewise.store.discovery import DiscoverySummary


def groups_table(summary: DiscoverySummary) -> Table:
    rows = [
        [
            group.name,
            format_number(group.rows, ",d"),
            *accuracy_cells(summary.details, group),
            ", ".join(each.node for each in group.nodes) or MISSING,
        ]
        for group in summary.details
    ]
    caption = "Accuracy is over the distinct examples that have an answer."
    return Table("Groups", caption, ["group", "rows", *accuracy_columns(summary.details), "leans on"], rows)


def typical_table(summary: DiscoverySummary) -> Table:
    rows = [[group.name, prompt] for group in summary.details for prompt in group.typical]
    if all(group.images for group in summary.details):
        rows = [
            [g.name, pictured(*both)] for g in summary.details for both in zip(g.typical, g.images or (), strict=False)
        ]
        return Table(
            "Typical images", "Those whose circuits are nearest their group's centre.", ["group", "image"], rows
        )
    caption = "The examples whose circuits are nearest their group's centre. Only the end of a long prompt is shown."
    return Table("Typical prompts", caption, ["group", "prompt"], rows)


def evidence_tables(summary: DiscoverySummary) -> Iterator[Table]:
    rows = [
        [
            f"the column {each.name!r}" if each.is_column else each.name,
            format_number(each.explained, ".0%"),
            format_number(each.rand_index),
        ]
        for each in summary.explanations
    ]
    caption = (
        "Explained is how much of the error of always guessing the largest group is removed by knowing this, on "
        "held-out examples. The adjusted Rand index is 1 if its values and the groups are the same partition, and 0 by "
        "chance."
    )
    yield Table("What else explains the groups", caption, ["knowing", "explained", "adjusted Rand index"], rows)

    rows = [
        [
            "the best split in two" if summary.best_split else "{} and {}".format(*pair.groups),
            format_interval(pair.dissociation),
            "yes" if pair.distinct else "no",
            format_interval(pair.shared),
            format_p(pair.gap_p),
        ]
        for pair in ([summary.best_split] if summary.best_split else summary.separations)
    ]
    caption = "On held-out examples, with 95% intervals. The gap is one between the two groups' scores."
    if margin := summary.arguments.get("margin"):
        caption += f" Two groups are distinct if their dissociation D is surely above {margin:g}."
    yield Table("How the groups differ", caption, ["groups", "D", "distinct", "likeness", "p of the gap"], rows)

    rows = [
        [group.name, each.node, format_number(each.share, ".1%"), format_number(each.share_elsewhere, ".1%")]
        for group in summary.details
        for each in group.nodes
    ]
    caption = "A node's share of the scores of a held-out example, on average. It was chosen on the other examples."
    yield Table("The nodes that set each group apart", caption, ["group", "node", "in it", "in the others"], rows)
