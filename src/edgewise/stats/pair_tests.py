"""What the knockouts showed of two subtasks, as summary.json stores it. dissociation.py defines the figures."""

from edgewise.records import IfPresent, Number, Record
from edgewise.stats.estimates import Estimate


class Knockout(Record):
    """What knocking out one set of edges does to one subtask."""

    damage: Estimate
    accuracy: Number


class Alone(Record):
    """How much of one subtask's prediction is kept by each subtask's top `edges`, run alone."""

    edges: int
    own: Estimate
    other: Estimate
    shortfall: Estimate  # own − other


class Side(Record):
    """One subtask of a pair, and what the knockouts did to its held-out examples."""

    subtask: str
    edges: list[str]  # those that it seems to need and the other does not, largest first
    n: int
    accuracy: Number  # before any knockout
    forced: IfPresent[bool] = None  # unlike the run's own, these accuracies are of the answer against the wrong one
    own: Knockout
    other: Knockout
    random_edges: int
    random: Knockout
    specificity: Estimate  # the damage that its edges do to it, minus that which they do to the other
    alone: IfPresent[Alone] = None  # measured only where the interval of D is below the margin


class PairTest(Record):
    sides: tuple[Side, Side]
    dissociation: Estimate
    weaker: IfPresent[Estimate] = None  # where two sets of edges were tried for each side, the D of the other two

    @property
    def names(self) -> tuple[str, str]:
        return self.sides[0].subtask, self.sides[1].subtask
