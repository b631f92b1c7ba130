"""Judging a publication's claims: the rules, the intervals of accuracies that they use, and the runs that they read.

- A claim about families at some α can fail only if the median noise ceiling is above that α.
- A claim that pairs of cells differ holds if most are different, and fails if most are alike.
- A claim of higher accuracy holds if the difference's interval is above 0, and fails if it is under 5 points.
- A model that does no better than always giving the commonest answer gets no verdict on its behaviour.
- A trained model's gap is its median over the last 500 steps, and it has reached the entropy at 0.005 or less.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Any, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from edgewise.findings.circuit import FORCED_HINT, low_accuracy_notices
from edgewise.findings.compare import low_accuracy_in, said_once
from edgewise.options.commands import StabilityOptions
from edgewise.pipeline.plan import plan_study
from edgewise.progress import ProgressDisplay
from edgewise.report.figures import format_number
from edgewise.stats.accuracy import wilson
from edgewise.stats.estimates import Interval
from edgewise.stats.results import Measure
from edgewise.store.folder import Folder
from edgewise.store.store import part_of
from edgewise.store.summaries import Claim, ClaimVerdict, StabilitySummary
from edgewise.studies.results import Run
from edgewise.studies.stability import run_study
from edgewise.text import NOTICES, beside, counted, listed

HELD, FAILED, INCONCLUSIVE = VERDICTS = get_args(ClaimVerdict)

NEGLIGIBLE = 0.05
"""An accuracy, or a difference between two, that is smaller than this is as good as none."""


class Share(Interval):
    """A proportion, or a difference between two, whose interval always exists."""

    value: float
    low: float
    high: float


def judge(claim: str, measured: str, *, holds: object = False, fails: object = False) -> Claim:
    """A claim that neither `holds` nor `fails` could not be told."""
    return Claim(claim=claim, measured=measured, verdict=HELD if holds else FAILED if fails else INCONCLUSIVE)


def judge_rise(claim: str, measured: str, change: Interval | None, negligible: float = NEGLIGIBLE) -> Claim:
    """Judges the claim that `change` is above zero, by its 95% interval."""
    if change is None or change.low is None or change.high is None:
        return judge(claim, measured)
    return judge(claim, measured, holds=change.low > 0, fails=change.high < negligible)


def lies_above(a: Interval, b: Interval) -> bool:
    """Whether both intervals exist, and all of `a` is above all of `b`."""
    return a.low is not None and b.high is not None and a.low > b.high


def tally(claims: Sequence[Claim]) -> str:
    """A page's table starts with only ten claims, so the first few that did not hold are named here."""
    verdicts = [claim.verdict for claim in claims]
    counts = f"Of {len(claims)} claims, {', '.join(f'{verdicts.count(verdict)} {verdict}' for verdict in VERDICTS)}."
    failed = [f"“{claim.claim.removesuffix('.')}”" for claim in claims if claim.verdict == FAILED]
    return f"{counts} {'These' if failed[1:] else 'This'} did not hold: {listed(failed)}." if failed else counts


def share(outcomes: Sequence[bool]) -> Share:
    """The share of true outcomes, with Wilson's 95% interval."""
    return Share(**dict(wilson(sum(outcomes) / len(outcomes), len(outcomes))))


def gain(before: Sequence[bool], after: Sequence[bool]) -> Share:
    """The rise in a share, with Newcombe's 95% interval, which is conservative for outcomes on the same examples."""
    a, b = share(before), share(after)
    value = b.value - a.value
    below, above = math.hypot(b.value - b.low, a.high - a.value), math.hypot(b.high - b.value, a.value - a.low)
    return Share(value=value, low=value - below, high=value + above)


def in_points(change: Share) -> str:
    return f"{100 * change.value:+.0f} points ({100 * change.low:+.0f} to {100 * change.high:+.0f})"


def in_every_seed(claim: str, what: str, values: np.ndarray, meets_rule: np.ndarray) -> Claim:
    """A claim about one trained model holds if every seed meets its rule, and fails if none does."""
    return judge(claim, f"{what}: {by_seed(values)}", holds=meets_rule.all(), fails=not meets_rule.any())


def falls(claim: str, what: str, early: np.ndarray, late: np.ndarray) -> Claim:
    """Judges the claim that a figure falls during training, which each seed can show by itself."""
    return in_every_seed(claim, what, np.c_[early, late], early > late)


def is_highest(claim: str, what: str, high: np.ndarray, *others: np.ndarray) -> Claim:
    """Holds if every seed of one model is above every seed of the others. One seed does not show how seeds vary."""
    has_seeds = min(map(len, (high, *others))) > 1
    return judge(
        claim,
        f"{what}: {' against '.join(map(by_seed, (high, *others)))}",
        holds=has_seeds and all(high.min() > other.max() for other in others),
        fails=has_seeds and any(high.max() < other.min() for other in others),
    )


def by_seed(values: Iterable[ArrayLike | None]) -> str:
    """Semicolons separate the seeds, and commas one seed's figures."""

    def text(value: float) -> str:
        return f"{value:.4f}" if 0 < abs(value) < 0.01 else f"{value:.3f}" if abs(value) < 0.1 else f"{value:.2f}"

    return "; ".join(", ".join(map(text, np.array(value, dtype=float).ravel())) for value in values)


SubtaskPairs = Sequence[tuple[str, str]]


class StabilityRun:
    """A run of `stability`, with the figures that claims are judged by."""

    def __init__(self, run: Run) -> None:
        self.run, self.summary = run, StabilitySummary.model_validate(run._record)
        ceilings = [subtask.ceiling for subtask in self.summary.subtasks if subtask.ceiling is not None]
        self.median_ceiling = median(ceilings) if ceilings else None

    @property
    def measure(self) -> Measure:
        return self.summary.measure

    def similarity(self, a: str, b: str) -> Interval:
        """Of two subtasks' scores: `shared` for Fisher scores, and otherwise ρ."""
        i, j = map(self.summary.names.index, (a, b))
        return self.measure.of(i, j)

    def verdict(self, a: str, b: str) -> str:
        i, j = map(self.summary.names.index, (a, b))
        return str(self.summary.verdicts[i][j])

    def dissociation(self, a: str, b: str) -> Interval:
        return next((test.dissociation for test in self.summary.knockouts or () if {*test.names} == {a, b}), Interval())

    def judge_different(self, claim: str, pairs: SubtaskPairs) -> Claim:
        """A claim that these pairs' circuits differ holds if most are different, and fails if most are alike."""
        verdicts = Counter(self.verdict(*pair) for pair in pairs)
        holds, fails = (2 * verdicts[verdict] > len(pairs) for verdict in ("different", "alike"))
        values = [value for pair in pairs if (value := self.dissociation(*pair).value) is not None]
        counts = f"Of {counted(len(pairs), 'pair')}, {verdicts['different']} different and {verdicts['alike']} alike"
        return judge(
            claim, f"{counts}; mean D {format_number(fmean(values) if values else None)}.", holds=holds, fails=fails
        )

    def correct(self, *subtasks: str) -> list[bool]:
        """Whether each response was right, in these subtasks or by default in all."""
        return list(map(bool, self._responses(subtasks)["correct"]))

    def beats_chance(self, *subtasks: str) -> bool:
        """Whether the model surely does better than always giving the commonest true answer."""
        chance = self._responses(subtasks)["answer"].value_counts(normalize=True).max()
        return share(self.correct(*subtasks)).low > chance

    def _responses(self, subtasks: Sequence[str]) -> pd.DataFrame:
        responses = self.run.responses
        return responses[responses["subtask"].isin(subtasks)] if subtasks else responses


def notices_of(runs: Mapping[str, StabilityRun]) -> list[str]:
    """Each notice once. It leads only if it does so in all the runs.

    A recipe does not take `--forced`, so that advice is left out.
    """
    of_runs = {name: [x.removesuffix(FORCED_HINT) for x in run.summary.notices or ()] for name, run in runs.items()}
    notices, placed = said_once(of_runs), {x for run in runs.values() for x in run.summary.placed or ()}
    leading = [each for each in notices if each not in placed and all(each in own for own in of_runs.values())]
    others = [each for each in notices if each not in leading]
    is_low = {name: any(low_accuracy_notices(run.run._scores.subtasks, False)) for name, run in runs.items()}
    return [*((len(runs) > 1 and low_accuracy_in(is_low)) or ()), *leading, *beside(NOTICES, *others)]


@dataclass
class CaseStudy:
    """One recipe on one model."""

    arguments: dict[str, Any]
    papers_models: Sequence[str]
    common: dict[str, Any]
    """The keywords that every run of `stability` gets, which include the model."""
    folder: Folder | None
    runs: list[StabilityRun] = field(default_factory=list)

    def run(self, name: str, task: Any, tested: SubtaskPairs | None, **options: Any) -> StabilityRun:
        """Runs `stability`, in a folder of this name within the recipe's.

        The knockouts include the pairs that are `tested`, however many subtasks there are. With None, there are none.
        """
        ProgressDisplay(self.common["progress"]).say(f"{self.arguments['recipe']}: {name}")
        out = part_of(self.folder, name.replace(" ", "-"))
        call = StabilityOptions.of(task=task, knockouts=tested is not None, **self.common | options)
        self.runs.append(
            StabilityRun(run_study(replace(plan_study(call), tested_pairs=tested or ()), out, call.progress))
        )
        return self.runs[-1]

    def conclusions(self, claims: Sequence[Claim], *findings: str) -> dict[str, Any]:
        """The fields that every recipe's summary has."""
        recipe, model, opening = self.arguments["recipe"], self.arguments["model"], [tally(claims)]
        if model not in self.papers_models:
            studied = " and ".join(self.papers_models)
            opening.append(f"The paper studied {studied}, so these results neither confirm nor refute its own.")
        return {
            "command": "reproduce",
            "title": f"The {recipe} study on {model}, by {self.arguments['method']}",
            "arguments": self.arguments,
            "model": self.runs[0].summary.model,
            "claims": claims,
            "findings": [*opening, *findings],
        }
