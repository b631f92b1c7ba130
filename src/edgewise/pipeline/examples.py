"""Drawing a subtask's examples and tokenising them. This runs no model, and finds what is wrong with the text."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from time import perf_counter
from typing import NamedTuple

from edgewise.engine.labelled import best_labelled_pair
from edgewise.engine.pairs import Dropped, Pair, nearest_in_length, noisy_to_clean, texts_to_encode
from edgewise.engine.responses import tokens_to_complete
from edgewise.errors import EdgewiseError
from edgewise.models.classifiers import Classifier
from edgewise.models.images import ImageReader
from edgewise.models.loading import Model
from edgewise.models.tokenizer import Tokenizer
from edgewise.pipeline.plan import Plan
from edgewise.progress import ProgressCallback
from edgewise.records import digest
from edgewise.store.examples import SubtaskExamples
from edgewise.tasks.examples import Example, with_answers
from edgewise.tasks.prompting import Prompting, shot_count
from edgewise.tasks.task import Subtask, Task, gives_wrong_answers, rows_of, units_of
from edgewise.workers.model_workers import ModelWorkers
from edgewise.workers.scorer import Scorer

_REASONED_PARTNERS = 3
"""Under chain of thought a corrupted prompt's length is known only once the model has reasoned, so few are tried."""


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
    started, options, model = perf_counter(), scorer.options, scorer.model
    no_partner = options.is_own_response
    n_blocks = n_blocks or task.blocks_for(subtask, options.blocks, no_partner)

    def candidates(index: int) -> Iterator[Example]:
        drawn = task.candidates(subtask, index, seed=options.seed, blocks=n_blocks, lone=no_partner)
        return (_in_chat(example, model.tokenizer, task.prompting) for example in drawn) if options.chat else drawn

    def draw_first(index: int) -> _Candidates:
        with naming_example(subtask.name, index):
            return _Candidates(index, next(others := candidates(index)), others)

    waits_for_response = no_partner or task.prompting.reasons
    drawn: Iterator[_Candidates] = map(draw_first, to_score)
    if not waits_for_response and not isinstance(model, Classifier):
        drawn = model.tokenizer.reading_ahead(drawn, lambda each: texts_to_encode(each.first, options.metric_name))
    examples, pairs, partners, completed = {}, {}, {}, set()
    for index, first, others in drawn:
        with naming_example(subtask.name, index):
            if waits_for_response:
                examples[index] = first
                partners[index] = [] if no_partner else [first, *islice(others, _REASONED_PARTNERS - 1)]
                model.transformer.require_room(len(model.tokenizer.prompt(first.clean)))
            else:
                examples[index], pairs[index] = best_pair(scorer, index, chain([first], others))
            if not isinstance(model, Classifier) and tokens_to_complete(
                examples[index], task.prompting, model.tokenizer
            ):
                completed.add(index)
    seconds = perf_counter() - started
    examples |= {index: next(candidates(index)) for index in to_grade if index not in examples}
    tokenised = _reading_digest(model, examples[to_score[0]].clean)
    rows = _rows(task, subtask, to_score) if subtask.size else {}
    if task.prompting.forced:
        compares = isinstance(model, Classifier)
    else:
        compares = bool(to_grade) and not task.prompting.reasons and gives_wrong_answers(subtask, options.seed)
    made = examples, pairs, partners, rows, tokenised, seconds, frozenset(completed), compares
    return SubtaskExamples(
        subtask.name, task.prompting, n_blocks, to_score, to_grade, *made, subtask.weight, subtask.labels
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


def _reading_digest(model: Model | Classifier, prompt: str) -> str:
    """It changes with the tokenizer, or with the way that images are prepared."""
    if not isinstance(model, Classifier):
        return digest([model.tokenizer.prompt(prompt), sorted(model.tokenizer.ends)])
    reader = model.reader
    return digest(
        reader.tensor(prompt).numpy().round(3).tolist() if isinstance(reader, ImageReader) else reader.tokens(prompt)
    )


@contextmanager
def naming_example(subtask: str, index: int) -> Iterator[None]:
    try:
        yield
    except EdgewiseError as error:
        raise EdgewiseError(f"Example {index + 1} of subtask {subtask!r}: {error}") from None


def _rows(task: Task, subtask: Subtask, indices: Sequence[int]) -> dict[int, tuple[int, tuple[str, ...]]]:
    rows, units = rows_of(subtask), zip(indices, units_of(task, subtask, indices), strict=True)
    return {index: (unit, tuple(digest(prompt)[:16] for prompt in rows.prompts(index))) for index, unit in units}


def _in_chat(example: Example, tokenizer: Tokenizer, prompting: Prompting) -> Example:
    """With each prompt as a user's turn. Unless reasoning comes first, the answer then opens the assistant's turn."""
    if shot_count(prompting) and not prompting.worked and tokenizer.template.is_applied_to(example.clean):
        raise EdgewiseError(
            "The prompts have the chat template already, so shots cannot go inside the user's turn. Give only the "
            "user's text, or leave out the shots."
        )
    example = replace(example, clean=tokenizer.chat(example.clean), corrupted=tokenizer.chat(str(example.corrupted)))
    gap = tokenizer.template.gap
    return example if prompting.reasons else with_answers(example, lambda text: gap + text.lstrip(" "))
