"""`--dry-run`: what a study would score, and what that would cost. It refuses whatever the study would."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter

from edgewise.errors import EdgewiseError
from edgewise.findings.circuit import WHY_LEFT_OUT
from edgewise.pipeline.examples import SubtaskExamples
from edgewise.pipeline.plan import Plan
from edgewise.pipeline.preview import TokenRow, some_pairs
from edgewise.progress import ProgressDisplay
from edgewise.studies.costs import Study, Time
from edgewise.studies.stability import draw_study
from edgewise.text import counted
from edgewise.workers.pool import ModelWorkers, sharing_workers
from edgewise.workers.scorer import ModelInfo


@dataclass(frozen=True)
class Preview:
    pairs: dict[str, list[TokenRow]]
    """A few pairs, by their titles."""
    subtasks: Sequence[SubtaskExamples]
    notices: Sequence[str]
    model: ModelInfo
    n_edges: int
    time: Time
    memory: dict[str, int]
    """Bytes, by what takes them."""
    disk: int


def preview(plan: Plan) -> Preview:
    with sharing_workers() as scope:
        started = perf_counter()
        workers = ModelWorkers(scope, plan.model, plan.pool, ProgressDisplay(True))
        plan, subtasks, floor, _ = draw_study(plan, workers, ProgressDisplay(False))
        loading, model = perf_counter() - started, workers.model
        notices = [*model.notices, *plan.task.notes, *_notices(plan, subtasks)]
        usable = [drawn for drawn in subtasks if drawn.usable()]
        if not usable:
            raise EdgewiseError(" ".join(["There is nothing to score.", *notices]))
        pairs, study = dict(some_pairs(usable, workers)), Study(plan, workers, usable, floor)
        return Preview(
            pairs, subtasks, notices, model, study.n_edges, study.time(loading), study.memory(), study.disk()
        )


def _notices(plan: Plan, subtasks: Sequence[SubtaskExamples]) -> Iterator[str]:
    affected = defaultdict(list)
    for drawn in subtasks:
        for index, pair in drawn.pairs.items():
            name = f"example {index + 1} of subtask {drawn.name!r}"
            if isinstance(pair, str):
                affected[f"dropped, since {WHY_LEFT_OUT[pair]}"].append(name)
                continue
            if pair.resized:
                affected["with prompts of different lengths, which line up by the text that they share"].append(name)
            if pair.merged:
                affected["with an answer that shares a token with the end of the prompt"].append(name)
    total = counted(sum(plan.sizes.values()), "example")
    for what, names in affected.items():
        yield f"{len(names):,} of {total} {what}. The first is {names[0]}."
    if not subtasks[0].pairs:
        yield "Pairs are made of the model's responses, so what is dropped is known only once it has given them."
    elif plan.scoring.examples != "all":
        yield f"Only the model's {plan.scoring.examples} answers will be scored, which these counts do not know."
    elif not any(what.startswith("dropped") for what in affected):
        yield "No example is dropped."
