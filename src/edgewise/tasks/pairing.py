"""Which rows of a list are independent evidence, and the partner and the shots that each example gets.

Rows that share a prompt, clean or corrupted, share their noise too, and counting each would make that noise look like
signal. So they form one *cluster*, which is never split between blocks or between random cells. A row that is repeated
whole counts once. Examples drawn by a function need none of this: each is a fresh sample, even if two are equal.

A *partner* is another problem, which serves as the corrupted prompt. The caller tries several to find one of the right
token length. The clean prompt, shots included, must be the same for all of them. So the order is:
1. Draw a first partner, which has another answer.
2. Draw shots that are neither the question nor that partner.
3. Draw further partners that are not among the shots.
Any other problem can be the partner of a row that has no answer. pipeline/pairs.py takes one that the model answers
otherwise.
"""

import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, cycle, islice
from typing import Self

from edgewise.errors import EdgewiseError
from edgewise.tasks.examples import Example, Item, corrupted_of, has_answer, known_by, question_of
from edgewise.tasks.prompting import Prompting, apply_template, preamble, prefixed, prompt_of, shot_count

_SHUFFLED_TOGETHER = 10


class Rows(tuple[Item, ...]):
    """A subtask's distinct rows."""

    baseline: str | None
    """The corrupted prompt, if every row of the task has the same one. Sharing it does not make rows dependent."""
    _blocks: dict[int, list[list[int]]]

    @classmethod
    def of(cls, items: Iterable[Item], baseline: str | None) -> Self:
        rows = cls(dict.fromkeys(items))
        rows.baseline, rows._blocks = baseline, {}
        return rows

    def prompts(self, index: int) -> tuple[str, ...]:
        """The prompts that a row could share with another, without any shots or template, and its fact."""
        own, corrupted = known_by(self[index]), corrupted_of(self[index])
        return own if corrupted is None or corrupted == self.baseline else (*own, corrupted.strip())

    @cached_property
    def clusters(self) -> list[int]:
        """Each row's cluster. If all rows have answers and no two share a prompt, row i is cluster i.

        Without answers, nothing shows that a block needs other rows. So neighbours are shuffled, or else a file whose
        answers take turns would give each block a single one.
        """
        clusters = connected_groups(map(self.prompts, range(len(self))))
        if not (self.lack_answers and self.need_partners):
            return clusters
        every, rng = range(max(clusters) + 1), random.Random(0)
        runs = (every[start : start + _SHUFFLED_TOGETHER] for start in every[::_SHUFFLED_TOGETHER])
        shuffled = [number for run in runs for number in rng.sample(run, len(run))]
        return [shuffled[cluster] for cluster in clusters]

    @cached_property
    def n_clusters(self) -> int:
        return max(self.clusters) + 1

    @cached_property
    def need_partners(self) -> bool:
        return None in map(corrupted_of, self)

    @cached_property
    def lack_answers(self) -> bool:
        return not all(map(has_answer, self))

    def can_lend(self, indices: Iterable[int] | None = None) -> bool:
        """Whether each of these rows, or of all, finds a partner among them."""
        rows = self if indices is None else [self[index] for index in indices]
        return len({row.answer.strip() if has_answer(row) else (question_of(row),) for row in rows}) > 1

    def blocks(self, count: int) -> list[list[int]]:
        """The indices of the rows in each of `count` blocks. Cluster c goes into block c % count."""
        if count not in self._blocks:
            self._blocks[count] = [[] for _ in range(count)]
            for index, cluster in enumerate(self.clusters):
                self._blocks[count][cluster % count].append(index)
        return self._blocks[count]


def connected_groups(keys_of_items: Iterable[Iterable[Hashable]]) -> list[int]:
    """Each item's group, numbered by first appearance. Items that are linked by a chain of shared keys are one group.

    This is union-find. SciPy's is too slow to import, since a bad file should be refused at once.
    """
    parents: list[int] = []
    first_with: dict[Hashable, int] = {}

    def root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for item, keys in enumerate(keys_of_items):
        parents.append(item)
        for key in keys:
            parents[root(item)] = root(first_with.setdefault(key, item))
    numbers: dict[int, int] = {}
    return [numbers.setdefault(root(item), len(numbers)) for item in range(len(parents))]


def cluster_notes(clusters_by_subtask: Mapping[str, Sequence[int]]) -> Iterator[str]:
    if dependent := {name: each for name, each in clusters_by_subtask.items() if len(set(each)) < len(each)}:
        name, clusters = min(dependent.items(), key=lambda entry: len(set(entry[1])))
        others = f" So do rows in {len(dependent) - 1:,} more of the subtasks." if len(dependent) > 1 else ""
        yield (
            f"Rows of {name!r} share a prompt, clean or corrupted, so they are not independent: its {len(clusters):,} "
            f"rows count as {len(set(clusters)):,} in intervals and tests.{others} For more power, give each row "
            "prompts of its own."
        )


Pool = Callable[[], Iterator[Item]]
"""Each call gives a finite run of the problems that can be partners or shots, in a new random order."""

MAX_CANDIDATES = 50
# An endless source cannot be searched, so these bound the draws. The first partner is required, so it gets the most.
FIRST_PARTNER_DRAWS = 2000
OTHER_DRAWS = 200


def with_partners(item: Item, pool: Pool, prompting: Prompting, subtask: str, lone: bool) -> Iterator[Example]:
    """`item` as a full example, once with each partner, or just once if it has its own corrupted prompt.

    If `lone` is set and there is no partner, or no answer to choose one by, `item` is paired with itself.
    """
    example = apply_template(prompting, item)
    if example.corrupted is not None:
        shots = _draw_shots(pool, prompting, avoid={example.clean, example.corrupted})
        yield prefixed(preamble(prompting, shots), example)
        return

    right_answers = {answer.strip() for answer in (example.answer, *example.accepted) if example.has_answer}

    def partners(others: Iterator[Item]) -> Iterator[Example]:
        prompted = (apply_template(prompting, other) for other in others if other.answer.strip() not in right_answers)
        return (other for other in prompted if other.clean != example.clean)

    first = example if lone and not example.has_answer else next(partners(pool()), example if lone else None)
    if first is None:
        raise no_partner_error(subtask, item)
    shots = _draw_shots(pool, prompting, avoid={example.clean, first.clean})
    prefix = preamble(prompting, shots)
    if first is example:
        yield prefixed(prefix, replace(example, corrupted=example.clean))
        return
    seen = {prompt_of(prompting, shot) for shot in shots} - {first.clean}
    unseen = (partner for partner in chain([first], partners(islice(pool(), OTHER_DRAWS))) if partner.clean not in seen)
    for partner in islice(unseen, MAX_CANDIDATES):
        seen.add(partner.clean)
        wrong_answer = example.wrong_answer or (partner.answer if example.has_answer and partner.has_answer else None)
        clean, corrupted = prefix + example.clean, prefix + partner.clean
        yield replace(example, clean=clean, corrupted=corrupted, wrong_answer=wrong_answer, _partner=known_by(partner))


def no_partner_error(subtask: str, item: Item) -> EdgewiseError:
    lack, mend = "no other prompt", "Add rows to it"
    if has_answer(item):
        lack, mend = f"no problem with an answer other than {item.answer.strip()!r}", "Mix answers in each subtask"
    return EdgewiseError(
        f"Subtask {subtask!r} has no corrupted prompts, and {lack}, so there is nothing to corrupt a prompt with. "
        f"{mend}, give a column of corrupted prompts, or give `--ablation mean`, which needs none."
    )


def lazily_shuffled(items: Sequence[Item], indices: Sequence[int], rng: random.Random) -> Iterator[Item]:
    """Fisher-Yates over `indices`, one step at a time, so that an example's cost does not grow with its file."""
    moved: dict[int, int] = {}
    for step in range(len(indices)):
        pick = rng.randrange(step, len(indices))
        yield items[indices[moved.get(pick, pick)]]
        moved[pick] = moved.get(step, step)


def _draw_shots(pool: Pool, prompting: Prompting, avoid: set[str]) -> Sequence[Item]:
    count = shot_count(prompting)
    if prompting.worked or not count:
        return prompting.worked[:count]
    shots: dict[str, Item] = {}
    for other in islice(pool(), OTHER_DRAWS + 2 * count):
        prompt = prompt_of(prompting, other)
        if prompt not in avoid:
            shots[prompt] = other
            if len(shots) == count:
                break
    # With too few problems, shots repeat. Only if there is no other problem at all do they show the question itself.
    return list(islice(cycle(shots.values() or pool()), count))
