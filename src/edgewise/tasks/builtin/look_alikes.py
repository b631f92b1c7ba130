"""Prompts that look alike and ask for different things, beside rewordings that ask for the same. All are model-written.

Nothing but the solved examples before a question says what it asks for: `3 + 4 =` is answered with 7 in `add`, and with
3 in `first operand`.
"""

import random
from collections.abc import Sequence
from functools import partial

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
    """Sums and capitals in two wordings each, and a subtask of each form in which the answer is copied."""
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
    return Subtask(name, partial(_example, template, problems, shots))


def _example(template: str, problems: Problems, shots: int, rng: random.Random) -> Example:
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
