"""The languages that `train` teaches, as tasks.

Dyck-(k, m) asks which bracket closes the innermost open one. In induction, random symbols have begun to repeat, and
the question is which comes next.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from string import ascii_letters, ascii_uppercase, digits
from typing import NamedTuple

from edgewise.errors import EdgewiseError
from edgewise.options.fields import parse_numbers
from edgewise.tasks.examples import Example
from edgewise.tasks.prompting import Prompting
from edgewise.tasks.task import Subtask, Task

BRACKETS = ("()", "[]", "{}", "<>", *(letter + letter.lower() for letter in ascii_uppercase))
DYCK_PARTITIONS = ("depth", "distance", "type")
_DISTANCES = [range(1, 2), *(range(2**i + 1, 2 ** (i + 1)) for i in range(1, 8))]  # 1, 3, 5-7, 9-15, ...: always odd
_DEPTH_CELLS = 8
_TRIAL_SEQUENCES = 200
"""A cell is kept if at least a twentieth of this many trial sequences reach it. A rarer one is too slow to draw."""


class _Prefix(NamedTuple):
    """The start of a sequence, with the distance from its end, the depth and the type of its innermost open bracket."""

    text: str
    distance: int
    depth: int
    type: int


def dyck(k: int = 2, m: int = 8, context: int = 64, partition: str = "depth") -> Task:
    """Prefixes of the language. The corrupted prompt changes the type of the innermost open bracket."""
    if not 1 <= k <= len(BRACKETS) or m < 1 or context < 2:
        raise EdgewiseError(f"Dyck needs k from 1 to {len(BRACKETS)}, m of 1 or more and a context of 2 or more.")
    if partition not in DYCK_PARTITIONS:
        raise EdgewiseError(f"Dyck has no partition {partition!r}. Choose from {', '.join(DYCK_PARTITIONS)}.")
    draw, rng = partial(_prefixes, k, m, context), random.Random(0)
    trials = [{getattr(prefix, partition) for prefix in draw(rng)} for _ in range(_TRIAL_SEQUENCES)]
    subtasks = []
    for cell in _dyck_cells(partition, k, m):
        if sum(not values.isdisjoint(cell) for values in trials) >= _TRIAL_SEQUENCES / 20:
            low, high = cell[0], cell[-1]
            name = BRACKETS[low] if partition == "type" else str(low) if low == high else f"{low}-{high}"
            source = partial(_dyck_example, draw, k, partition, cell)
            subtasks.append(Subtask(f"{partition} {name}", source, labels={partition: low}))
    prompting = Prompting(choices=tuple(pair[1] for pair in BRACKETS[:k]), forced=True)
    if k == 1:
        note = "With one type of bracket, the closing one cannot be wrong, and a prompt is corrupted with another."
        return Task("dyck-1", subtasks, prompting=prompting, notes=[note])
    return Task(f"dyck-{k}", subtasks, prompting=prompting, metric="logit-diff")


def span_of(subtask: Subtask, k: int, m: int) -> range:
    """The depths, distances or types in a subtask of `dyck`."""
    ((partition, low),) = subtask.labels.items()
    return next(cell for cell in _dyck_cells(partition, k, m) if cell[0] == low)


def swapped_brackets(k: int = 2, m: int = 8, context: int = 64) -> Task:
    """The Dyck post's prompts, such as `[()()()()` against `(()()()()`: the first bracket is closed next."""
    if k < 2:
        raise EdgewiseError("With one type of bracket there is none to swap it for. Patch a model with k of 2 or more.")
    fillers = min(4, (context - 2) // 2) if m > 1 else 0
    return Task(f"dyck-{k}", [Subtask("swapped", partial(_swapped, k, fillers))], metric="logit-diff")


def _dyck_cells(partition: str, k: int, m: int) -> Sequence[range]:
    if partition == "depth":
        width = math.ceil(m / _DEPTH_CELLS)
        return [range(low, min(low + width, m + 1)) for low in range(1, m + 1, width)]
    return _DISTANCES if partition == "distance" else [range(i, i + 1) for i in range(k)]


def _prefixes(k: int, m: int, context: int, rng: random.Random) -> Iterator[_Prefix]:
    """Draws a sequence that fits in the context after BOS, and yields each prefix of it that has an open bracket."""
    text = ""
    stack: list[tuple[int, int]] = []
    for position in range(context - 1):
        if not stack or (len(stack) < m and rng.random() < 0.5):
            stack.append((position, rng.randrange(k)))
            text += BRACKETS[stack[-1][1]][0]
        else:
            text += BRACKETS[stack.pop()[1]][1]
        if stack:
            yield _Prefix(text, len(text) - stack[-1][0], len(stack), stack[-1][1])


def _dyck_example(
    draw: Callable[[random.Random], Iterator[_Prefix]], k: int, partition: str, cell: range, rng: random.Random
) -> Example:
    prefixes: list[_Prefix] = []
    while not prefixes:
        prefixes = [prefix for prefix in draw(rng) if getattr(prefix, partition) in cell]
    prefix = rng.choice(prefixes)
    text, closing = prefix.text, BRACKETS[prefix.type][1]
    if k == 1:
        *_, longest = draw(rng)
        return Example(text, closing, corrupted=longest.text[: len(text)].ljust(len(text), ")"), wrong_answer="(")
    other = rng.choice([pair for pair in BRACKETS[:k] if pair[1] != closing])
    opened = len(text) - prefix.distance
    corrupted = text[:opened] + other[0] + text[opened + 1 :]
    spans = {"open bracket": (opened, opened + 1)}
    return Example(text, closing, corrupted=corrupted, wrong_answer=other[1], spans=spans)


def _swapped(k: int, fillers: int, rng: random.Random) -> Example:
    clean, other = rng.sample(BRACKETS[:k], 2)
    between = "".join(rng.choices(BRACKETS[:k], k=fillers))
    return Example(clean[0] + between, clean[1], corrupted=other[0] + between, wrong_answer=other[1])


SYMBOLS = ascii_letters + digits
INDUCTION_PARTITIONS = ("repeated", "period")
_PERIOD_CELLS = 8


def induction(symbols: int = 32, periods: str | None = None, context: int = 64, partition: str = "repeated") -> Task:
    """`periods` is written as on the command line, such as `8-32`. By default there is one, half the context."""
    lengths = sorted({*parse_numbers("periods", [periods])}) if periods else [context // 2]
    if not 2 <= symbols <= len(SYMBOLS):
        raise EdgewiseError(f"Induction needs from 2 to {len(SYMBOLS)} symbols, not {symbols}.")
    if lengths[0] < 2 or lengths[-1] > context // 2:
        raise EdgewiseError(f"A period is from 2 to half the context, {context // 2}. `--context` changes that.")
    if partition not in INDUCTION_PARTITIONS:
        raise EdgewiseError(f"Induction has no partition {partition!r}. Choose from {', '.join(INDUCTION_PARTITIONS)}.")
    draw, subtasks = partial(induction_example, SYMBOLS[:symbols]), []
    for cell in _induction_cells(partition, lengths):
        if partition == "period":
            source = partial(draw, cell)
        else:
            source = partial(draw, [period for period in lengths if period > cell[0]], repeated=cell)
        name = str(cell[0]) if len(cell) == 1 else f"{cell[0]}-{cell[-1]}"
        subtasks.append(Subtask(f"{partition} {name}", source, labels={partition: cell[0]}))
    prompting = Prompting(choices=tuple(f" {symbol}" for symbol in SYMBOLS[:symbols]), forced=True)
    return Task("induction", subtasks, prompting=prompting, metric="logit-diff")


def induction_example(
    symbols: str, periods: Sequence[int], rng: random.Random, repeated: Sequence[int] | None = None
) -> Example:
    """A prompt stops within the second period. The corrupted prompt changes the symbol that would be copied.

    Spaces keep each symbol a token of its own in a language model. The models of `train` ignore them.
    """
    period = rng.choice(periods)
    cycle = rng.choices(symbols, k=period)
    stop = rng.choice([count for count in repeated or range(1, period) if count < period])
    other = rng.choice(symbols.replace(cycle[stop], ""))
    return Example(
        " ".join([*cycle, *cycle[:stop]]),
        f" {cycle[stop]}",
        corrupted=" ".join([*cycle[:stop], other, *cycle[stop + 1 :], *cycle[:stop]]),
        wrong_answer=f" {other}",
        spans={"copied symbol": (2 * stop, 2 * stop + 1)},
    )


def _induction_cells(partition: str, periods: Sequence[int]) -> list[Sequence[int]]:
    """A few neighbouring periods each, or else 1, 2-3, 4-7 and so on symbols that have repeated so far."""
    if partition == "period":
        width = -(-len(periods) // _PERIOD_CELLS)
        return [periods[start : start + width] for start in range(0, len(periods), width)]
    return [range(2**i, min(2 ** (i + 1), periods[-1])) for i in range((periods[-1] - 1).bit_length())]
