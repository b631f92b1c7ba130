"""Scoring every subtask, a piece at a time, in this process or on workers."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from time import perf_counter
from typing import NamedTuple

import numpy as np

from edgewise.errors import EdgewiseError
from edgewise.methods.exact import layers_to_run, patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.progress import ProgressCallback
from edgewise.runs.examples import SubtaskExamples
from edgewise.runs.model_workers import Job, ModelWorkers
from edgewise.runs.pieces import cut_subtask, joined
from edgewise.runs.progress_display import duration
from edgewise.runs.resume import ResumableSubtask
from edgewise.runs.scorer import ModelInfo, Scorer
from edgewise.runs.scores import RunScores, SubtaskResult
from edgewise.runs.summaries import RunArguments, ScoringSummary, TaskRecord
from edgewise.studies.plan import Plan
from edgewise.studies.stages.findings import example_notices, low_accuracy_notices
from edgewise.studies.stages.pairs import make_pairs
from edgewise.studies.stages.pieces import score_piece, score_pieces


def score_subtasks(
    plan: Plan, subtasks: Sequence[ResumableSubtask], workers: ModelWorkers, is_stored: bool
) -> RunScores:
    jobs, costs = {}, {}
    for group in _remaining_work(plan, subtasks, workers.model):
        key = tuple((piece.subtask, piece.number) for piece in group)
        jobs[key], costs[key] = _job(plan, group), sum(piece.cost for piece in group)

    n_left = sum(plan.sizes.values()) - sum(subtask.n_done for subtask in subtasks)
    if n_left and plan.scoring.is_exact:
        _announce_time(plan, subtasks[0].drawn, n_left, workers)
    try:
        with workers.progress.bar(f"Scoring {n_left:,} examples") as on_progress:
            for key, results in workers.run(jobs, on_progress, costs):
                for (subtask, number), result in zip(key, results, strict=True):
                    subtask.add(number, result)
    except BaseException:
        with suppress(EdgewiseError):  # the first error is the one to show
            _store(subtasks)
        raise
    _store(subtasks)
    return _collect(plan, workers.model, subtasks, is_stored)


class _Piece(NamedTuple):
    subtask: ResumableSubtask
    number: int
    """Its place among the pieces of its subtask that are still to do."""
    drawn: SubtaskExamples
    cost: float


def _remaining_work(plan: Plan, subtasks: Sequence[ResumableSubtask], model: ModelInfo) -> Iterator[list[_Piece]]:
    """The pieces of each job. They are joined as if none were done, so that a resumed run has the same batches."""
    cuts = [(subtask, cut) for subtask in subtasks for cut in cut_subtask(subtask.drawn, plan.scoring, model)]
    numbers = {subtask: count() for subtask in subtasks}
    for group in joined(cuts, lambda each: each[1][1], plan.scoring, model):
        if pieces := [_Piece(s, next(numbers[s]), *left) for s, cut in group for left in s.remaining([cut])]:
            yield pieces


def _job(plan: Plan, group: Sequence[_Piece]) -> Job[list[SubtaskResult]]:
    if len(group) > 1:
        return partial(score_pieces, [piece.drawn for piece in group])
    drawn, whole = group[0].drawn, group[0].subtask.drawn
    needs_whole = plan.scoring.ablation == "mean" and drawn.to_score != whole.to_score
    return partial(_score_alone, drawn, whole if needs_whole else None)


def _score_alone(
    drawn: SubtaskExamples, whole: SubtaskExamples | None, scorer: Scorer, on_progress: ProgressCallback
) -> list[SubtaskResult]:
    return [score_piece(drawn, whole, scorer, on_progress)]


def time_exact_patching(scorer: Scorer, drawn: SubtaskExamples) -> float:
    """The seconds that exact patching takes for each example, going by a few edges on the first few examples."""
    trial = drawn.subset(drawn.to_score[:8])
    pairs = make_pairs(scorer.with_options(examples="all"), trial)[0]
    if not pairs:
        return 0.0
    graph = scorer.model.network.graph
    edges = scorer.options.edge_numbers(graph)
    tried = np.sort(edges)[len(edges) // 2 :][:24]  # neighbours, which share a batch as they will in the run itself

    def seconds(experiment: Experiment, _: ProgressCallback) -> float:
        started = perf_counter()
        patch_exactly(experiment, tried[:0], 1)
        fixed = perf_counter() - started
        patch_exactly(experiment, tried, 1)
        per_layer = max(perf_counter() - started - 2 * fixed, 0) / layers_to_run(graph, tried).sum()
        return float(fixed + per_layer * layers_to_run(graph, edges).sum())

    return scorer.measure(drawn.name, pairs, seconds) / len(trial.to_score)


def _announce_time(plan: Plan, first: SubtaskExamples, n_left: int, workers: ModelWorkers) -> None:
    seconds = n_left * workers.call(time_exact_patching, first.subset(first.to_score[:8]))
    n_edges = len(plan.scoring.edge_numbers(workers.model.graph))
    shared = ", shared among the workers" if workers.is_remote else ""
    workers.progress.say(f"Patching {n_edges:,} edges exactly will take about {duration(seconds)}{shared}.")


def _store(subtasks: Sequence[ResumableSubtask]) -> None:
    for subtask in subtasks:
        subtask.store()


def _collect(plan: Plan, model: ModelInfo, subtasks: Sequence[ResumableSubtask], is_stored: bool) -> RunScores:
    task, results = plan.task, [subtask.result() for subtask in subtasks]
    notices = list(example_notices(results, plan.scoring))
    if not any(result.blocks.n for result in results):
        raise EdgewiseError(" ".join(["There is nothing to score.", *notices]))
    if not plan.scoring.random_weights:
        is_free_text = not (model.record.classifier or task.prompting.forced or task.prompting.reasons)
        notices += low_accuracy_notices(results, can_force=is_free_text)
    weights = ", with random weights" if plan.scoring.random_weights else ""
    summary = ScoringSummary(
        command=plan.command,
        whole_nodes=plan.scoring.scores_whole_nodes or None,
        title=f"{task.name} on {model.record.name}{weights}",
        arguments=RunArguments(**plan.arguments),
        task=TaskRecord(
            name=task.name,
            listed=any(subtask.size for subtask in task.subtasks),
            sample=plan.model.sample,
            forced=list(task.prompting.choices) if task.prompting.forced else None,
        ),
        model=model.record.model_copy(update={"own_tokenizer": plan.model.tokenizer is not None or None}),
        graph=model.graph,
        stored_subtasks=[subtask.reference() for subtask in subtasks] if is_stored else [],
        n=sum(result.blocks.n for result in results),
        seconds=sum(subtask.drawn.seconds for subtask in subtasks) + sum(result.record.seconds for result in results),
        subtask_names=[result.name for result in results],
        subtask_blocks={subtask.drawn.name: subtask.drawn.n_blocks for subtask in subtasks},
        notices=[*model.notices, *task.notes, *notices],
    )
    return RunScores(summary, results)
