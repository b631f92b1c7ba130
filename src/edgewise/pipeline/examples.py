"""Drawing a subtask's examples and tokenising them. This finds what is wrong with the text before any is scored.

An example that has no corrupted prompt is *blanked*: its tokens are replaced with padding, but for those that every
such example starts or ends with. A partner would make the scores depend on what kind of example that was.
An example that has no answer ends at its prompt, until pairs.py adds the model's own.
Answers that are token ids are checked last, since they may have come from another model's tokenizer.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from time import perf_counter
from typing import NamedTuple

from edgewise.engine.pairs import Dropped, Pair, RowPlace, with_blanks
from edgewise.errors import EdgewiseError
from edgewise.models.tokenizer import Tokenizer, common_length
from edgewise.pipeline.plan import Plan
from edgewise.progress import ProgressCallback
from edgewise.records import digest
from edgewise.store.examples import SubtaskExamples
from edgewise.tasks.examples import Example, TokenId, with_answers
from edgewise.tasks.prompting import Prompting, shot_count
from edgewise.tasks.task import Subtask, Task, clusters_of, gives_wrong_answers, rows_of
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
    options, no_partner = scorer.options, scorer.options.is_own_response
    n_blocks = n_blocks or task.blocks_for(subtask, options.blocks, no_partner)
    candidates = partial(task.candidates, subtask, seed=options.seed, blocks=n_blocks, lone=no_partner)
    drawn = tokenise(scorer, subtask.name, task.prompting, candidates, to_score, to_grade)
    is_free_text = not (task.prompting.forced or task.prompting.reasons)
    compares = bool(to_grade) and is_free_text and gives_wrong_answers(subtask, options.seed)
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
    started, options, model, engine = perf_counter(), scorer.options, scorer.model, scorer.engine
    empty = SubtaskExamples(name, prompting, 1, to_score, to_grade, {}, {}, {}, {}, "", 0.0, places=places)

    def candidates(index: int) -> Iterator[Example]:
        drawn = candidates_at(index)
        return (_in_chat(example, model.tokenizer, prompting) for example in drawn) if options.chat else drawn

    def draw_first(index: int) -> _Candidates:
        with naming_example(empty, index):
            return _Candidates(index, next(others := candidates(index)), others)

    waits_for_response = options.is_own_response or prompting.reasons
    drawn: Iterator[_Candidates] = map(draw_first, to_score)
    if not waits_for_response:
        drawn = engine.reading_ahead(drawn, lambda each: each.first)
    examples, pairs, partners, completed = {}, {}, {}, set()
    for index, first, others in drawn:
        with naming_example(empty, index):
            if waits_for_response:
                examples[index] = first
                partners[index] = [] if options.is_own_response else [first, *islice(others, _REASONED_PARTNERS - 1)]
                model.transformer.require_room(len(model.tokenizer.prompt(first.clean)))
            else:
                examples[index], pairs[index] = engine.pair(index, chain([first], others))
            if engine.completes_prompt(examples[index], prompting):
                completed.add(index)
    if unchanged := [pair for pair in pairs.values() if isinstance(pair, Pair) and pair.clean == pair.corrupted]:
        pairs |= _blanked(unchanged, model.tokenizer)
    return replace(
        empty,
        seconds=perf_counter() - started,
        examples=examples | {index: next(candidates(index)) for index in to_grade if index not in examples},
        pairs=pairs,
        partners=partners,
        tokenizer_digest=engine.reading_digest(examples[to_score[0]].clean),
        completed=frozenset(completed),
    )


def _blanked(pairs: Sequence[Pair], tokenizer: Tokenizer) -> dict[int, Pair | Dropped]:
    prompts = [pair.prompt_tokens[0] for pair in pairs]
    most = max(min(map(len, prompts)) - 1, tokenizer.bos is not None)  # so that the shortest still has a blank
    start = min(common_length(*prompts), most)
    end = min(common_length(*(prompt[::-1] for prompt in prompts)), most - start)
    blanked = (with_blanks(pair, start, end, tokenizer) for pair in pairs)
    return {pair.index: "identical" if pair.corrupted == pair.clean else pair for pair in blanked}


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
    return scorer.engine.check_token_ids(examples, judge)
