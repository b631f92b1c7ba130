"""Scoring ordinary text beside a task, for the floor of a Fisher study."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from edgewise.engine.labelled import labelled_floor
from edgewise.engine.language import FLOOR_BLOCKS, FLOOR_PAIRS, can_spell, floor_pairs, passages_of, random_passages
from edgewise.engine.pairs import Pair
from edgewise.models.classifiers.classifier import Classifier
from edgewise.models.classifiers.readers import ImageReader
from edgewise.options.groups import ScoringOptions
from edgewise.pipeline.examples import blanked_like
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

    A toy language cannot spell the shipped text, and gets random strings. The user's own text is never replaced.
    Some edges respond to padding whatever it replaces, so beside examples such as `blanked` the floor is blanked too.
    Its scores are Fisher's whatever the method, since it has no answers. Under joint-kl, the text itself stands for a
    sampled continuation.
    """
    options = scorer.options
    if isinstance(model := scorer.model, Classifier):
        name = "shuffled inputs" if isinstance(model.reader, ImageReader) else "ordinary text"
        pairs = list(labelled_floor(model, lines, FLOOR_PAIRS, blanked is not None))
    else:
        is_text = options.floor is not None or can_spell(lines[0], model.tokenizer)
        name = "ordinary text" if is_text else "random strings"
        passages = passages_of(lines, model.tokenizer) if is_text else random_passages(model.tokenizer)
        context = model.transformer.context
        made = floor_pairs(passages, model.tokenizer, context, chat=options.chat, own_response=options.is_own_response)
        pairs = [replace(pair, prompts=()) for pair in made]  # they are no list's rows
        pairs = blanked_like(blanked, pairs, model.tokenizer) if blanked else pairs
    fisher = {} if options.has_floor else {"method": "fisher", "metric": "kl", "steps": ScoringOptions().steps}
    return SubtaskExamples.of_pairs(name, pairs, FLOOR_BLOCKS, samples=1, **fisher)


def score_floor(floor: SubtaskExamples, jobs: StoredJobs) -> SubtaskResult:
    record = SubtaskRecord(name=floor.name, pairs=floor.known_pairs())
    description = f"Scoring {record.name}, for the floor"
    return SubtaskResult.from_piece(jobs.map(description, "floor", [Work(record.pairs, partial(_score, record))])[0])


def _score(record: SubtaskRecord, scorer: Scorer, on_progress: ProgressCallback) -> Piece:
    """Under joint-kl, the text itself stands for a sampled continuation."""
    return score_pairs(scorer.with_options(samples=1), record, FLOOR_BLOCKS, on_progress).to_piece()
