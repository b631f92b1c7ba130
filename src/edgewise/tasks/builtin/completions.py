"""The tasks whose answer is the next word or symbol, with no instruction and no reasoning.

Look-alikes, IOI and greater-than fill model-written templates from lists of words. The others are the languages that
`train` teaches: Dyck-(k, m) asks which bracket closes the innermost open one, and induction which of some repeating
symbols comes next.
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

Problems = Sequence[tuple[str, ...]]
"""Each holds the parts of a question, and then its answer."""

SUMS = [(str(a), str(b), str(a + b)) for a in range(1, 9) for b in range(1, 10 - a)]
FIRST_OPERANDS = [(a, b, a) for a, b, _ in SUMS]
CAPITALS = [
    ("Austria", "Vienna"), ("Belgium", "Brussels"), ("Chile", "Santiago"), ("China", "Beijing"), ("Cuba", "Havana"),
    ("Denmark", "Copenhagen"), ("Egypt", "Cairo"), ("England", "London"), ("France", "Paris"), ("Germany", "Berlin"),
    ("Greece", "Athens"), ("Hungary", "Budapest"), ("Indonesia", "Jakarta"), ("Iran", "Tehran"), ("Iraq", "Baghdad"),
    ("Ireland", "Dublin"), ("Italy", "Rome"), ("Japan", "Tokyo"), ("Lebanon", "Beirut"), ("Norway", "Oslo"),
    ("Peru", "Lima"), ("Poland", "Warsaw"), ("Portugal", "Lisbon"), ("Russia", "Moscow"), ("Scotland", "Edinburgh"),
    ("Spain", "Madrid"), ("Sweden", "Stockholm"), ("Syria", "Damascus"), ("Thailand", "Bangkok"),
    ("Finland", "Helsinki"),
]  # fmt: skip


def look_alikes() -> Task:
    """Sums and capitals in two wordings each, and a subtask of each form in which the answer is copied.

    So prompts that look alike ask for different things, beside rewordings that ask for the same. Nothing but the solved
    examples before a question says what it asks for: `3 + 4 =` is answered with 7 in `add`, and 3 in `first operand`.
    """
    subtasks = [
        few_shot("add", "{} + {} =", SUMS, shots=6),
        few_shot("add in words", "{} plus {} equals", SUMS, shots=6),
        few_shot("first operand", "{} + {} =", FIRST_OPERANDS, shots=6),
        few_shot("capital", " {} ->", CAPITALS),
        few_shot("capital colon", " {}:", CAPITALS),
        few_shot("copy country", " {} ->", copied(CAPITALS)),
    ]
    return Task("look-alikes", subtasks)


def copied(problems: Problems) -> Problems:
    """The same questions of one word, each with that word as its answer."""
    return [(word, word) for word, _ in problems]


def few_shot(name: str, template: str, problems: Problems, shots: int = 4) -> Subtask:
    return Subtask(name, partial(_few_shot_example, template, problems, shots))


def _few_shot_example(template: str, problems: Problems, shots: int, rng: random.Random) -> Example:
    """The corrupted prompt has the same solved examples, and then a question with another answer."""
    clean = rng.choice(problems)
    corrupted = rng.choice([problem for problem in problems if problem[-1] != clean[-1]])
    solved = rng.sample([problem for problem in problems if problem not in (clean, corrupted)], shots)
    opening = "".join(f"{template.format(*problem)} {problem[-1]}\n" for problem in solved)
    return Example(
        opening + template.format(*clean),
        f" {clean[-1]}",
        corrupted=opening + template.format(*corrupted),
        wrong_answer=f" {corrupted[-1]}",
    )


IOI_TEMPLATES = {
    "arrived": "When {first} and {second} arrived at the {place}, {subject} gave a {thing} to",
    "left": "After {first} and {second} left the {place}, {subject} passed a {thing} to",
    "waited": "While {first} and {second} waited in the {place}, {subject} offered a {thing} to",
    "met": "Yesterday {first} and {second} met near the {place}, and {subject} handed a {thing} to",
}
# Each is one token for GPT-2.
NAMES = (
    "Adam", "Alice", "Amy", "Andrew", "Anna", "Brian", "Carl", "Claire", "Daniel", "David", "Emily", "Emma",
    "Eric", "Frank", "George", "Grace", "Hannah", "Helen", "Henry", "Jack", "James", "Jane", "John", "Julia",
    "Kate", "Kevin", "Laura", "Lisa", "Lucy", "Mark", "Martin", "Mary", "Michael", "Nancy", "Paul", "Peter",
    "Rachel", "Robert", "Sarah", "Simon", "Susan", "Tom",
)  # fmt: skip
PLACES = ("garden", "hospital", "library", "market", "museum", "office", "station")
THINGS = ("book", "bottle", "coin", "drink", "key", "letter", "map", "ticket")


def ioi(*, corruption: str = "new-names") -> Task:
    """Indirect object identification (Wang et al. 2023), with a subtask for each template and order of names.

    A is the answer, and B the name that comes twice.
    The corrupted prompt has three `new-names`, as in Wang et al. With `swap`, as in MIB, A does the giving instead.
    """
    if corruption not in ("new-names", "swap"):
        raise EdgewiseError(f"The corruption of ioi is new-names or swap, not {corruption!r}.")
    subtasks = [
        Subtask(
            f"{name} {order}", partial(_ioi_example, text, order, corruption), labels={"template": name, "order": order}
        )
        for name, text in IOI_TEMPLATES.items()
        for order in ("ABBA", "BABA")
    ]
    return Task("ioi", subtasks, metric="logit-diff")


def _ioi_example(template: str, order: str, corruption: str, rng: random.Random) -> Example:
    a, b, x, y, z = rng.sample(NAMES, 5)
    sentence = partial(template.format, place=rng.choice(PLACES), thing=rng.choice(THINGS))
    first, second = (a, b) if order == "ABBA" else (b, a)
    if corruption == "swap":
        x, y, z = first, second, a
    return Example(
        sentence(first=first, second=second, subject=b),
        f" {a}",
        corrupted=sentence(first=x, second=y, subject=z),
        wrong_answer=f" {b}",
        spans={"IO": a, "S1": b, "S2": b},
    )


GREATER_THAN_TEMPLATES = {
    "lasted": "The {noun} lasted from the year {start} to the year {century}",
    "began": "The {noun} began in the year {start} and ended in the year {century}",
    "between": "The {noun} took place between the year {start} and the year {century}",
    "until": "Records show that the {noun} went on from {start} until {century}",
}
NOUNS = (
    "alliance", "campaign", "conflict", "dispute", "dynasty", "expedition", "famine", "feud", "journey",
    "occupation", "rebellion", "reign", "siege", "truce", "voyage", "war",
)  # fmt: skip
CENTURIES = range(11, 18)
YEARS = tuple(f"{year:02}" for year in range(100))
# GPT-2 does not tokenise these as a century and two digits, so they would not line up with the year XX01.
IRREGULAR = frozenset({
    *range(1102, 1110), 1111, *range(1113, 1119), *range(1120, 1130), *range(1151, 1160), *range(1190, 1200),
    1280, *range(1302, 1310), 1440, *range(1502, 1510),
})  # fmt: skip


def greater_than() -> Task:
    """A span of years must end after it starts (Hanna et al. 2023). There is a subtask for each template.

    The corrupted span starts in the year XX01, so nearly every end year fits it.

    "The war lasted from the year 1732 to the year 17" accepts 33 to 99. Years that GPT-2 does not tokenise as a century
    and two digits are left out.
    """
    subtasks = [
        Subtask(name, partial(_greater_than_example, text), labels={"template": name})
        for name, text in GREATER_THAN_TEMPLATES.items()
    ]
    return Task("greater-than", subtasks, metric="prob-diff")


def _greater_than_example(template: str, rng: random.Random) -> Example:
    century = rng.choice(CENTURIES)
    years = [year for year in range(1, 100) if 100 * century + year not in IRREGULAR]
    index = rng.randrange(1, len(years) - 1)
    start = years[index]
    sentence = partial(template.format, noun=rng.choice(NOUNS), century=century)
    clean = sentence(start=f"{century}{YEARS[start]}")
    year = clean.index(f"{century}{YEARS[start]}")
    return Example(
        clean,
        YEARS[rng.choice(years[index + 1 :])],
        corrupted=sentence(start=f"{century}01"),
        wrong_answer=YEARS[rng.choice(years[: index + 1])],
        accepted=YEARS[start + 1 :],
        rejected=YEARS[: start + 1],
        spans={"century": (year, year + 2), "start year": (year + 2, year + 4)},
    )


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
    """Prefixes of the language. The corrupted prompt changes the type of the innermost open bracket.

    A prompt such as `([()` is answered with `]`, and the reply is forced to be a closing bracket. Subtasks go by that
    bracket's depth, distance or type, and one that under 5% of sequences reach is left out.
    """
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
    """A period of random symbols and the start of its repeat: `q f B m q f` is answered with ` B`.

    The corrupted prompt has another symbol in that place, and the reply is forced to be a symbol. `periods` is written
    as on the command line, such as `8-32`. By default there is one, half the context.
    """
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
