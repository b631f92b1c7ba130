"""Scoring ordinary text beside a task, for the floor of a Fisher study."""

from collections.abc import Sequence
from functools import partial

from edgewise.engine.pairs import Pair
from edgewise.engine.protocol import FLOOR_BLOCKS
from edgewise.options.groups import ScoringOptions
from edgewise.pipeline.score import score_pairs
from edgewise.progress import ProgressCallback
from edgewise.store.examples import SubtaskExamples
from edgewise.store.folder import Piece
from edgewise.store.scores import SubtaskRecord, SubtaskResult
from edgewise.store.store import Work
from edgewise.workers.model_workers import StoredJobs
from edgewise.workers.scorer import Scorer


def draw_floor(scorer: Scorer, lines: Sequence[str], blanked: Pair | None = None) -> SubtaskExamples:
    """The floor's pairs, as a subtask that is named after what it is made of.

    Its scores are Fisher's whatever the method, since it has no answers. Under joint-kl, the text itself stands for a
    sampled continuation.
    """
    options, (name, pairs) = scorer.options, scorer.engine.floor_pairs(lines, blanked)
    fisher = {} if options.has_floor else {"method": "fisher", "metric": "kl", "steps": ScoringOptions().steps}
    return SubtaskExamples.of_pairs(name, pairs, FLOOR_BLOCKS, samples=1, **fisher)


def score_floor(floor: SubtaskExamples, jobs: StoredJobs) -> SubtaskResult:
    record = SubtaskRecord(name=floor.name, pairs=floor.known_pairs())
    description = f"Scoring {record.name}, for the floor"
    return SubtaskResult.from_piece(jobs.map(description, "floor", [Work(record.pairs, partial(_score, record))])[0])


def _score(record: SubtaskRecord, scorer: Scorer, on_progress: ProgressCallback) -> Piece:
    """Under joint-kl, the text itself stands for a sampled continuation."""
    return score_pairs(scorer.with_options(samples=1), record, FLOOR_BLOCKS, on_progress).to_piece()
