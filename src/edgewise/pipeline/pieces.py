"""Cutting a subtask into pieces of about a minute, by a rough count of its tokens, and grading and scoring each piece.

The cuts depend on no clock, so a run that is resumed adds up the same pieces as one that never stopped.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from time import perf_counter
from typing import TypeVar

import numpy as np

from edgewise.circuits.graph import is_large
from edgewise.engine.batches import chunks
from edgewise.engine.pairs import Pair
from edgewise.methods.exact import layers_to_run, patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.methods.neurons import time_patching_neurons
from edgewise.methods.scoring import BlockScores, score_blocks
from edgewise.models.tensors import Outputs
from edgewise.options.groups import ScoringOptions
from edgewise.pipeline.examples import SubtaskExamples
from edgewise.pipeline.pairs import ResponseCache, make_pairs, respond_together, response_limit
from edgewise.progress import ProgressCallback, progress_share
from edgewise.store.scores import SubtaskRecord, SubtaskResult
from edgewise.store.summaries import GradedResponse
from edgewise.workers.scorer import ModelInfo, Scorer

T = TypeVar("T")

_FULL_BATCH = 512
_MOST_JOINED = 16
_MOST_SUMS = 2**25  # of blocks and edges, which stay on the device however small a batch is made
_COST_OF_GENERATED_TOKEN = 8  # it waits for the weights, and so costs as much as several tokens in a batch


def cut_subtask(drawn: SubtaskExamples, options: ScoringOptions, model: ModelInfo) -> Iterator[tuple[range, float]]:
    """Each piece's examples, and its cost in tokens."""
    passes = options.passes(model.graph)
    costs = [_cost_of_example(drawn, index, options, passes) for index in range(len(drawn.examples))]
    least = 0 if options.is_exact else _FULL_BATCH * passes  # exact patching fills its batches with edges instead
    for piece in chunks(range(len(costs)), costs.__getitem__, tokens_per_piece(model, least)):
        yield range(piece[0], piece[-1] + 1), sum(costs[index] for index in piece)


def joined(pieces: Sequence[T], cost: Callable[[T], float], options: ScoringOptions, model: ModelInfo) -> list[list[T]]:
    """Pieces in the groups that share their batches. A small subtask fills a CPU's batch, but not a GPU's.

    Mean ablation differs by subtask, as may whether a metric function is flat. Exact patching fills batches with edges.
    """
    if not has_large_batches(model) or options.ablation == "mean" or callable(options.metric) or options.is_exact:
        return [[piece] for piece in pieces]
    budget = tokens_per_piece(model, 0) / 4  # so a subtask of several pieces is never joined with itself
    least_cost = budget * max(1 / _MOST_JOINED, options.blocks * model.graph.n_edges / _MOST_SUMS)
    return list(chunks(pieces, lambda piece: max(cost(piece), least_cost), budget))


def has_large_batches(model: ModelInfo) -> bool:
    return model.record.device.startswith("cuda")


def tokens_per_piece(model: ModelInfo, least: float) -> float:
    """Below some number of parameters, a model is no faster for being smaller. A large graph's edges count too."""
    flops_per_minute, smallest_model = (3e15, 3e8) if has_large_batches(model) else (1e13, 1e7)
    of_edges = is_large(model.graph.n_edges) * model.graph.n_edges * model.graph.d_model / 3  # in a third of the passes
    return max(flops_per_minute / 2 / max(model.n_parameters + of_edges, smallest_model), least)


def _cost_of_example(drawn: SubtaskExamples, index: int, options: ScoringOptions, passes: float) -> float:
    response_tokens = response_limit(options, drawn.prompting) or 4
    response_cost = len(drawn.examples[index].clean) / 3 + _COST_OF_GENERATED_TOKEN * response_tokens
    if index in drawn.partners and not drawn.pairs:
        return (1 + len(drawn.partners[index])) * response_cost + options.samples * passes * response_tokens
    cost = 1 + (response_cost if index in drawn.to_grade or options.examples != "all" else 0)
    cost += response_cost if index in drawn.partners else 0
    if isinstance(pair := drawn.pairs.get(index), Pair):
        cached = pair.start if options.ablation == "corrupted" else 0
        cost += options.samples * (cached + passes * (len(pair.clean) - cached))
    return cost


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
        patch_exactly(experiment, tried[:0])
        fixed = perf_counter() - started
        patch_exactly(experiment, tried)
        per_layer = max(perf_counter() - started - 2 * fixed, 0) / layers_to_run(graph, tried).sum()
        of_neurons = time_patching_neurons(experiment) if scorer.options.neurons else 0
        return float(fixed + per_layer * layers_to_run(graph, edges).sum() + of_neurons)

    return scorer.measure(pairs, seconds) / len(trial.to_score)


def score_piece(
    drawn: SubtaskExamples, whole: SubtaskExamples | None, scorer: Scorer, on_progress: ProgressCallback
) -> SubtaskResult:
    """Under mean ablation, `whole` is the subtask whose mean ablates an edge."""
    grading, scoring = _shares([drawn], on_progress)
    scorer = scorer.with_options(**drawn.changed_options) if drawn.changed_options else scorer

    def score(experiment: Experiment, on_progress: ProgressCallback) -> BlockScores:
        return score_blocks(experiment, scorer.options, on_progress, drawn.needs_sketches, drawn.keeps_every_edge)[
            drawn.name
        ]

    with scorer.keeping_prefixes() if drawn.keeps_prefixes else nullcontext():
        record = _record(scorer, drawn, respond_together(scorer, [drawn], grading)[0])
        if not record.pairs:
            return SubtaskResult(record)
        started = perf_counter()
        mean = scorer.cached("mean", whole.name, lambda: _mean_outputs(scorer, whole)) if whole else None
        result = _result(record, scorer.measure(record.pairs, score, scoring, mean))
    return _finished(result, drawn, perf_counter() - started)


def score_pieces(
    pieces: Sequence[SubtaskExamples], scorer: Scorer, on_progress: ProgressCallback
) -> list[SubtaskResult]:
    """What `score_piece` gives for each, from batches that they fill together. They are of different subtasks."""
    grading, scoring = _shares(pieces, on_progress)
    with scorer.keeping_prefixes():
        answered = zip(pieces, respond_together(scorer, pieces, grading), strict=True)
        records = [_record(scorer, drawn, responses) for drawn, responses in answered]
        pairs = [pair for record in records for pair in record.pairs]
        started = perf_counter()

        def score(experiment: Experiment, on_progress: ProgressCallback) -> dict[str, BlockScores]:
            return score_blocks(experiment, scorer.options, on_progress)

        scored = scorer.measure(pairs, score, scoring) if pairs else {}
    seconds = (perf_counter() - started) / max(len(pairs), 1)
    return [
        _finished(_result(record, scored[record.name]), drawn, seconds * len(record.pairs))
        if record.pairs
        else SubtaskResult(record)
        for drawn, record in zip(pieces, records, strict=True)
    ]


def _shares(
    pieces: Sequence[SubtaskExamples], on_progress: ProgressCallback
) -> tuple[ProgressCallback, ProgressCallback]:
    """The progress of grading and of scoring, by their rough shares of the time."""
    grading, scoring = sum(len(each.to_grade) for each in pieces), 5 * sum(len(each.to_score) for each in pieces)
    share = grading / max(grading + scoring, 1)
    return progress_share(on_progress, share), progress_share(on_progress, 1 - share)


def _record(scorer: Scorer, drawn: SubtaskExamples, responses: ResponseCache) -> SubtaskRecord:
    graded = [
        GradedResponse(
            prompt=drawn.examples[index].clean,
            answer=drawn.examples[index].answer,
            response=response.text,
            tokens=len(response.tokens),
            extracted=response.grade.answer,
            correct=response.grade.correct if drawn.examples[index].has_answer else None,
            prefers_answer=response.prefers_answer,
            cut_short=response.cut_short,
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
    record = record.model_copy(update={"neurons": scores.neurons})
    return SubtaskResult(record, scores.blocks, scores.numbers, [scores.examples])


def _finished(result: SubtaskResult, drawn: SubtaskExamples, seconds: float) -> SubtaskResult:
    (scored,) = result.examples
    texts = [
        (drawn.examples[i].clean, str(drawn.examples[i].answer)) for i in scored.indices.tolist() if i in drawn.examples
    ]
    with_texts = replace(result, examples=[replace(scored, texts=texts)])
    return with_texts.with_record(seconds=result.record.seconds + seconds)


def _mean_outputs(scorer: Scorer, whole: SubtaskExamples) -> Outputs | None:
    return scorer.measure(make_pairs(scorer, whole)[0], lambda experiment, _: experiment.constant)
