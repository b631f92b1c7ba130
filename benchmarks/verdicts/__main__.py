"""`python -m benchmarks.verdicts [PART ...]`: the verdicts of `stability` on real models, against an audit.

Audits and runs are kept under runs/, so a second call redoes little. It fails if a figure is past its limit.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import edgewise
from benchmarks.ground_truth.tasks import MODELS
from benchmarks.measuring import Row, seconds
from benchmarks.verdicts.audit import audit
from benchmarks.verdicts.pairs import CASES, SUBTASKS, Case
from edgewise import Subtask, Task
from edgewise.options.fields import NewIn
from edgewise.options.groups import DEFAULT
from edgewise.pipeline import knockouts
from edgewise.pipeline import score as scores
from edgewise.stats.verdicts import judge_pairs
from edgewise.workers.pool import sharing_workers

UNCOUNTED = 0.1
"""A pair whose audit lies this near the margin has no clear truth."""


def _run(model: str, subtasks: list[Subtask]) -> edgewise.Run:
    task = Task(" ".join(subtask.name for subtask in subtasks[:2]), subtasks)
    fixed = {"accuracy_n": 0, "device": "cpu", "progress": False}
    return edgewise.stability(task, MODELS[model], out=NewIn(Path("runs/verdicts")), **fixed)


def _pair(case: Case) -> edgewise.Run:
    return _run(case.model, [SUBTASKS[case.a], SUBTASKS[case.b]])


def _truth(case: Case) -> str | None:
    excess = audit(case)["value"] - DEFAULT.margin
    return None if abs(excess) < UNCOUNTED else "different" if excess > 0 else "alike"


def _tally(verdicts: dict[Case, str]) -> tuple[int, int, int]:
    """How many pairs count, how many of those are decided, and how many get the opposite of their audit."""
    counted = {case: truth for case in verdicts if (truth := _truth(case))}
    decided = [case for case in counted if verdicts[case] in ("different", "alike")]
    return len(counted), len(decided), sum(verdicts[case] != counted[case] for case in decided)


def choosing() -> Iterator[Row]:
    yield from _listed([case for case in CASES if case.is_for_choosing], "choosing half")


def reporting() -> Iterator[Row]:
    yield from _listed([case for case in CASES if not case.is_for_choosing], "reporting half")


def _listed(cases: list[Case], half: str) -> Iterator[Row]:
    print("| model | pair | kind | `shared` | audit | D | verdict |")
    verdicts = {}
    for case in sorted(cases, key=lambda case: (case.is_rewording, case.model)):
        run, truth = _pair(case), audit(case)
        figure, verdicts[case] = run._record.knockouts[0].dissociation, run.summary["verdicts"][0][1]
        print(
            f"| {case.model} | {case.a}; {case.b} | {'rewording' if case.is_rewording else 'look-alike'} "
            f"| {run.shared.iloc[0, 1]:.2f} | {truth['value']:.2f}{'' if _truth(case) else ' *'} "
            f"| {figure.value:z.2f} ± {figure.error:.2f} | {verdicts[case]} |",
            flush=True,
        )
    counted, decided, opposite = _tally(verdicts)
    yield Row(f"The {half}: pairs that count, of {len(cases)}", counted, "")
    yield Row("  decided", 100 * decided / counted, "%", least=80)
    yield Row("  given the opposite of their audit", opposite, "", 0)


def random_splits() -> Iterator[Row]:
    """Twelve samples of one subtask give 66 pairs. Each is judged by itself, with no correction to hide behind."""
    for model, name in ("SmolLM2", "add"), ("GPT-2", "past"), ("GPT-2", "IOI left"):
        samples = [replace(SUBTASKS[name], name=f"{name} {number}") for number in range(12)]
        tests = _run(model, samples)._record.knockouts
        verdicts = [judge_pairs([test], DEFAULT.margin)[0] for test in tests]
        yield Row(f"{model}, {name}: splits called different", 100 * verdicts.count("different") / len(tests), "%", 5)
        yield Row("  called alike", 100 * verdicts.count("alike") / len(tests), "%")
        yield Row("  the largest D", max(test.dissociation.value for test in tests), "")


def cost() -> Iterator[Row]:
    """Nine subtasks that are mostly different, and nine that are alike, whose circuits must also be run alone."""
    names = ("antonym", "antonym colon", "copy word", "capital", "copy country", "past", "add", "add in words")
    mixed = Task("mixed", [SUBTASKS[name] for name in (*names, "first operand")])
    for name, task in {"nine mixed subtasks": mixed, "addition": "addition"}.items():
        taken: dict[str, float] = {}
        with _timed(scores, "score", taken), _timed(knockouts, "dissociate_subtasks", taken):
            edgewise.stability(task, MODELS["SmolLM2"], device="cpu", progress=False)
        yield Row(f"SmolLM2, {name}: scoring", taken["score"], "s")
        yield Row("  the knockouts, against that", taken["dissociate_subtasks"] / taken["score"], "times", 2)


def _timed(module: object, stage: str, taken: dict[str, float]):
    run = getattr(module, stage)

    def timed(*arguments: object, **keywords: object) -> object:
        once = cache(lambda: run(*arguments, **keywords))
        taken.setdefault(stage, seconds(once))  # the floor is scored by a second call
        return once()

    return patch.object(module, stage, timed)


PARTS = {part.__name__: part for part in (choosing, reporting, random_splits, cost)}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"Unknown part {unknown.pop()}. Choose from {', '.join(PARTS)}.")
    with sharing_workers():
        rows = [row for name in sys.argv[1:] or PARTS for row in PARTS[name]()]
    print("", *rows, sep="\n")
    sys.exit(not all(row.passes for row in rows))
