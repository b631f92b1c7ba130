"""Scoring the subtasks of `discover` in the common pieces, each of which is stored under a digest of its examples."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add

from edgewise.circuits.blocks import ExampleScores
from edgewise.pipeline.pieces import cut_subtask
from edgewise.pipeline.score import score_piece
from edgewise.progress import ProgressCallback
from edgewise.store.examples import SubtaskExamples
from edgewise.store.folder import Piece
from edgewise.store.scores import SubtaskResult
from edgewise.store.store import Work
from edgewise.workers.model_workers import StoredJobs
from edgewise.workers.scorer import Scorer


def score(subtasks: Sequence[SubtaskExamples], jobs: StoredJobs) -> list[SubtaskResult]:
    return [_score_subtask(drawn, jobs) for drawn in subtasks]


def _score_subtask(drawn: SubtaskExamples, jobs: StoredJobs) -> SubtaskResult:
    cuts = cut_subtask(drawn, jobs.options, jobs.workers.model)
    pieces = [drawn.subset(span, span) for span, _ in cuts] if drawn.examples else [drawn]
    work = [Work(each.pairs_digest(), partial(_score_piece, each)) for each in pieces]
    return reduce(add, map(_result, jobs.map(f"Scoring {len(drawn.to_score):,} examples", "rows", work)))


def _score_piece(drawn: SubtaskExamples, scorer: Scorer, on_progress: ProgressCallback) -> Piece:
    result = score_piece(drawn, None, scorer.with_options(**drawn.changed_options), on_progress)
    return Piece(
        result.to_piece().tensors | (result.examples[0].tensors() if result.examples else {}), result.record.to_json()
    )


def _result(unit: Piece) -> SubtaskResult:
    examples = [ExampleScores.from_tensors(unit.tensors)] if "totals" in unit.tensors else []
    return replace(SubtaskResult.from_piece(unit), examples=examples)
