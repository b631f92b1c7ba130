"""What a recipe works with: its folder, the runs of `stability` that it makes, and the figures that it reads."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Any

import pandas as pd

from edgewise.pipeline.plan import plan_study
from edgewise.recipes.claims import judge, share, tally
from edgewise.report.tables import format_number
from edgewise.stats.estimates import Interval
from edgewise.store.claims import Claim
from edgewise.store.folder import Folder
from edgewise.store.keys import Key, PartOfRun
from edgewise.store.summaries import StabilitySummary
from edgewise.studies.results import Run
from edgewise.studies.stability import run_study
from edgewise.terminal import ProgressDisplay
from edgewise.text import counted

SubtaskPairs = Sequence[tuple[str, str]]


class StabilityRun:
    """A run of `stability`, with the figures that claims are judged by."""

    def __init__(self, run: Run) -> None:
        self.run, self.summary = run, StabilitySummary.model_validate(run._record)
        self.measure = "shared" if self.summary.shared else "ρ"
        ceilings = [subtask.ceiling for subtask in self.summary.subtasks if subtask.ceiling is not None]
        self.median_ceiling = median(ceilings) if ceilings else None

    def similarity(self, a: str, b: str) -> Interval:
        """Of two subtasks' scores: `shared` for Fisher scores, and otherwise ρ."""
        i, j = map(self.summary.names.index, (a, b))
        return self.summary.shared_of(i, j) or self.summary.similarity_of(i, j)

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
        out = PartOfRun(self.folder.path / name.replace(" ", "-")) if self.folder else None
        keywords = self.common | options
        model, tokenizer, progress = map(keywords.pop, ("model", "tokenizer", "progress"))
        plan = plan_study("stability", task, model, tokenizer, keywords, knockouts=tested is not None)
        self.runs.append(StabilityRun(run_study(replace(plan, tested_pairs=tested or ()), out, progress)))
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


def recipe_key(arguments: Mapping[str, Any], growing: str, sizes: Sequence[str]) -> Key:
    """A finished recipe may go on to a larger value of `growing`. Its other `sizes` are free only until it finishes."""
    fixed = {name: value for name, value in arguments.items() if name not in (growing, *sizes)}
    return Key(fixed, {growing: arguments[growing], **{f"{name} {arguments.get(name)}": 1 for name in sizes}})
