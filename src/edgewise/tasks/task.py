"""Tasks and subtasks: Definitions 1 and 2 of the circuit stability paper."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from numbers import Real

from edgewise.errors import EdgewiseError
from edgewise.tasks.examples import (
    Conversation,
    Example,
    Item,
    corrupted_of,
    has_answer,
    question_of,
    require_text,
    text_tuple,
)
from edgewise.tasks.pairing import (
    FIRST_PARTNER_DRAWS,
    MAX_CANDIDATES,
    Rows,
    connected_groups,
    lazily_shuffled,
    no_partner_error,
    with_partners,
)
from edgewise.tasks.prompting import Prompting, shot_count
from edgewise.text import NOTICES, beside

MAX_SUBTASKS = 500
_MOST_UNANSWERED, _ENOUGH_BLOCKS = 4, 6
"""Rows without answers get larger blocks where they can, so that the model is likelier to give each two answers."""


@dataclass(frozen=True)
class Subtask:
    """One cell of a partition."""

    name: str
    source: Callable[[random.Random], Item] | Sequence[Item] = field(repr=False)
    """A function that draws one problem with the generator that it is given, or a list of them all."""
    _: KW_ONLY
    weight: float = 1.0
    """The cell's probability, up to a factor that the task's subtasks share."""
    labels: Mapping[str, str | int | float] = field(default_factory=dict, hash=False)
    """Where the cell lies, as in `{"a_digits": 2, "b_digits": 3}`, for grids and coarser partitions."""

    def __post_init__(self) -> None:
        require_text("A subtask's name", self.name)
        if not isinstance(self.weight, Real) or not 0 < float(self.weight) < math.inf:
            raise EdgewiseError(f"Subtask {self.name!r} needs a weight above zero, not {self.weight!r}.")
        if not isinstance(self.labels, Mapping) or not all(
            isinstance(key, str) and isinstance(value, str | int | float) for key, value in self.labels.items()
        ):
            raise EdgewiseError(f"The labels of subtask {self.name!r} must map names to strings or numbers.")
        object.__setattr__(self, "weight", float(self.weight))
        object.__setattr__(self, "labels", dict(self.labels))
        if not callable(self.source):
            if not isinstance(self.source, Sequence) or not self.source:
                raise EdgewiseError(
                    f"The source of subtask {self.name!r} must be a function of a random.Random, or a list "
                    "of Problems or Examples that is not empty."
                )
            if not isinstance(self.source, Rows):
                object.__setattr__(self, "source", tuple(_checked(item, self.name) for item in self.source))

    @property
    def size(self) -> int | None:
        """The number of examples, or None if a function draws them."""
        return None if callable(self.source) else len(self.source)


@dataclass(frozen=True)
class Task:
    """A task with one partition into subtasks."""

    name: str
    subtasks: Sequence[Subtask]
    _: KW_ONLY
    prompting: Prompting = field(default_factory=Prompting)
    metric: str = "kl"
    """The metric of a run that names none."""
    notes: Sequence[str] = ()
    """Sentences that a run shows to its user."""
    _inputs: Sequence[str] = field(default=(), repr=False, compare=False)
    """The names of a classifier's images or tensors. Holding these keeps those that are in memory alive."""
    _divided_by: str | None = field(default=None, repr=False, compare=False)
    """The column that edgewise chose for `--by`. A run records it, so that later commands read the table alike."""

    def __post_init__(self) -> None:
        require_text("A task's name", self.name)
        require_text("A task's metric", self.metric)
        subtasks = tuple(self.subtasks) if isinstance(self.subtasks, Sequence) else ()
        if not subtasks or not all(isinstance(subtask, Subtask) for subtask in subtasks):
            raise EdgewiseError(f"Task {self.name!r} needs a list of one or more Subtasks.")
        if len(subtasks) > MAX_SUBTASKS:
            raise EdgewiseError(f"Task {self.name!r} has {len(subtasks):,} subtasks, past the limit of {MAX_SUBTASKS}.")
        name, count = Counter(subtask.name for subtask in subtasks).most_common(1)[0]
        if count > 1:
            raise EdgewiseError(f"Task {self.name!r} has {count} subtasks named {name!r}. Names must differ.")
        if not isinstance(self.prompting, Prompting):
            raise EdgewiseError(f"prompting must be a Prompting(...), not {self.prompting!r}.")
        subtasks, notes = _with_distinct_rows(subtasks)
        object.__setattr__(self, "subtasks", subtasks)
        object.__setattr__(self, "notes", tuple(beside(NOTICES, *text_tuple("A task's notes", self.notes), *notes)))

    def candidates(
        self, subtask: Subtask, index: int, *, seed: int, blocks: int, lone: bool = False
    ) -> Iterator[Example]:
        """Example `index` of `subtask`, up to 50 times, each time with another corrupted prompt.

        The caller has a tokenizer, and picks one by length. An `Example` with its own corrupted prompt is yielded once
        from a list, and is drawn afresh for each candidate from a function. In a list, partners and shots come from the
        example's own block, which keeps the blocks independent. Set `lone` if the run uses no corrupted prompts, so
        that an example without a partner is not an error.
        """
        if blocks < 1 or not 0 <= index < (subtask.size or math.inf):
            raise EdgewiseError(f"Subtask {subtask.name!r} has no example {index} in {blocks} blocks.")
        rng = _generator(subtask, index, seed)
        source = subtask.source
        pair_up = partial(with_partners, prompting=self.prompting, subtask=subtask.name, lone=lone)
        if not callable(source):
            rows = rows_of(subtask)
            block = rows.blocks(blocks)[rows.clusters[index] % blocks]
            yield from pair_up(rows[index], lambda: lazily_shuffled(rows, block, rng))
            return

        def draws(count: int = FIRST_PARTNER_DRAWS) -> Iterator[Item]:
            return (_checked(source(rng), subtask.name) for _ in range(count))

        first = next(draws())
        yield from pair_up(first, draws)
        if corrupted_of(first) is not None:
            for item in draws(MAX_CANDIDATES - 1):
                yield next(pair_up(item, draws))

    def blocks_for(self, subtask: Subtask, blocks: int, lone: bool = False) -> int:
        """The most blocks, up to `blocks`, that each hold the partners and shots that their examples need."""
        if blocks < 1:
            raise EdgewiseError(f"The number of blocks must be 1 or more, not {blocks}.")
        if callable(subtask.source):
            return blocks
        rows = rows_of(subtask)
        if not _rows_borrow(self, rows):
            return min(blocks, len(rows))
        lends = rows.need_partners and rows.can_lend() and not (lone and rows.lack_answers)
        if rows.need_partners and not lends and not lone:
            raise no_partner_error(subtask.name, rows[0])
        n_questions = len(set(map(question_of, rows)))
        spare = min(n_questions // _ENOUGH_BLOCKS, _MOST_UNANSWERED) if lends and rows.lack_answers else 0
        questions = min(max(_drawn_shots(self) + 1 + lends, spare), n_questions)

        def has_enough(block: Sequence[int]) -> bool:
            return (not lends or rows.can_lend(block)) and len({question_of(rows[i]) for i in block}) >= questions

        return next(n for n in range(min(blocks, rows.n_clusters), 0, -1) if all(map(has_enough, rows.blocks(n))))


def rows_of(subtask: Subtask) -> Rows:
    assert not callable(subtask.source)
    return subtask.source if isinstance(subtask.source, Rows) else Rows.of(subtask.source, None)


def clusters_of(task: Task, subtask: Subtask, indices: Sequence[int]) -> list[int]:
    """The cluster of each scored row. Other rows can link two of them only where rows borrow partners or shots."""
    rows = rows_of(subtask)
    if _rows_borrow(task, rows):
        return [rows.clusters[i] for i in indices]
    return connected_groups(map(rows.prompts, indices))


def first_draw(subtask: Subtask, index: int, seed: int) -> Item:
    """The problem that a function draws for example `index`, before it gets shots or a partner."""
    assert callable(subtask.source)
    return _checked(subtask.source(_generator(subtask, index, seed)), subtask.name)


def _generator(subtask: Subtask, index: int, seed: int) -> random.Random:
    return random.Random(f"{seed}/{subtask.name}/{index}")


def gives_wrong_answers(subtask: Subtask, seed: int) -> bool:
    """Whether the problems have wrong answers of their own. A partner's answer is too easy to beat to show much."""
    items = [first_draw(subtask, 0, seed)] if callable(subtask.source) else subtask.source
    return any(isinstance(item, Example) and item.wrong_answer is not None for item in items)


def first_unanswered(subtask: Subtask, seed: int) -> Item | None:
    """A problem that has no answer. Of a function's, only the first is looked at."""
    if not callable(subtask.source) and not rows_of(subtask).lack_answers:
        return None
    items = [first_draw(subtask, 0, seed)] if callable(subtask.source) else subtask.source
    return next((item for item in items if not has_answer(item)), None)


def has_conversations(task: Task) -> bool:
    """A table's rows are all conversations, or none is."""
    return any(
        isinstance(question_of(each.source[0]), Conversation) for each in task.subtasks if not callable(each.source)
    )


def _rows_borrow(task: Task, rows: Rows) -> bool:
    """Whether an example takes its partner or its shots from other rows."""
    return rows.need_partners or _drawn_shots(task) > 0


def _drawn_shots(task: Task) -> int:
    return 0 if task.prompting.worked else shot_count(task.prompting)


def split_at_random(task: Task, n: int, seed: int) -> Task:
    """`task`, whose one subtask is a list, as `n` random cells with equally many clusters and no common prompt.

    If one cluster would fill more than half a cell, single rows are assigned instead. The cells may then share
    prompts, which the statistics allow for.
    """
    (whole,) = task.subtasks
    rows = rows_of(whole)
    if type(n) is not int or not 1 <= n <= len(rows):
        raise EdgewiseError(f"{len(rows)} problems can fill 1 to {len(rows)} cells, not {n!r}.")
    clusters = rows.blocks(rows.n_clusters)
    if max(map(len, clusters)) > len(rows) / n / 2:
        clusters = [[index] for index in range(len(rows))]
    size = len(clusters) // n
    order = random.Random(f"{seed}/cells").sample(clusters, size * n)
    cells = [[rows[index] for cluster in order[i * size : (i + 1) * size] for index in cluster] for i in range(n)]
    notes = list(task.notes)
    if unused := len(rows) - sum(map(len, cells)):
        notes.append(f"To keep the {n} cells equal, {unused} of the {len(rows)} problems went unused.")
    return replace(task, subtasks=[Subtask(f"cell {i + 1}", cell) for i, cell in enumerate(cells)], notes=notes)


def _with_distinct_rows(subtasks: Sequence[Subtask]) -> tuple[tuple[Subtask, ...], list[str]]:
    lists = {subtask.name: subtask.source for subtask in subtasks if not callable(subtask.source)}
    written = {name: items for name, items in lists.items() if not isinstance(items, Rows)}
    corrupted = {corrupted_of(item) for items in lists.values() for item in items} if written else set()
    baseline = corrupted.pop() if len(corrupted) == 1 else None
    distinct = {name: Rows.of(items, baseline) for name, items in written.items()}
    total = sum(map(len, written.values()))
    repeats = total - sum(map(len, distinct.values()))
    subtasks = tuple(replace(s, source=distinct[s.name]) if s.name in distinct else s for s in subtasks)
    note = f"{repeats:,} of {total:,} rows repeat an earlier row of their subtask, and each is counted once."
    return subtasks, [note] if repeats else []


def _checked(item: object, subtask: str) -> Item:
    if not isinstance(item, Item):
        raise EdgewiseError(f"Subtask {subtask!r} gave {item!r}, which is not a Problem or an Example.")
    return item


def names_of(task: Task) -> Iterator[str]:
    for subtask in task.subtasks:
        yield from (subtask.name, *map(str, subtask.labels.values()))
