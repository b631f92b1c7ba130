"""Induction as a task: random symbols have begun to repeat, so which comes next?"""

import random
from collections.abc import Sequence
from functools import partial
from string import ascii_letters, digits

from edgewise.errors import EdgewiseError
from edgewise.options.fields import parse_numbers
from edgewise.tasks.examples import Example
from edgewise.tasks.prompting import Prompting
from edgewise.tasks.task import Subtask, Task

SYMBOLS = ascii_letters + digits
PARTITIONS = ("repeated", "period")
_PERIOD_CELLS = 8


def induction(symbols: int = 32, periods: str | None = None, context: int = 64, partition: str = "repeated") -> Task:
    """`periods` is written as on the command line, such as `8-32`. By default there is one, half the context."""
    lengths = sorted({*parse_numbers("periods", [periods])}) if periods else [context // 2]
    if not 2 <= symbols <= len(SYMBOLS):
        raise EdgewiseError(f"Induction needs from 2 to {len(SYMBOLS)} symbols, not {symbols}.")
    if lengths[0] < 2 or lengths[-1] > context // 2:
        raise EdgewiseError(f"A period is from 2 to half the context, {context // 2}. `--context` changes that.")
    if partition not in PARTITIONS:
        raise EdgewiseError(f"Induction has no partition {partition!r}. Choose from {', '.join(PARTITIONS)}.")
    draw, subtasks = partial(induction_example, SYMBOLS[:symbols]), []
    for cell in _cells(partition, lengths):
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


def _cells(partition: str, periods: Sequence[int]) -> list[Sequence[int]]:
    """A few neighbouring periods each, or else 1, 2-3, 4-7 and so on symbols that have repeated so far."""
    if partition == "period":
        width = -(-len(periods) // _PERIOD_CELLS)
        return [periods[start : start + width] for start in range(0, len(periods), width)]
    return [range(2**i, min(2 ** (i + 1), periods[-1])) for i in range((periods[-1] - 1).bit_length())]
