"""A discovery from end to end: rows, scores, groups, their circuits, and the report."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.engine.pairs import Pair
from edgewise.findings.discover import discovery_findings, discovery_notices
from edgewise.models.loading.folders import short_name
from edgewise.pipeline.examples import check_token_ids
from edgewise.stats.groups import (
    Sample,
    Separation,
    cut_in_two,
    find_groups,
    hold_out,
    largest_first,
    placed_by_knockouts,
)
from edgewise.store.discovery import DiscoverySummary
from edgewise.store.keys import Key, Out
from edgewise.store.store import open_store
from edgewise.studies.discovery.grouping import Grouping
from edgewise.studies.discovery.knockouts import GroupKnockouts
from edgewise.studies.discovery.plan import DiscoveryPlan, require_enough
from edgewise.studies.discovery.rows import DistinctRows, draw_rows, write_rows
from edgewise.studies.discovery.scoring import Question, score_floor, score_rows, tokenise
from edgewise.studies.discovery.transfer import measure_transfer
from edgewise.studies.results import Result, publish
from edgewise.tasks.examples import TokenId
from edgewise.tasks.task import Task
from edgewise.terminal import ProgressDisplay
from edgewise.workers.model_workers import ModelWorkers, StoredJobs, sharing_workers
from edgewise.workers.scorer import ModelInfo


def run_discovery(plan: DiscoveryPlan, out: Out | None, progress: ProgressDisplay) -> Result:
    with sharing_workers() as scope:
        workers = ModelWorkers(scope, plan.model, plan.cluster, progress)
        rows, questions = prepare_rows(plan, workers)
        key = Key(
            plan.identity(workers.model),
            {"the number of rows": len(rows.used), "the rows": [row.example for row in rows.used]},
        )
        with open_store(
            out, f"discover {rows.prompts.name} {short_name(workers.model.record.name)}", key, progress.say
        ) as store:
            jobs, folder = StoredJobs(workers, store), store.folder
            grouping, knockouts = score_and_group(plan, rows, questions, jobs)
            summary = _summarise(plan, grouping, workers.model)
            if grouping.count > 1:
                transfer = measure_transfer(knockouts.halves(grouping.groups), plan.options.top, jobs)
                summary = summary.model_copy(update={"transfer": transfer})
            answers = [outcome.answer for outcome in grouping.outcomes]
            rows_file = write_rows(folder, rows, summary.groups, answers) if folder else None
            summary = summary.model_copy(update={"rows_file": rows_file, "findings": list(discovery_findings(summary))})
            path = publish(summary, folder)
    return Result(summary, path)


def prepare_rows(plan: DiscoveryPlan, workers: ModelWorkers) -> tuple[DistinctRows, list[Question]]:
    if isinstance(plan.source, Task):
        is_built_in = plan.arguments["task"] is not None
        rows = DistinctRows(workers.call(draw_rows, plan.source, plan.options.n, is_built_in), None)
    else:
        rows = DistinctRows(plan.source, plan.options.n)
    questions = workers.call(tokenise, rows.rows, rows.prompts.prompting)
    if with_ids := [question.example for question in questions if isinstance(question.example.answer, TokenId)]:
        notes = [*rows.prompts.notes, *workers.call(check_token_ids, with_ids)]
        rows = replace(rows, prompts=replace(rows.prompts, notes=notes))
    require_enough(len(set(_units(rows, questions))), plan.options, "are independent and can be scored")
    return rows, questions


def _units(rows: DistinctRows, questions: Sequence[Question]) -> Indices:
    """Those of the examples that give a pair."""
    return rows.units()[0][[isinstance(question.pair, Pair) for question in questions]]


def score_and_group(
    plan: DiscoveryPlan, rows: DistinctRows, questions: Sequence[Question], jobs: StoredJobs
) -> tuple[Grouping, GroupKnockouts]:
    floor, units = score_floor(plan.ordinary_text, questions, jobs), _units(rows, questions)
    outcomes, scores = score_rows(questions, rows.prompts.prompting, jobs)
    assert scores.sketches is not None
    sample = Sample(scores.sketches.astype(np.float32), units, hold_out(units, plan.scoring.seed), floor)
    pairs, is_forced = [outcome.pair for outcome in outcomes if outcome.pair], rows.prompts.prompting.forced
    if rows.units()[1] and not isinstance(plan.source, Task):  # a task's draws are independent even if they repeat
        linked = (prompts for prompts, outcome in zip(rows.links, outcomes, strict=True) if outcome.pair)
        pairs = [replace(pair, prompts=prompts) for pair, prompts in zip(pairs, linked, strict=True)]
    scored = [outcome for outcome in outcomes if outcome.pair]
    knockouts = GroupKnockouts(
        pairs, sample, plan.options, jobs, not rows.holds_out_corrupted, not rows.are_paired, is_forced, scored
    )
    groups, separations = tested_groups(knockouts, plan.scoring.seed)
    return Grouping(rows, outcomes, sample, scores.totals, groups, separations), knockouts


def tested_groups(knockouts: GroupKnockouts, seed: int) -> tuple[Indices, list[Separation]]:
    sample = knockouts.sample
    found = find_groups(sample, seed, knockouts.separations, knockouts.options.groups)
    if found.max() == 1:
        halves = cut_in_two(sample, found == 1, seed)
        return found, knockouts.separations(halves) if halves.max() == 2 and not knockouts.options.groups else []
    placed = placed_by_knockouts(sample, found, knockouts.separations(found), knockouts.needs_first)
    groups, numbers = largest_first(placed), np.zeros(found.max() + 1, np.int64)
    numbers[placed] = groups
    return groups, knockouts.separations(numbers[found])


def _summarise(plan: DiscoveryPlan, grouping: Grouping, model: ModelInfo) -> DiscoverySummary:
    sample, rows, seed = grouping.sample, grouping.distinct, plan.scoring.seed
    notices = [*model.notices, *rows.prompts.notes, *discovery_notices(grouping)]
    if plan.options.groups and grouping.count < plan.options.groups:
        notices.append(f"The examples have too few distinct circuits to fill {plan.options.groups} groups.")
    return DiscoverySummary(
        command="discover",
        whole_nodes=plan.scoring.scores_whole_nodes or None,
        title=f"Groups in {rows.prompts.name}, on {model.record.name}",
        arguments=plan.arguments,
        model=model.record.model_copy(update={"own_tokenizer": plan.model.tokenizer is not None or None}),
        graph=model.graph,
        groups=grouping.of_rows,
        n=len(grouping.groups),
        n_groups=grouping.count,
        held_out_units=len(set(sample.clusters[sample.held_out])),
        corruption="given" if rows.are_paired else "blanked",
        details=list(grouping.details(model.graph)),
        separations=list(grouping.separations) if grouping.count > 1 else [],
        best_split=next(iter(grouping.separations), None) if grouping.count == 1 else None,
        explanations=grouping.explanations(seed),
        map=grouping.map(seed),
        extent=rows.extent(),
        notices=notices,
    )
