"""Scoring every subtask, a piece at a time, in this process or on workers."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from time import perf_counter
from typing import NamedTuple

import numpy as np

from edgewise.engine.pairs import SharedPair
from edgewise.errors import EdgewiseError
from edgewise.findings.circuit import example_notices, low_accuracy_notices
from edgewise.methods.exact import layers_to_run, patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.methods.scoring import BlockScores, score_blocks, score_blocks_together
from edgewise.models.tensors import Outputs
from edgewise.pipeline.pairs import ResponseCache, make_pairs, respond_together
from edgewise.pipeline.pieces import cut_subtask, joined
from edgewise.pipeline.plan import Plan
from edgewise.progress import ProgressCallback, progress_share
from edgewise.store.examples import SubtaskExamples
from edgewise.store.resume import ResumableSubtask
from edgewise.store.scores import RunScores, SubtaskRecord, SubtaskResult
from edgewise.store.summaries import GradedResponse, RunArguments, ScoringSummary, TaskRecord
from edgewise.terminal import duration
from edgewise.workers.model_workers import Job, ModelWorkers
from edgewise.workers.scorer import ModelInfo, Scorer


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
        model=plan.model_record(model),
        graph=model.graph,
        stored_subtasks=[subtask.reference() for subtask in subtasks] if is_stored else [],
        n=sum(result.blocks.n for result in results),
        seconds=sum(subtask.drawn.seconds for subtask in subtasks) + sum(result.record.seconds for result in results),
        subtask_names=[result.name for result in results],
        subtask_blocks={subtask.drawn.name: subtask.drawn.n_blocks for subtask in subtasks},
        notices=[*model.notices, *task.notes, *notices],
    )
    return RunScores(summary, results)


def score_piece(
    drawn: SubtaskExamples, whole: SubtaskExamples | None, scorer: Scorer, on_progress: ProgressCallback
) -> SubtaskResult:
    """Under mean ablation, `whole` is the subtask whose mean ablates an edge."""
    grading, scoring = _shares([drawn], on_progress)
    with scorer.keeping_prefixes() if drawn.keeps_prefixes else nullcontext():
        record = _record(scorer, drawn, respond_together(scorer, [drawn], grading)[0])
        if not record.pairs:
            return SubtaskResult(record)
        started = perf_counter()
        mean = scorer.cached("mean", whole.name, lambda: _mean_outputs(scorer, whole)) if whole else None
        result = score_pairs(scorer, record, drawn.n_blocks, scoring, mean, drawn.needs_sketches)
    return _finished(result, drawn, perf_counter() - started)


def score_pieces(
    pieces: Sequence[SubtaskExamples], scorer: Scorer, on_progress: ProgressCallback
) -> list[SubtaskResult]:
    """What `score_piece` gives for each, from batches that they fill together. They are of different subtasks."""
    grading, scoring = _shares(pieces, on_progress)
    with scorer.keeping_prefixes():
        answered = zip(pieces, respond_together(scorer, pieces, grading), strict=True)
        records = [_record(scorer, drawn, responses) for drawn, responses in answered]
        pairs = [SharedPair(**vars(pair), subtask=record.name) for record in records for pair in record.pairs]
        started, n_blocks = perf_counter(), {drawn.name: drawn.n_blocks for drawn in pieces}

        def score(experiment: Experiment, on_progress: ProgressCallback) -> dict[str, BlockScores]:
            return score_blocks_together(experiment, scorer.options, n_blocks, on_progress)

        scored = scorer.measure("", pairs, score, scoring) if pairs else {}
    seconds = (perf_counter() - started) / max(len(pairs), 1)
    return [
        _finished(_result(record, scored[record.name]), drawn, seconds * len(record.pairs))
        if record.pairs
        else SubtaskResult(record)
        for drawn, record in zip(pieces, records, strict=True)
    ]


def score_pairs(
    scorer: Scorer,
    record: SubtaskRecord,
    n_blocks: int,
    on_progress: ProgressCallback,
    mean: Outputs | None = None,
    sketches: bool = False,
) -> SubtaskResult:
    """Score the record's pairs by the run's method. The arithmetic is in `methods/`."""

    def score(experiment: Experiment, on_progress: ProgressCallback) -> SubtaskResult:
        return _result(record, score_blocks(experiment, scorer.options, record.name, n_blocks, on_progress, sketches))

    return scorer.measure(record.name, record.pairs, score, on_progress, mean)


def _shares(
    pieces: Sequence[SubtaskExamples], on_progress: ProgressCallback
) -> tuple[ProgressCallback, ProgressCallback]:
    """The progress of grading and of scoring, by their rough shares of the time."""
    grading, scoring = sum(len(each.to_grade) for each in pieces), 5 * sum(len(each.to_score) for each in pieces)
    share = grading / (grading + scoring)
    return progress_share(on_progress, share), progress_share(on_progress, 1 - share)


def _record(scorer: Scorer, drawn: SubtaskExamples, responses: ResponseCache) -> SubtaskRecord:
    graded = [
        GradedResponse(
            prompt=drawn.examples[index].clean,
            answer=drawn.examples[index].answer,
            response=response.text,
            tokens=len(response.tokens),
            extracted=response.grade.answer,
            correct=response.grade.correct,
            prefers_answer=response.prefers_answer,
        )
        for index, response in zip(drawn.to_grade, responses.at(drawn.to_grade), strict=True)
    ]
    started = perf_counter()
    pairs, left_out = make_pairs(scorer, drawn, responses)
    return SubtaskRecord(
        name=drawn.name,
        drawn=len(drawn.to_score),
        left_out=left_out,
        pairs=pairs,
        responses=graded,
        seconds=perf_counter() - started,
    )


def _result(record: SubtaskRecord, scores: BlockScores) -> SubtaskResult:
    return SubtaskResult(record, scores.blocks, scores.numbers, [scores.examples])


def _finished(result: SubtaskResult, drawn: SubtaskExamples, seconds: float) -> SubtaskResult:
    (scored,) = result.examples
    texts = [
        (drawn.examples[i].clean, str(drawn.examples[i].answer)) for i in scored.indices.tolist() if i in drawn.examples
    ]
    with_texts = replace(result, examples=[replace(scored, texts=texts)])
    return with_texts.with_record(seconds=result.record.seconds + seconds)


def _mean_outputs(scorer: Scorer, whole: SubtaskExamples) -> Outputs | None:
    return scorer.measure(whole.name, make_pairs(scorer, whole)[0], lambda experiment, _: experiment.constant)
