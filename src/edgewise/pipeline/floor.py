"""Scoring ordinary text beside a task, for the floor of a Fisher study."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from edgewise.engine.labelled import labelled_floor
from edgewise.engine.language import FLOOR_BLOCKS, FLOOR_PAIRS, can_spell, floor_pairs, passages_of, random_passages
from edgewise.models.classifiers.classifier import Classifier
from edgewise.models.classifiers.readers import ImageReader
from edgewise.pipeline.score import score_pairs
from edgewise.progress import ProgressCallback
from edgewise.store.folder import Piece
from edgewise.store.scores import SubtaskRecord, SubtaskResult
from edgewise.store.store import Work
from edgewise.workers.model_workers import StoredJobs
from edgewise.workers.scorer import Scorer


def draw_floor(scorer: Scorer, lines: Sequence[str], blanked: bool = False) -> SubtaskRecord:
    """The floor's pairs, as a subtask that is named after what it is made of.

    A toy language cannot spell the shipped text, and gets random strings. The user's own text is never replaced.
    `blanked` is for a classifier whose own inputs have no corrupted ones.
    """
    if isinstance(model := scorer.model, Classifier):
        name = "shuffled inputs" if isinstance(model.reader, ImageReader) else "ordinary text"
        return SubtaskRecord(name=name, pairs=list(labelled_floor(model, lines, FLOOR_PAIRS, blanked)))
    options, tokenizer = scorer.options, scorer.model.tokenizer
    is_text = options.floor is not None or can_spell(lines[0], tokenizer)
    passages = passages_of(lines, tokenizer) if is_text else random_passages(tokenizer)
    context = scorer.model.transformer.context
    pairs = floor_pairs(passages, tokenizer, context, chat=options.chat, own_response=options.is_own_response)
    name = "ordinary text" if is_text else "random strings"
    return SubtaskRecord(name=name, pairs=[replace(pair, prompts=()) for pair in pairs])  # they are no list's rows


def score_floor(record: SubtaskRecord, jobs: StoredJobs) -> SubtaskResult:
    description = f"Scoring {record.name}, for the floor"
    return SubtaskResult.from_piece(jobs.map(description, "floor", [Work(record.pairs, partial(_score, record))])[0])


def _score(record: SubtaskRecord, scorer: Scorer, on_progress: ProgressCallback) -> Piece:
    """Under joint-kl, the text itself stands for a sampled continuation."""
    return score_pairs(scorer.with_options(samples=1), record, FLOOR_BLOCKS, on_progress).to_piece()
