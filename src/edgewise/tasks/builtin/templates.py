"""The tasks that fill model-written templates from lists of words: look-alikes, IOI and greater-than."""

import random
from collections.abc import Sequence
from functools import partial

from edgewise.errors import EdgewiseError
from edgewise.tasks.examples import Example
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
