"""Section 6 of the paper: does chain-of-thought prompting make circuits more stable over five random cells?"""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

from edgewise.options.groups import TaskOptions
from edgewise.recipes.case_study import CaseStudy, StabilityRun
from edgewise.recipes.claims import gain, in_points, judge_rise, share
from edgewise.report.tables import format_interval, format_number, format_p
from edgewise.stats.results import RunPair
from edgewise.store.claims import ChainOfThoughtReproduction, Claim, StoredTable
from edgewise.store.summaries import ComparisonSummary
from edgewise.studies.compare import compare
from edgewise.tasks.prompting import STYLES
from edgewise.tasks.registry import resolve_task

CELLS = 5
PATCHINGS = {
    "clean-to-clean": "on the model's own response",
    "noisy-to-clean": "on the final answer alone, a control that the paper lacks",
}
DIRECT_RESPONSE = 16
"""The most tokens in a response that has no reasoning. Without a limit, a base model writes on and on."""
_CAVEAT = "The cells are random samples of one task, so stability here measures how little noise the scores have."


def chain_of_thought(
    study: CaseStudy, data: str | Path | None, worked: str | None, max_new_tokens: int
) -> ChainOfThoughtReproduction:
    task, runs = str(data or "sports"), {}
    # A bad file should fail now, rather than after the first runs.
    resolve_task(task, TaskOptions(random_cells=CELLS, worked=worked, prompting="chain-of-thought"))
    for patching, style in product(PATCHINGS, STYLES):
        limit = max_new_tokens if style == "chain-of-thought" else min(max_new_tokens, DIRECT_RESPONSE)
        options = {"random_cells": CELLS, "worked": worked, "prompting": style, "patching": patching}
        runs[f"{style}, {patching}"] = study.run(f"{style} {patching}", task, None, max_new_tokens=limit, **options)

    claims = [_accuracy_claim(runs["few-shot, clean-to-clean"], runs["chain-of-thought, clean-to-clean"])]
    rows, tests = [], []
    for patching in PATCHINGS:
        names = [f"{style}, {patching}" for style in reversed(STYLES)]
        comparison = ComparisonSummary.model_validate(compare({name: runs[name].run for name in names})._record)
        rows += comparison.runs
        tests += comparison.pairs
        claims.append(_stability_claim(patching, comparison))
    return ChainOfThoughtReproduction(
        **study.conclusions(claims, _CAVEAT),
        notices=[f"{name}: {notice}" for name, run in runs.items() for notice in run.summary.notices or ()],
        tables=[_table(tests)],
        runs=rows,
        pairs=tests,
    )


def _accuracy_claim(direct: StabilityRun, reasoned: StabilityRun) -> Claim:
    change, is_able = gain(direct.correct(), reasoned.correct()), direct.beats_chance() or reasoned.beats_chance()
    accuracies = " against ".join(format_interval(share(run.correct()), ".0%") for run in (reasoned, direct))
    measured = f"{accuracies}: {in_points(change)}.{'' if is_able else ' Neither is above chance.'}"
    return judge_rise(
        "Chain of thought raises accuracy over few-shot prompting.", measured, change if is_able else None
    )


def _stability_claim(patching: str, comparison: ComparisonSummary) -> Claim:
    (reasoned, direct, _), test = comparison.runs, comparison.pairs[0]
    shared = [format_interval(run.mean_shared) for run in (reasoned, direct) if run.mean_shared]
    beyond_floor = f" Beyond the floor and the noise, the likeness is {' against '.join(shared)}." if shared else ""
    return judge_rise(
        f"Chain of thought raises stability over few-shot prompting ({patching}, {PATCHINGS[patching]}).",
        f"{format_interval(reasoned.stability)} against {format_interval(direct.stability)}, under ceilings of "
        f"{format_number(reasoned.ceiling)} and {format_number(direct.ceiling)}, scoring "
        f"{reasoned.scored_tokens:.1f} and {direct.scored_tokens:.1f} tokens; t-test p "
        f"{format_p(test.t_test_p)}, block p {format_p(test.block_p)}.{beyond_floor}",
        test.shared_difference or test.difference,
        negligible=abs((direct.mean_shared or direct.stability).value or 0) / 10,
    )


def _table(tests: Sequence[RunPair]) -> StoredTable:
    return StoredTable(
        title="Tests between promptings",
        caption="The paper's t-test treats pairs of cells as independent; the block test takes its error from blocks.",
        columns=["this", "minus this", "difference in stability", "t-test p", "block p"],
        rows=[[t.a, t.b, format_interval(t.difference), format_p(t.t_test_p), format_p(t.block_p)] for t in tests],
    )
