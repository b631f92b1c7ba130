"""Drawing a subtask's examples and tokenising them. This finds what is wrong with the text before any is scored.

In `discover`, an example that has no corrupted prompt is *blanked*: its tokens are replaced with padding, but for
those that every such example starts or ends with. A partner would make the scores depend on what kind of example that
was. An example that has no answer ends at its prompt, until pairs.py adds the model's own.
Answers that are token ids are checked last, since they may have come from another model's tokenizer.

A pair is left out, and counted, if its prompts are the same tokens, or if no token tells its answer from its wrong one.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from time import perf_counter
from typing import Any, NamedTuple

from edgewise.engine.pairs import UNKNOWN_CLASS, Dropped, Pair, RowPlace, with_blanks
from edgewise.errors import EdgewiseError
from edgewise.models.tokenizer import Tokenizer, Tokens, common_length
from edgewise.pipeline.plan import Plan, require_answers
from edgewise.progress import ProgressCallback, steps
from edgewise.records import digest
from edgewise.stats.similarity import require_sampled_similarity
from edgewise.store.scores import SubtaskRecord
from edgewise.store.summaries import PAIRS_OF_A_SUBTASK, WHOLE_RESPONSES
from edgewise.tasks.examples import Conversation, Example, TokenId, with_answers
from edgewise.tasks.prompting import Prompting, shot_count
from edgewise.tasks.task import Subtask, Task, clusters_of, first_unanswered, gives_wrong_answers, rows_of
from edgewise.workers.pool import ModelWorkers
from edgewise.workers.scorer import Scorer

_REASONED_PARTNERS = 3
"""Under chain of thought a corrupted prompt's length is known only once the model has reasoned, so few are tried."""
_UNANSWERED_PARTNERS = 8
"""Whether a partner has another answer is known only once the model has given one."""


@dataclass(frozen=True, eq=False)
class SubtaskExamples:
    """All that scoring some examples of one subtask needs, except the model. Mappings are by the example's index."""

    name: str
    prompting: Prompting
    n_blocks: int
    to_score: Sequence[int]
    to_grade: range
    """The examples that accuracy is measured on."""
    examples: Mapping[int, Example]
    pairs: Mapping[int, Pair | Dropped]
    """Empty if the pairs will be made of the model's responses."""
    partners: Mapping[int, list[Example]]
    """The example with each corrupted prompt that may be tried, where the model's responses will choose among them."""
    rows: Mapping[int, RowPlace]
    """Empty for the draws of a function."""
    tokenizer_digest: str
    seconds: float
    completed: frozenset[int] = frozenset()
    """The examples whose response starts by completing the prompt's last token, which their answers merge with."""
    compares_answers: bool = False
    """Whether grading sets each answer against the wrong one: beside the model's own reply, or as a forced class."""
    weight: float = 1.0
    labels: Mapping[str, object] = field(default_factory=dict)
    places: Mapping[int, str] = field(default_factory=dict)
    """Where each example stands in the user's file, if errors are to name it by that."""
    changed_options: Mapping[str, Any] = field(default_factory=dict)
    """The scoring options in which these examples differ from the run, as those of the floor do."""
    needs_sketches: bool = False
    """Whether each example's sketch is kept under any method, and not only under Fisher's."""
    keeps_every_edge: bool = True
    """Whether a large graph's scores are kept beyond the sample of edges that likeness is taken from."""
    keeps_prefixes: bool = True
    """Whether scoring reuses what grading has run of the prompts. That changes the scores' rounding."""
    n_whole: int = WHOLE_RESPONSES
    """The responses to the first so many examples are never cut short. They include those that the page shows."""

    @staticmethod
    def of_pairs(name: str, pairs: Sequence[Pair], n_blocks: int = 1, **changed_options: Any) -> "SubtaskExamples":
        """Pairs that are made already, and are scored as they are. They have no text, and so none is graded."""
        made = {pair.index: pair for pair in pairs}
        rows = {pair.index: RowPlace(pair.cluster, pair.prompts) for pair in pairs if pair.is_row}
        drawn = SubtaskExamples(name, Prompting(), n_blocks, list(made), range(0), {}, made, {}, rows, "", 0.0)
        return replace(drawn, changed_options=changed_options, keeps_prefixes=False)

    def subset(self, to_score: Sequence[int], to_grade: range = range(0)) -> "SubtaskExamples":
        return replace(
            self,
            to_score=to_score,
            to_grade=to_grade,
            examples={i: self.examples[i] for i in (*to_score, *to_grade) if i in self.examples},
            pairs={i: self.pairs[i] for i in to_score if i in self.pairs},
            partners={i: self.partners[i] for i in to_score if i in self.partners},
            rows={i: self.rows[i] for i in to_score if i in self.rows},
            places={i: self.places[i] for i in (*to_score, *to_grade) if i in self.places},
        )

    def for_any_model(self) -> "SubtaskExamples":
        """With pairs that depend on no response. Where there is no answer, only the next token is scored."""
        unanswered = {i: pair for i, pair in self.pairs.items() if not self.examples[i].has_answer}
        ended = {i: replace(x, answer=(UNKNOWN_CLASS,), wrong=()) for i, x in unanswered.items() if isinstance(x, Pair)}
        return replace(self, pairs={**self.pairs, **ended}, partners={})

    def place_of(self, index: int) -> str:
        return self.places.get(index) or f"Example {index + 1} of subtask {self.name!r}"

    def placed(self, pair: Pair) -> Pair:
        """The pair of one of these examples, with its subtask, block, cluster and prompts."""
        return pair.placed(self.name, self.n_blocks, self.rows.get(pair.index))

    def known_pairs(self) -> list[Pair]:
        return [self.placed(pair) for pair in self.pairs.values() if isinstance(pair, Pair)]

    def usable(self) -> Sequence[int]:
        """The examples to score, except those that are already known to give no pair."""
        return [i for i, pair in self.pairs.items() if isinstance(pair, Pair)] if self.pairs else self.to_score

    def n_filled_blocks(self) -> int:
        return len({self.cluster_of(index) % self.n_blocks for index in self.usable()})

    def cluster_of(self, index: int) -> int:
        """Examples are independent of each other only if this differs."""
        return self.rows[index].cluster if index in self.rows else index

    def growing(self) -> dict[str, int | Sequence[str]]:
        """This subtask's part of a run's key."""
        return {
            f"the subtask {self.name!r}": 1,
            f"n for {self.name!r}": len(self.to_score),
            f"accuracy_n for {self.name!r}": len(self.to_grade),
            f"the pairs or blocks of {self.name!r}": self._example_digests,
        }

    def pairs_digest(self, n: int | None = None) -> str:
        """A digest of all that the scores of the first `n` examples depend on, or those of all of them.

        That includes which rows share a prompt, which a later row can change.
        """
        return digest([self._example_digests[:n], list(map(self.cluster_of, self.to_score[:n]))])

    def questions_digest(self, n: int) -> str:
        """A digest of all that the first `n` responses depend on."""
        return digest([self.prompting, self.tokenizer_digest, [self.question_of(self.examples[i]) for i in range(n)]])

    def gave(self, record: SubtaskRecord) -> bool:
        """Whether these are the examples that a stored result was made of."""

        def is_ours(stored: Pair) -> bool:
            if self.pairs:
                own, known = self.pairs.get(stored.index), 1 if stored.index in self.partners else 2
                return isinstance(own, Pair) and own.prompt_tokens[:known] == stored.prompt_tokens[:known]
            return stored.prompts == self.placed(stored).prompts

        answered = zip((self.examples[index] for index in self.to_score), record.responses, strict=False)
        is_asked_alike = all((own.clean, own.answer) == (stored.prompt, stored.answer) for own, stored in answered)
        return is_asked_alike and all(map(is_ours, record.pairs))

    def question_of(self, example: Example) -> Example:
        """The part of an example that its response and its grade depend on."""
        rival = example.wrong_answer if self.prompting.forced or self.compares_answers else None
        return Example(example.clean, example.answer, wrong_answer=rival, accepted=example.accepted)

    @cached_property
    def _example_digests(self) -> list[str]:
        about = digest([self.name, self.prompting, self.tokenizer_digest, dict(self.changed_options)])
        return [
            digest(
                [
                    about,
                    self.examples.get(i),
                    self.pairs.get(i),
                    self.partners.get(i),
                    i in self.completed,
                    i % self.n_blocks,
                    *([self.examples[i].fact] if i in self.examples and self.examples[i].fact else []),
                ]
            )
            for i in self.to_score
        ]


class _Candidates(NamedTuple):
    """An example with its first partner. Its other partners are drawn only if they are asked for."""

    number: int
    first: Example
    others: Iterator[Example]


def draw_all(plan: Plan, workers: ModelWorkers) -> list[SubtaskExamples]:
    workers.model.graph.edge_numbers(plan.scoring.edges)  # refuses an edge that the model lacks
    if plan.analysis:
        require_sampled_similarity(plan.analysis, workers.model.graph)
    jobs = {
        each.name: partial(
            _draw_first, replace(plan.task, subtasks=[each]), plan.sizes[each.name], plan.blocks[each.name]
        )
        for each in plan.task.subtasks
    }
    drawn = dict(each for _, each in zip(steps(jobs, "Drawing the examples"), workers.run(jobs), strict=True))
    return [drawn[name].for_any_model() if plan.is_in_series else drawn[name] for name in jobs]


def _draw_first(task: Task, n: int, n_blocks: int, scorer: Scorer, _: ProgressCallback) -> SubtaskExamples:
    (subtask,), graded = task.subtasks, n if scorer.options.accuracy_n is None else scorer.options.accuracy_n
    return draw_examples(scorer, task, subtask, range(n), range(min(graded, subtask.size or graded)), n_blocks)


def draw_examples(
    scorer: Scorer, task: Task, subtask: Subtask, to_score: Sequence[int], to_grade: range = range(0), n_blocks: int = 0
) -> SubtaskExamples:
    options, lone = scorer.options, not scorer.options.needs_corrupted
    require_answers(task, subtask, options)
    n_blocks = n_blocks or task.blocks_for(subtask, options.blocks, lone)
    candidates = partial(task.candidates, subtask, seed=options.seed, blocks=n_blocks, lone=lone)
    asks_partners = not lone and first_unanswered(subtask, options.seed) is not None
    drawn = tokenise(scorer, subtask.name, task.prompting, candidates, to_score, to_grade, asks_partners=asks_partners)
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
    asks_partners: bool = False,
) -> SubtaskExamples:
    """The examples as one block. `candidates_at` gives an example with each corrupted prompt that it may take.

    With `asks_partners`, a few of those are kept, since the one that lines up best may not get another answer.
    """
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
            elif asks_partners:
                tried = [first, *islice(others, _UNANSWERED_PARTNERS - 1)]
                examples[index], pairs[index] = engine.pair(index, tried)
                partners[index] = [each for each in tried if each.clean == examples[index].clean]
            else:
                examples[index], pairs[index] = engine.pair(index, chain([first], others))
            if engine.completes_prompt(examples[index], prompting):
                completed.add(index)
    uncorrupted = (pair for index, pair in pairs.items() if examples[index].corrupted is None)
    if unchanged := [pair for pair in uncorrupted if isinstance(pair, Pair) and pair.clean == pair.corrupted]:
        pairs |= _blanked(unchanged, model.tokenizer)
    return replace(
        empty,
        seconds=perf_counter() - started,
        examples=examples | {index: next(candidates(index)) for index in to_grade if index not in examples},
        pairs=pairs,
        partners=partners,
        tokenizer_digest=engine.reading_digest(examples[to_score[0]].clean),
        completed=frozenset(completed),
        n_whole=max([WHOLE_RESPONSES, *(pair.index + 1 for pair in shown_pairs(pairs.values()))]),
    )


def shown_pairs(pairs: Iterable[Pair | Dropped]) -> list[Pair]:
    """The first few that have different prompts."""
    by_prompt: dict[Tokens, Pair] = {}
    for pair in pairs:
        if isinstance(pair, Pair) and len(by_prompt) < PAIRS_OF_A_SUBTASK:
            by_prompt.setdefault(pair.prompt_tokens[0], pair)
    return list(by_prompt.values())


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
    is_conversation = isinstance(example.clean, Conversation)
    corrupted = example.corrupted and tokenizer.chat(example.corrupted)
    example = replace(example, clean=tokenizer.chat(example.clean), corrupted=corrupted)
    gap = tokenizer.template.gap
    if is_conversation:
        return with_answers(example, tokenizer.template.reply)
    return example if prompting.reasons else with_answers(example, lambda text: gap + text.lstrip(" "))


def examples_with_ids(subtasks: Iterable[SubtaskExamples]) -> list[Example]:
    return [each for drawn in subtasks for each in drawn.examples.values() if isinstance(each.answer, TokenId)]


def check_token_ids(scorer: Scorer, examples: Sequence[Example], judge: bool = True) -> list[str]:
    return scorer.engine.check_token_ids(examples, judge)
