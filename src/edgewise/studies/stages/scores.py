"""Scoring every subtask, a piece at a time, in this process or on workers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from edgewise.errors import EdgewiseError
from edgewise.methods.exact import layers_to_run, patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.methods.scoring import score_blocks
from edgewise.models.transformer import Outputs
from edgewise.progress import ProgressCallback, progress_share
from edgewise.runs.examples import SubtaskExamples
from edgewise.runs.model_workers import ModelWorkers
from edgewise.runs.pieces import cut_subtask
from edgewise.runs.progress_display import duration
from edgewise.runs.resume import ResumableSubtask
from edgewise.runs.scorer import ModelInfo, Scorer
from edgewise.runs.scores import RunScores, SubtaskRecord, SubtaskResult
from edgewise.runs.summaries import GradedResponse, RunArguments, ScoringSummary, TaskRecord
from edgewise.studies.plan import Plan
from edgewise.studies.stages.findings import example_notices
from edgewise.studies.stages.pairs import ResponseCache, make_pairs


def score_subtasks(
    plan: Plan, subtasks: Sequence[ResumableSubtask], workers: ModelWorkers, is_stored: bool
) -> RunScores:
    jobs, costs = {}, {}
    for subtask in subtasks:
        whole = subtask.drawn
        cuts = cut_subtask(whole, plan.scoring, workers.model)
        for number, (piece, cost) in enumerate(subtask.remaining(cuts)):
            needs_whole = plan.scoring.ablation == "mean" and piece.to_score != whole.to_score
            jobs[subtask, number] = partial(score_piece, piece, whole if needs_whole else None)
            costs[subtask, number] = cost

    n_left = sum(plan.sizes.values()) - sum(subtask.n_done for subtask in subtasks)
    if n_left and plan.scoring.is_exact:
        _announce_time(plan, subtasks[0].drawn, n_left, workers)
    try:
        with workers.progress.bar(f"Scoring {n_left:,} examples") as on_progress:
            for (subtask, number), result in workers.run(jobs, on_progress, costs):
                subtask.add(number, result)
    except BaseException:
        with suppress(EdgewiseError):  # the first error is the one to show
            _store(subtasks)
        raise
    _store(subtasks)
    return _collect(plan, workers.model, subtasks, is_stored)


def score_piece(
    drawn: SubtaskExamples, whole: SubtaskExamples | None, scorer: Scorer, on_progress: ProgressCallback
) -> SubtaskResult:
    """The job that a worker does. Under mean ablation, `whole` is the subtask whose mean ablates an edge."""
    with scorer.keeping_prefixes():
        return _grade_and_score(drawn, whole, scorer, on_progress)


def _grade_and_score(
    drawn: SubtaskExamples, whole: SubtaskExamples | None, scorer: Scorer, on_progress: ProgressCallback
) -> SubtaskResult:
    grading_share = len(drawn.to_grade) / (len(drawn.to_grade) + 5 * len(drawn.to_score))  # roughly, of the time
    responses = ResponseCache(scorer, drawn)
    replies = responses.at(drawn.to_grade, progress_share(on_progress, grading_share))
    graded = [
        GradedResponse(
            prompt=drawn.examples[index].clean,
            answer=drawn.examples[index].answer,
            response=response.text,
            tokens=len(response.tokens),
            extracted=response.grade.answer,
            correct=response.grade.correct,
        )
        for index, response in zip(drawn.to_grade, replies, strict=True)
    ]
    started = perf_counter()
    pairs, left_out = make_pairs(scorer, drawn, responses)
    record = SubtaskRecord(name=drawn.name, drawn=len(drawn.to_score), left_out=left_out, pairs=pairs, responses=graded)
    result = SubtaskResult(record)
    if pairs:
        mean = scorer.cached("mean", whole.name, lambda: _mean_outputs(scorer, whole)) if whole else None
        result = score_pairs(scorer, record, drawn.n_blocks, progress_share(on_progress, 1 - grading_share), mean)
        (scored,) = result.examples
        texts = [(drawn.examples[i].clean, str(drawn.examples[i].answer)) for i in scored.indices.tolist()]
        result = replace(result, examples=[replace(scored, texts=texts)])
    return result.with_record(seconds=perf_counter() - started)


def score_pairs(
    scorer: Scorer, record: SubtaskRecord, n_blocks: int, on_progress: ProgressCallback, mean: Outputs | None = None
) -> SubtaskResult:
    """Score the record's pairs by the run's method. The arithmetic is in `methods/`."""

    def score(experiment: Experiment, on_progress: ProgressCallback) -> SubtaskResult:
        blocks, numbers, examples = score_blocks(experiment, scorer.options, record.name, n_blocks, on_progress)
        return SubtaskResult(record, blocks, numbers, [examples])

    return scorer.measure(record.name, record.pairs, score, on_progress, mean)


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


def _mean_outputs(scorer: Scorer, whole: SubtaskExamples) -> Outputs | None:
    return scorer.measure(whole.name, make_pairs(scorer, whole)[0], lambda experiment, _: experiment.constant)


def _store(subtasks: Sequence[ResumableSubtask]) -> None:
    for subtask in subtasks:
        subtask.store()


def _collect(plan: Plan, model: ModelInfo, subtasks: Sequence[ResumableSubtask], is_stored: bool) -> RunScores:
    task, results = plan.task, [subtask.result() for subtask in subtasks]
    notices = list(example_notices(results, plan.scoring))
    if not any(result.blocks.n for result in results):
        raise EdgewiseError(" ".join(["There is nothing to score.", *notices]))
    weights = ", with random weights" if plan.scoring.random_weights else ""
    summary = ScoringSummary(
        command=plan.command,
        title=f"{task.name} on {model.record.name}{weights}",
        arguments=RunArguments(**plan.arguments),
        task=TaskRecord(
            name=task.name, listed=any(subtask.size for subtask in task.subtasks), sample=plan.model.sample
        ),
        model=model.record.model_copy(update={"own_tokenizer": plan.model.tokenizer is not None or None}),
        graph=model.graph,
        stored_subtasks=[subtask.reference() for subtask in subtasks] if is_stored else [],
        n=sum(result.blocks.n for result in results),
        seconds=sum(subtask.drawn.seconds for subtask in subtasks) + sum(result.record.seconds for result in results),
        subtask_names=[result.name for result in results],
        notices=[*model.notices, *task.notes, *notices],
    )
    return RunScores(summary, results)
