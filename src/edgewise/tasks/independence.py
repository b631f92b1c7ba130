"""Which rows of a list are independent evidence.

Rows that share a prompt, clean or corrupted, share their noise too, and counting each would make that noise look like
signal. So they form one *unit*, which is never split between blocks or between random cells. A row that is repeated
whole counts once. Examples drawn by a function need none of this: each is a fresh sample, even if two are equal.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Self

from edgewise.tasks.examples import Item, corrupted_of, question_of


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
        """The prompts that a row could share with another, without any shots or template."""
        clean, corrupted = question_of(self[index]).strip(), corrupted_of(self[index])
        return (clean,) if corrupted is None or corrupted == self.baseline else (clean, corrupted.strip())

    @cached_property
    def units(self) -> list[int]:
        """Each row's unit. If no two rows share a prompt, row i is unit i."""
        return connected_groups(map(self.prompts, range(len(self))))

    @cached_property
    def n_units(self) -> int:
        return max(self.units) + 1

    @cached_property
    def need_partners(self) -> bool:
        return None in map(corrupted_of, self)

    def blocks(self, count: int) -> list[list[int]]:
        """The indices of the rows in each of `count` blocks. Piece u goes into block u % count."""
        if count not in self._blocks:
            self._blocks[count] = [[] for _ in range(count)]
            for index, unit in enumerate(self.units):
                self._blocks[count][unit % count].append(index)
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


def unit_notes(units_by_subtask: Mapping[str, Sequence[int]]) -> Iterator[str]:
    if dependent := {name: units for name, units in units_by_subtask.items() if len(set(units)) < len(units)}:
        name, units = min(dependent.items(), key=lambda entry: len(set(entry[1])))
        others = f" So do rows in {len(dependent) - 1:,} more of the subtasks." if len(dependent) > 1 else ""
        yield (
            f"Rows of {name!r} share a prompt, clean or corrupted, so they are not independent: its {len(units):,} "
            f"rows count as {len(set(units)):,} in intervals and tests.{others} For more power, give each row prompts "
            "of its own."
        )
