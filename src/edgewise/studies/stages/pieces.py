"""The job that a worker does: grading and scoring a piece of a subtask, or the pieces of several small ones at once."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter

from edgewise.engine.pairs import SharedPair
from edgewise.methods.experiment import Experiment
from edgewise.methods.scoring import BlockScores, score_blocks, score_blocks_together
from edgewise.models.transformer import Outputs
from edgewise.progress import ProgressCallback, progress_share
from edgewise.runs.examples import SubtaskExamples
from edgewise.runs.scorer import Scorer
from edgewise.runs.scores import SubtaskRecord, SubtaskResult
from edgewise.runs.summaries import GradedResponse
from edgewise.studies.stages.pairs import ResponseCache, make_pairs, respond_together


def score_piece(
    drawn: SubtaskExamples, whole: SubtaskExamples | None, scorer: Scorer, on_progress: ProgressCallback
) -> SubtaskResult:
    """Under mean ablation, `whole` is the subtask whose mean ablates an edge."""
    grading, scoring = _shares([drawn], on_progress)
    with scorer.keeping_prefixes():
        record = _record(scorer, drawn, respond_together(scorer, [drawn], grading)[0])
        if not record.pairs:
            return SubtaskResult(record)
        started = perf_counter()
        mean = scorer.cached("mean", whole.name, lambda: _mean_outputs(scorer, whole)) if whole else None
        result = score_pairs(scorer, record, drawn.n_blocks, scoring, mean)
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
    scorer: Scorer, record: SubtaskRecord, n_blocks: int, on_progress: ProgressCallback, mean: Outputs | None = None
) -> SubtaskResult:
    """Score the record's pairs by the run's method. The arithmetic is in `methods/`."""

    def score(experiment: Experiment, on_progress: ProgressCallback) -> SubtaskResult:
        return _result(record, score_blocks(experiment, scorer.options, record.name, n_blocks, on_progress))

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
    texts = [(drawn.examples[i].clean, str(drawn.examples[i].answer)) for i in scored.indices.tolist()]
    with_texts = replace(result, examples=[replace(scored, texts=texts)])
    return with_texts.with_record(seconds=result.record.seconds + seconds)


def _mean_outputs(scorer: Scorer, whole: SubtaskExamples) -> Outputs | None:
    return scorer.measure(whole.name, make_pairs(scorer, whole)[0], lambda experiment, _: experiment.constant)
