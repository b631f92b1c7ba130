"""Scoring each row by itself, in pieces that are stored under a digest of their text.

A row that has no corrupted prompt is *blanked*: its tokens are replaced with padding, but for those that every row
starts or ends with. Another row would not do, since the scores would then depend on what kind of row that was.
Some edges respond to padding whatever it replaces, so the ordinary text of the floor is then blanked too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from edgewise.circuits.blocks import ExampleScores
from edgewise.engine.labelled import best_labelled_pair
from edgewise.engine.language import Response, prefers_answers, respond, tokens_to_complete
from edgewise.engine.pairs import UNKNOWN_CLASS, Dropped, Pair, noisy_to_clean
from edgewise.errors import EdgewiseError
from edgewise.methods.experiment import Experiment
from edgewise.methods.scoring import score_examples
from edgewise.models.classifiers.classifier import Classifier
from edgewise.models.classifiers.readers import thumbnail
from edgewise.models.devices import within_memory
from edgewise.models.tokenizer import Tokenizer, Tokens, common_length
from edgewise.options.groups import ScoringOptions
from edgewise.pipeline.examples import _in_chat
from edgewise.pipeline.floor import draw_floor
from edgewise.pipeline.pieces import response_limit, tokens_per_piece
from edgewise.progress import ProgressCallback, progress_share
from edgewise.records import IfPresent, Record
from edgewise.stats.groups import Vectors
from edgewise.store.folder import Piece
from edgewise.store.store import Work
from edgewise.tasks.examples import Example, TokenId
from edgewise.tasks.files.read import PromptRow
from edgewise.tasks.prompting import Prompting
from edgewise.workers.model_workers import StoredJobs
from edgewise.workers.scorer import Scorer

SUBTASK = "all"
"""The name that the probes' seeds are made from."""
_OWN_ANSWER_TOKENS = 3
_LARGEST_PIECE = 512  # examples


@dataclass(frozen=True)
class Question:
    """A row as the model reads it."""

    example: Example
    has_answer: bool
    location: str
    pair: Pair | Dropped
    """Without an answer, it ends at the prompt for now."""
    is_completed: bool = False
    """Whether its response starts by completing the prompt's last token."""


class ScoredRow(Record):
    pair: Pair | None
    left_out: str | None
    answer: str
    """The row's, or else the model's own."""
    first_token: str
    """That of the answer, passing over any that is only a space."""
    correct: bool | None
    image: IfPresent[str] = None
    prefers_answer: IfPresent[bool] = None
    """Whether the answer is likelier than the row's wrong answer."""


def tokenise(scorer: Scorer, rows: Sequence[PromptRow], prompting: Prompting) -> list[Question]:
    """Every row is tokenised before any is scored, so that a fault in the last one costs no work."""
    if isinstance(scorer.model, Classifier):
        return [_labelled_question(scorer.model, row, scorer.options) for row in rows]
    options, tokenizer, questions = scorer.options, scorer.model.tokenizer, []
    for row in rows:
        try:
            example = _in_chat(row.example, tokenizer, prompting) if options.chat else row.example
            example = replace(example, corrupted=row.example.corrupted and example.corrupted)
            pair = _pair(example if row.has_answer else _ending_at_prompt(example), tokenizer, options)
            if isinstance(pair, Pair):
                scorer.model.transformer.require_room(pair.longest)
        except EdgewiseError as error:
            raise EdgewiseError(f"{row.location}: {error}") from None
        is_completed = row.has_answer and bool(tokens_to_complete(example, prompting, tokenizer))
        questions.append(Question(example, row.has_answer, row.location, pair, is_completed))
    return questions if rows[0].example.corrupted else list(_blanked(questions, tokenizer))


def _labelled_question(model: Classifier, row: PromptRow, options: ScoringOptions) -> Question:
    try:
        pair = best_labelled_pair(model, 0, [row.example], options.metric_name, options.unequal, False)[1]
    except EdgewiseError as error:
        raise EdgewiseError(f"{row.location}: {error}") from None
    return Question(row.example, row.has_answer, row.location, pair)


def _ending_at_prompt(example: Example) -> Example:
    """An answer that is a token's id adds nothing to the prompts' tokens."""
    corrupted = example.corrupted and example.corrupted.rstrip(" ")
    return Example(example.clean.rstrip(" "), TokenId.of(0), corrupted=corrupted)


def _pair(example: Example, tokenizer: Tokenizer, options: ScoringOptions) -> Pair | Dropped:
    """With no corrupted prompt, the two inputs are the same until they are blanked."""
    if example.corrupted is not None:
        return noisy_to_clean(0, example, tokenizer, options.metric_name, options.unequal)
    if isinstance(example.answer, TokenId):
        prompt, answer = tokenizer.encode(example.clean), Tokens([example.answer.number])
    else:
        prompt, answer = tokenizer.split(example.clean, example.answer)
    if not prompt or not answer or answer[0] >= tokenizer.vocab:
        raise EdgewiseError(f"The model has no tokens for the prompt, or none of its own for {example.answer!r}.")
    return Pair(0, prompt + answer[:-1], prompt + answer[:-1], answer)


def _blanked(questions: Sequence[Question], tokenizer: Tokenizer) -> Iterator[Question]:
    pairs = [question.pair for question in questions if isinstance(question.pair, Pair)]
    prompts = [pair.prompt_tokens[0] for pair in pairs]
    most = max(min(map(len, prompts)) - 1, tokenizer.bos is not None)  # so that the shortest still has a blank
    start = min(common_length(*prompts), most)
    end = min(common_length(*(prompt[::-1] for prompt in prompts)), most - start)
    for question, pair in zip(questions, pairs, strict=True):
        blanked = _with_blanks(pair, start, end, tokenizer)
        yield replace(question, pair="identical" if blanked.corrupted == pair.clean else blanked)


def _with_blanks(pair: Pair, kept_at_start: int, kept_at_end: int, tokenizer: Tokenizer) -> Pair:
    stop = max(pair.prompt_length - kept_at_end, kept_at_start)
    padding = (tokenizer.pad,) * (stop - kept_at_start)
    return replace(pair, corrupted=pair.clean[:kept_at_start] + padding + pair.clean[stop:])


def score_rows(
    questions: Sequence[Question], prompting: Prompting, jobs: StoredJobs
) -> tuple[list[ScoredRow], ExampleScores]:
    """What became of each question, and the scores of those that gave a pair."""
    work = [
        Work(
            [prompting, [[q.example, q.has_answer, q.pair, q.is_completed] for q in piece]],
            partial(_score_piece, piece, prompting),
            cost,
        )
        for piece, cost in _cut(questions, jobs)
    ]
    stored = jobs.map(f"Scoring {len(questions):,} examples", "rows", work)
    rows = [ScoredRow.model_validate(row) for unit in stored for row in unit.record["rows"]]
    parts = [ExampleScores.from_tensors(unit.tensors) for unit in stored if unit.tensors]
    if not prompting.forced and any(question.example.wrong_answer for question in questions):
        compared = zip(rows, _compare_answers(questions, jobs), strict=True)
        rows = [row.model_copy(update={"prefers_answer": prefers}) for row, prefers in compared]
    return rows, ExampleScores.joined(parts)


def _compare_answers(questions: Sequence[Question], jobs: StoredJobs) -> list[bool | None]:
    parts = [[question.example for question in piece] for piece, _ in _cut(questions, jobs)]
    work = [Work(part, partial(_compare_piece, part)) for part in parts]
    done = jobs.map("Setting each answer against the wrong one", "forced", work)
    return [prefers for piece in done for prefers in piece.record["prefers"]]


def _compare_piece(examples: Sequence[Example], scorer: Scorer, on_progress: ProgressCallback) -> Piece:
    def compare(some: Sequence[Example], _: ProgressCallback) -> list[bool | None]:
        return prefers_answers(scorer.model, some, scorer.batch_tokens)

    prefers = within_memory(scorer, compare, examples, lambda each: len(each.clean), lambda _: "A row", on_progress)
    return Piece({}, {"prefers": prefers})


def _cut(questions: Sequence[Question], jobs: StoredJobs) -> Iterator[tuple[Sequence[Question], float]]:
    """Pieces are filled from the front, so that rows that are appended leave all but the last as they were."""
    model = jobs.workers.model
    passes, first, cost = jobs.options.passes(model.graph), 0, 0.0
    for end, question in enumerate(questions, 1):
        pair = question.pair
        cost += len(pair.clean) + passes * (len(pair.clean) - pair.start) if isinstance(pair, Pair) else 1
        if end in (len(questions), first + _LARGEST_PIECE) or cost >= tokens_per_piece(model, 0):
            yield questions[first:end], cost
            first, cost = end, 0.0


def _score_piece(
    questions: Sequence[Question], prompting: Prompting, scorer: Scorer, on_progress: ProgressCallback
) -> Piece:
    responses = _responses(scorer, questions, prompting, progress_share(on_progress, 0.2))
    answered, model = zip(questions, responses, strict=True), scorer.model
    rows = [
        _classified_row(*each) if isinstance(model, Classifier) else _scored_row(*each, model.tokenizer)
        for each in answered
    ]
    record = {"rows": [row.to_json() for row in rows]}
    pairs = [replace(row.pair, index=index) for index, row in enumerate(rows) if row.pair]
    return Piece(_scores(scorer, pairs, progress_share(on_progress, 0.8)).tensors() if pairs else {}, record)


def _scores(scorer: Scorer, pairs: Sequence[Pair], on_progress: ProgressCallback) -> ExampleScores:
    def score(experiment: Experiment, on_progress: ProgressCallback) -> ExampleScores:
        return score_examples(experiment, scorer.options, SUBTASK, on_progress)

    return scorer.measure(SUBTASK, pairs, score, on_progress)


def _responses(
    scorer: Scorer, questions: Sequence[Question], prompting: Prompting, on_progress: ProgressCallback
) -> list[Response]:
    def answer(some: Sequence[Question], on_progress: ProgressCallback) -> list[Response]:
        options, found = scorer.options, dict[Question, Response]()
        ways = {True: (prompting, response_limit(options, prompting)), False: (Prompting(), _OWN_ANSWER_TOKENS)}
        for has_answer, (asking, limit) in ways.items():
            asked = [question for question in some if question.has_answer == has_answer]
            examples = [each.example if has_answer else _ending_at_prompt(each.example) for each in asked]
            step = progress_share(on_progress, len(asked) / len(some))
            replies = respond(scorer.model, examples, asking, options.chat, limit, scorer.batch_tokens, step)
            found.update(zip(asked, replies, strict=True))
        return [found[question] for question in some]

    def length(question: Question) -> int:
        return len(question.example.clean)

    return within_memory(scorer, answer, questions, length, lambda question: question.location, on_progress)


def _classified_row(question: Question, response: Response) -> ScoredRow:
    """A label that is none of the model's classes is not graded."""
    pair, names = question.pair, question.pair.inputs if isinstance(question.pair, Pair) else None
    is_graded = question.has_answer and isinstance(pair, Pair) and UNKNOWN_CLASS not in pair.answer
    answer = question.example.answer if question.has_answer else response.text
    return ScoredRow(
        pair=replace(pair, unit=0) if isinstance(pair, Pair) else None,
        left_out=None if isinstance(pair, Pair) else pair,
        answer=answer,
        first_token=answer,
        correct=response.grade.correct if is_graded else None,
        image=thumbnail(names[0]) if names else None,
    )


def _scored_row(question: Question, response: Response, tokenizer: Tokenizer) -> ScoredRow:
    """The model's own answer goes up to its first token that is more than a space."""
    pair, example = question.pair, question.example
    tokens = pair.answer if question.has_answer and isinstance(pair, Pair) else response.tokens
    texts = [tokenizer.decode(tokens[:end], response.prompt) for end in range(1, len(tokens) + 1)]
    length = next((number for number, text in enumerate(texts, 1) if text.strip(" ")), 1)
    first = texts[length - 1] if texts[length - 1].strip(" ") else tokenizer.inner.convert_ids_to_tokens(tokens[0])
    if isinstance(pair, Pair) and not question.has_answer:
        read = tokens[: length - 1]
        pair = replace(pair, clean=pair.clean + read, corrupted=pair.corrupted + read, answer=tokens[:length])
    own = first.lstrip(" ") if example.clean.endswith(" ") else first
    return ScoredRow(
        pair=replace(pair, unit=0) if isinstance(pair, Pair) else None,  # a row's probes do not depend on its place
        left_out=None if isinstance(pair, Pair) else pair,
        answer=str(example.answer) if question.has_answer else own,
        first_token=first,
        correct=response.grade.correct if question.has_answer else None,
    )


def _floor_pairs(scorer: Scorer, lines: Sequence[str], blanked_row: Pair | None) -> Sequence[Pair]:
    """Beside rows that are blanked, it keeps as many of its last tokens as they do, or half of them at most."""
    pairs = draw_floor(scorer, lines, blanked_row is not None).pairs
    if blanked_row is None or isinstance(scorer.model, Classifier):
        return pairs
    start = common_length(*(pair.clean for pair in pairs))
    end = common_length(*(tokens[::-1] for tokens in blanked_row.prompt_tokens))
    end = min(end, (len(pairs[0].clean) - start) // 2)
    return [_with_blanks(replace(pair, answer=pair.answer[-1:]), start, end, scorer.model.tokenizer) for pair in pairs]


def score_floor(lines: Sequence[str], questions: Sequence[Question], jobs: StoredJobs) -> Vectors:
    """The sketches of ordinary text. They are of Fisher scores whatever the method, since the text has no answers."""
    blanked = (each.pair for each in questions if each.example.corrupted is None and isinstance(each.pair, Pair))
    pairs = jobs.workers.call(_floor_pairs, lines, next(blanked, None))

    def score(scorer: Scorer, on_progress: ProgressCallback) -> Piece:
        fisher = scorer.with_options(method="fisher", metric="kl", steps=ScoringOptions.steps)
        return Piece(_scores(fisher, pairs, on_progress).tensors(), {})

    return (
        jobs.map("Scoring ordinary text, for the floor", "floor", [Work(pairs, score)])[0]
        .tensors["sketches"]
        .astype(np.float32)
    )
