"""Drawing a subtask's examples and tokenising them. This finds what is wrong with the text before any is scored.

An example that has no corrupted prompt is *blanked*: its tokens are replaced with padding, but for those that every
such example starts or ends with. A partner would make the scores depend on what kind of example that was.
An example that has no answer ends at its prompt, until pairs.py adds the model's own.
Answers that are token ids are checked last, since they may have come from another model's tokenizer.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from statistics import fmean
from time import perf_counter
from typing import NamedTuple

from edgewise.engine.labelled import best_labelled_pair
from edgewise.engine.language import tokens_to_complete
from edgewise.engine.pairs import Dropped, Pair, RowPlace, nearest_in_length, noisy_to_clean, texts_to_encode
from edgewise.errors import EdgewiseError
from edgewise.models.classifiers.classifier import Classifier
from edgewise.models.classifiers.readers import ImageReader
from edgewise.models.decoder.generation import log_probabilities
from edgewise.models.loading.language_model import LanguageModel
from edgewise.models.tokenizer import Tokenizer, common_length
from edgewise.pipeline.plan import Plan
from edgewise.progress import ProgressCallback
from edgewise.records import digest
from edgewise.store.examples import SubtaskExamples
from edgewise.tasks.examples import Example, TokenId, with_answers
from edgewise.tasks.files.cells import starts_a_word
from edgewise.tasks.prompting import Prompting, shot_count
from edgewise.tasks.task import Subtask, Task, clusters_of, gives_wrong_answers, rows_of
from edgewise.workers.model_workers import ModelWorkers
from edgewise.workers.scorer import Scorer

_REASONED_PARTNERS = 3
"""Under chain of thought a corrupted prompt's length is known only once the model has reasoned, so few are tried."""
_JUDGED_ROWS, _SHOWN_IDS = 32, 6
_READS_WELL = 2.0
"""Nats above a blind guess, for each token of the prompts. GPT-2 gives 4 to 7, and random weights under 0."""
_MEND = "use the model that the ids were made for, or give the answers as text."


class _Candidates(NamedTuple):
    """An example with its first partner. Its other partners are drawn only if they are asked for."""

    number: int
    first: Example
    others: Iterator[Example]


def draw_all(plan: Plan, workers: ModelWorkers) -> list[SubtaskExamples]:
    plan.scoring.edge_numbers(workers.model.graph)  # refuses an edge that the model lacks
    jobs = {
        each.name: partial(
            _draw_first, replace(plan.task, subtasks=[each]), plan.sizes[each.name], plan.blocks[each.name]
        )
        for each in plan.task.subtasks
    }
    drawn = dict(workers.run(jobs))
    return [drawn[name] for name in jobs]


def _draw_first(task: Task, n: int, n_blocks: int, scorer: Scorer, _: ProgressCallback) -> SubtaskExamples:
    (subtask,), graded = task.subtasks, n if scorer.options.accuracy_n is None else scorer.options.accuracy_n
    return draw_examples(scorer, task, subtask, range(n), range(min(graded, subtask.size or graded)), n_blocks)


def draw_examples(
    scorer: Scorer, task: Task, subtask: Subtask, to_score: Sequence[int], to_grade: range = range(0), n_blocks: int = 0
) -> SubtaskExamples:
    options, no_partner = scorer.options, scorer.options.is_own_response
    n_blocks = n_blocks or task.blocks_for(subtask, options.blocks, no_partner)
    candidates = partial(task.candidates, subtask, seed=options.seed, blocks=n_blocks, lone=no_partner)
    drawn = tokenise(scorer, subtask.name, task.prompting, candidates, to_score, to_grade)
    if task.prompting.forced:
        compares = isinstance(scorer.model, Classifier)
    else:
        compares = bool(to_grade) and not task.prompting.reasons and gives_wrong_answers(subtask, options.seed)
    rows = _rows(task, subtask, to_score) if subtask.size else {}
    return replace(
        drawn, n_blocks=n_blocks, rows=rows, compares_answers=compares, weight=subtask.weight, labels=subtask.labels
    )


def tokenise(
    scorer: Scorer,
    name: str,
    prompting: Prompting,
    candidates_at: Callable[[int], Iterator[Example]],
    to_score: Sequence[int],
    to_grade: range,
    places: Mapping[int, str] = {},
) -> SubtaskExamples:
    """The examples as one block. `candidates_at` gives an example with each corrupted prompt that it may take."""
    started, options, model = perf_counter(), scorer.options, scorer.model
    empty = SubtaskExamples(name, prompting, 1, to_score, to_grade, {}, {}, {}, {}, "", 0.0, places=places)

    def candidates(index: int) -> Iterator[Example]:
        drawn = candidates_at(index)
        return (_in_chat(example, model.tokenizer, prompting) for example in drawn) if options.chat else drawn

    def draw_first(index: int) -> _Candidates:
        with naming_example(empty, index):
            return _Candidates(index, next(others := candidates(index)), others)

    waits_for_response = options.is_own_response or prompting.reasons
    drawn: Iterator[_Candidates] = map(draw_first, to_score)
    if not waits_for_response and not isinstance(model, Classifier):
        drawn = model.tokenizer.reading_ahead(drawn, lambda each: texts_to_encode(each.first, options.metric_name))
    examples, pairs, partners, completed = {}, {}, {}, set()
    for index, first, others in drawn:
        with naming_example(empty, index):
            if waits_for_response:
                examples[index] = first
                partners[index] = [] if options.is_own_response else [first, *islice(others, _REASONED_PARTNERS - 1)]
                model.transformer.require_room(len(model.tokenizer.prompt(first.clean)))
            else:
                examples[index], pairs[index] = best_pair(scorer, index, chain([first], others))
            if not isinstance(model, Classifier) and tokens_to_complete(examples[index], prompting, model.tokenizer):
                completed.add(index)
    if unchanged := [pair for pair in pairs.values() if isinstance(pair, Pair) and pair.clean == pair.corrupted]:
        pairs |= _blanked(unchanged, model.tokenizer)
    return replace(
        empty,
        seconds=perf_counter() - started,
        examples=examples | {index: next(candidates(index)) for index in to_grade if index not in examples},
        pairs=pairs,
        partners=partners,
        tokenizer_digest=_reading_digest(model, examples[to_score[0]].clean),
        completed=frozenset(completed),
    )


def best_pair(scorer: Scorer, index: int, candidates: Iterable[Example]) -> tuple[Example, Pair | Dropped]:
    """The candidate whose clean and corrupted prompts are nearest in length, and its tokens."""
    options = scorer.options
    if isinstance(scorer.model, Classifier):
        is_graded = options.accuracy_n != 0 or options.examples != "all"
        return best_labelled_pair(scorer.model, index, candidates, options.metric_name, options.unequal, is_graded)
    tokenizer = scorer.model.tokenizer
    example = nearest_in_length(candidates, tokenizer, options.metric_name)
    pair = noisy_to_clean(index, example, tokenizer, options.metric_name, options.unequal)
    if isinstance(pair, Pair):
        scorer.model.transformer.require_room(pair.longest)
    return example, pair


def _blanked(pairs: Sequence[Pair], tokenizer: Tokenizer) -> dict[int, Pair | Dropped]:
    prompts = [pair.prompt_tokens[0] for pair in pairs]
    most = max(min(map(len, prompts)) - 1, tokenizer.bos is not None)  # so that the shortest still has a blank
    start = min(common_length(*prompts), most)
    end = min(common_length(*(prompt[::-1] for prompt in prompts)), most - start)
    blanked = (_with_blanks(pair, start, end, tokenizer) for pair in pairs)
    return {pair.index: "identical" if pair.corrupted == pair.clean else pair for pair in blanked}


def blanked_like(blanked: Pair, pairs: Sequence[Pair], tokenizer: Tokenizer) -> list[Pair]:
    """`pairs`, which keep as many of their last tokens as `blanked` does, or half of them at most."""
    start = common_length(*(pair.clean for pair in pairs))
    end = common_length(*(tokens[::-1] for tokens in blanked.prompt_tokens))
    end = min(end, (len(pairs[0].clean) - start) // 2)
    return [_with_blanks(replace(pair, answer=pair.answer[-1:]), start, end, tokenizer) for pair in pairs]


def _with_blanks(pair: Pair, kept_at_start: int, kept_at_end: int, tokenizer: Tokenizer) -> Pair:
    stop = max(pair.prompt_length - kept_at_end, kept_at_start)
    padding = (tokenizer.pad,) * (stop - kept_at_start)
    return replace(pair, corrupted=pair.clean[:kept_at_start] + padding + pair.clean[stop:])


def _reading_digest(model: LanguageModel | Classifier, prompt: str) -> str:
    """It changes with the tokenizer, or with the way that images are prepared."""
    if not isinstance(model, Classifier):
        return digest([model.tokenizer.prompt(prompt), sorted(model.tokenizer.ends)])
    reader = model.reader
    return digest(
        reader.tensor(prompt).numpy().round(3).tolist() if isinstance(reader, ImageReader) else reader.tokens(prompt)
    )


@contextmanager
def naming_example(drawn: SubtaskExamples, index: int) -> Iterator[None]:
    try:
        yield
    except EdgewiseError as error:
        raise EdgewiseError(f"{drawn.place_of(index)}: {error}") from None


def _rows(task: Task, subtask: Subtask, indices: Sequence[int]) -> dict[int, RowPlace]:
    rows, clusters = rows_of(subtask), zip(indices, clusters_of(task, subtask, indices), strict=True)
    return {i: RowPlace(cluster, tuple(digest(prompt)[:16] for prompt in rows.prompts(i))) for i, cluster in clusters}


def _in_chat(example: Example, tokenizer: Tokenizer, prompting: Prompting) -> Example:
    """With each prompt as a user's turn. Unless reasoning comes first, the answer then opens the assistant's turn."""
    if shot_count(prompting) and not prompting.worked and tokenizer.template.is_applied_to(example.clean):
        raise EdgewiseError(
            "The prompts have the chat template already, so shots cannot go inside the user's turn. Give only the "
            "user's text, or leave out the shots."
        )
    corrupted = example.corrupted and tokenizer.chat(example.corrupted)
    example = replace(example, clean=tokenizer.chat(example.clean), corrupted=corrupted)
    gap = tokenizer.template.gap
    return example if prompting.reasons else with_answers(example, lambda text: gap + text.lstrip(" "))


def examples_with_ids(subtasks: Iterable[SubtaskExamples]) -> list[Example]:
    return [each for drawn in subtasks for each in drawn.examples.values() if isinstance(each.answer, TokenId)]


def check_token_ids(scorer: Scorer, examples: Sequence[Example], judge: bool = True) -> list[str]:
    """Refuses ids that cannot be these prompts' answers. Otherwise gives a notice of their text, if there are any."""
    rows = [(each.clean, each.answer.number) for each in examples if isinstance(each.answer, TokenId)]
    if not rows or isinstance(model := scorer.model, Classifier):
        return []
    answers = (answer for each in examples for answer in (each.answer, each.wrong_answer))
    ids = list(dict.fromkeys(answer.number for answer in answers if isinstance(answer, TokenId)))
    if unknown := [number for number in ids if model.tokenizer.inner.convert_ids_to_tokens(number) is None]:
        raise EdgewiseError(f"The token id {unknown[0]} stands for no text in this model's tokenizer, so {_MEND}")
    texts = ", ".join(f"{number} as {model.tokenizer.spelling(number)!r}" for number in ids[:_SHOWN_IDS])
    reading = f"The answers are token ids. This model reads {texts}{', and so on' * (len(ids) > _SHOWN_IDS)}."
    sample = rows if len(rows) <= _JUDGED_ROWS else [rows[i * len(rows) // _JUDGED_ROWS] for i in range(_JUDGED_ROWS)]
    if judge and (fault := next(_signs_of_foreign_ids(model, sample), None)):
        raise EdgewiseError(f"{reading} {fault} They seem to come from another tokenizer, so {_MEND}")
    return [reading]


def _signs_of_foreign_ids(model: LanguageModel, rows: Sequence[tuple[str, int]]) -> Iterator[str]:
    """Another tokenizer's ids decode to arbitrary tokens.

    A model that reads the prompts well finds most such tokens less likely than a blind guess, which it seldom does of
    a real answer, even in a task that it fails. A model that cannot read the prompts cannot judge, and then only the
    text does: arbitrary tokens are often pieces of words.
    """
    tokenizer, blind = model.tokenizer, -math.log(model.tokenizer.vocab)
    read = [log_probabilities(model.transformer, (*tokenizer.encode(prompt), answer)) for prompt, answer in rows]
    of_prompts = [value for values in read for value in values[:-1]]
    if of_prompts and fmean(of_prompts) > blind + _READS_WELL:
        odd = [row for row, values in zip(rows, read, strict=True) if values[-1] < blind]
        fault, too_many = "the model finds the answer less likely than a blind guess", len(rows) / 3
    else:
        odd = [row for row in rows if " " in row[0] and starts_a_word(row[0], tokenizer.spelling(row[1]))]
        fault, too_many = "the answer runs into the prompt's last word", len(rows) / 2
    if len(odd) >= too_many:
        prompt, answer = odd[0]
        example = prompt[-40:] + tokenizer.spelling(answer)
        yield f"In {len(odd)} of the {len(rows)} rows that were tried, {fault}, as in {example!r}."
