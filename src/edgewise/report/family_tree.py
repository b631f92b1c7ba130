"""The families at every α, and their colours, which every chart and table takes from here."""

from itertools import cycle
from typing import NamedTuple

from edgewise.report.colours import GREY, PALETTE
from edgewise.report.figures import Control, Row, slider
from edgewise.stats.results import Link, StabilityStatistics


class ShownFamily(NamedTuple):
    members: list[int]  # the subtasks' numbers, in order
    colour: str  # grey for a subtask that stands alone
    weakest_link: Link | None


def family_measure(stats: StabilityStatistics) -> str:
    """The name of the measure that α is a threshold on."""
    return "likeness of scores" if stats.shared else "similarity"


def alpha_slider(stats: StabilityStatistics) -> Control:
    return slider("alpha", "α", stats.sweep.alphas, stats.analysis.alpha)


def family_tree(stats: StabilityStatistics) -> tuple[list[int], list[Row]]:
    """An order of the subtasks that keeps every family together at every α, and each family's span of that order.

    A span is a family while α is above `joins` and at most `splits`, which is the similarity of its weakest `link`.
    When it splits, its larger part keeps its colour.
    """

    def larger_first(family: tuple[int, ...]) -> tuple[int, int]:
        return -len(family), min(family)

    family_of: list[tuple[int, ...]] = [(i,) for i in range(len(stats.names))]
    joins, splits = {}, {}
    for link in stats.sweep.links:  # strongest first
        larger, smaller = sorted((family_of[stats.names.index(end)] for end in (link.a, link.b)), key=larger_first)
        joins[larger] = joins[smaller] = splits[larger + smaller] = link.similarity
        family_of = [larger + smaller if family in (larger, smaller) else family for family in family_of]
    order = [member for family in sorted(set(family_of), key=larger_first) for member in family]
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
