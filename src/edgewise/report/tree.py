"""The families at every α at once, as a tree."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from edgewise.report.figures import Control, slider
from edgewise.report.style import (
    GREY,
    PALETTE,
    where,
)
from edgewise.stats.plain import Json


@dataclass
class Branch:
    """Subtasks that are a family while α is above `joins` and at most `splits`."""

    members: list[int]
    splits: float = math.inf
    joins: float | None = None
    parts: Sequence["Branch"] = ()
    """What it splits into, the larger first."""
    colour: str = GREY


@dataclass(frozen=True)
class Tree:
    order: Sequence[int]
    """Of the subtasks. Every branch is a stretch of it."""
    branches: Sequence[Branch]
    """Those of two or more."""

    def spans(self) -> list[Json]:
        starts = [self.order.index(branch.members[0]) for branch in self.branches]
        return [
            {"start": start, "end": start + len(b.members), "joins": b.joins, "splits": b.splits, "colour": b.colour}
            for start, b in zip(starts, self.branches, strict=True)
        ]


def family_tree(summary: Json) -> Tree:
    """From the spanning forest's links, strongest first. When a family splits, its larger part keeps its colour."""
    branch_of = {subtask["name"]: Branch([i]) for i, subtask in enumerate(summary["subtasks"])}
    names, branches = list(branch_of), []

    def precedence(branch: Branch) -> tuple[int, int]:
        return -len(branch.members), min(branch.members)

    for link in summary["sweep"]["links"]:
        larger, smaller = sorted((branch_of[link["a"]], branch_of[link["b"]]), key=precedence)
        larger.joins = smaller.joins = link["similarity"]
        joined = Branch(larger.members + smaller.members, link["similarity"], parts=(larger, smaller))
        branch_of |= {names[member]: joined for member in joined.members}
        branches.append(joined)
    roots = sorted({branch.members[0]: branch for branch in branch_of.values()}.values(), key=precedence)
    unused = cycle(PALETTE)
    for branch in reversed(branches):
        branch.colour = next(unused) if branch.colour == GREY else branch.colour
        branch.parts[0].colour = branch.colour
    return Tree([member for root in roots for member in root.members], branches)


def alpha_control(summary: Json) -> Control:
    return slider("alpha", "α", summary["sweep"]["alphas"], summary["analysis"]["alpha"])


def at_alpha(alpha: float | str = "alpha") -> Json:
    """Keeps the `spans` that are families."""
    return where(f"datum.splits >= {alpha} && (datum.joins === null || datum.joins < {alpha})")


def family_colours(summary: Json) -> list[str]:
    """Of the run's own families, as the network shows them. A subtask that stands alone is grey."""
    names = [subtask["name"] for subtask in summary["subtasks"]]
    colours = {frozenset(names[i] for i in branch.members): branch.colour for branch in family_tree(summary).branches}
    return [colours.get(frozenset(family["members"]), GREY) for family in summary["families"]]
