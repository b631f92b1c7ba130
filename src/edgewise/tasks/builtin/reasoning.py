"""The three tasks of the paper: addition (section 4), Boolean expressions (5) and sports understanding (6).

The last two follow the spelling and layout of BIG-Bench Hard, with none of its sentences.
"""

import random
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import combinations_with_replacement, count, islice, product, zip_longest

from edgewise.errors import EdgewiseError
from edgewise.tasks.examples import Example, Problem
from edgewise.tasks.prompting import (
    QA_SEPARATOR,
    QA_TEMPLATE,
    Prompting,
    apply_template,
    preamble,
    prefixed,
    shot_count,
)
from edgewise.tasks.task import Subtask, Task, split_at_random

MAX_DIGITS = 8
ADDITION_PROMPTING = Prompting(
    instruction="Solve the following arithmetic problems.", template="{question} =", style="few-shot"
)


def addition(*, digits: int = 3, partition: str = "digits") -> Task:
    """Sums such as "49 + 42 =", after three solved ones.

    `partition="digits"` has a subtask for each pair of digit counts from 1 to `digits`. `"carry"` has two,
    with a carry and without; every operand there has exactly `digits` digits, so only carrying differs.
    """
    if not isinstance(digits, int) or not 1 <= digits <= MAX_DIGITS:
        raise EdgewiseError(f"Addition takes 1 to {MAX_DIGITS} digits, not {digits!r}.")
    if partition == "digits":
        subtasks = [
            Subtask(f"{a}+{b}", partial(_by_digits, a, b), labels={"a_digits": a, "b_digits": b})
            for a, b in product(range(1, digits + 1), repeat=2)
        ]
    elif partition == "carry":
        subtasks = [
            Subtask(name, partial(_by_carry, digits, carry), labels={"carry": carry})
            for name, carry in (("no-carry", False), ("carry", True))
        ]
    else:
        raise EdgewiseError(f"Addition is partitioned by digits or by carry, not by {partition!r}.")
    return Task("addition", subtasks, prompting=ADDITION_PROMPTING)


def _by_digits(a_digits: int, b_digits: int, rng: random.Random) -> Problem:
    return _sum(_operand(a_digits, rng), _operand(b_digits, rng))


def _by_carry(digits: int, carry: bool, rng: random.Random) -> Problem:
    while True:
        a, b = _operand(digits, rng), _operand(digits, rng)
        if any(int(x) + int(y) > 9 for x, y in zip(str(a), str(b), strict=True)) == carry:
            return _sum(a, b)


def _operand(digits: int, rng: random.Random) -> int:
    return rng.randrange(10 ** (digits - 1), 10**digits)


def _sum(a: int, b: int) -> Problem:
    steps, carry = [], 0
    for x, y in zip_longest(str(a)[::-1], str(b)[::-1], fillvalue="0"):
        total = int(x) + int(y) + carry
        carry_in, carry = " + 1" if carry else "", total // 10
        carry_out = " and carry 1" if carry else ""
        steps.append(f"{x} + {y}{carry_in} is {total}, write {total % 10}{carry_out}.")
    spans = {"first operand": str(a), "second operand": str(b)}
    return Problem(f"{a} + {b}", str(a + b), reasoning="From the right: " + " ".join(steps), spans=spans)


Words = tuple[str, ...]

OPERATORS = {"not": (), "not-and": ("and",), "not-and-or": ("and", "or")}
LITERALS = ("True", "False")
MAX_LENGTH = 9
MAX_DEPTH = 6
_FEW_EXPRESSIONS = 100
BOOLEAN_PROMPTING = Prompting(
    instruction="Evaluate the following Boolean expressions.", style="few-shot", choices=LITERALS
)


def boolean(*, operators: str = "not-and-or", max_length: int = 5, max_depth: int = 2) -> Task:
    """A subtask for each length (words, parentheses aside) and depth, with True and False equally likely.

    Every expression uses the last operator that its set names, so the three sets share no expression. One of
    depth d has exactly d pairs of parentheses, each inside the last. So all the expressions of a cell have the same
    number of words, and their pairs line up token for token.
    """
    for name, value, low, high in (("length", max_length, 1, MAX_LENGTH), ("depth", max_depth, 0, MAX_DEPTH)):
        if not low <= value <= high:
            raise EdgewiseError(f"--max-{name} must be from {low} to {high}, not {value}.")
    lengths, notes = _possible_lengths(operators, range(1, max_length + 1))
    subtasks, sizes = [], {}
    for length, depth in product(lengths, range(max_depth + 1)):
        name = f"length {length}, depth {depth}"
        source = partial(_boolean_problem, operators, length, depth)
        subtasks.append(Subtask(name, source, labels={"length": length, "depth": depth}))
        sizes[name] = len(list(islice(_expressions(operators, length, depth), _FEW_EXPRESSIONS)))
    if few := [f"{name} has {size}" for name, size in sizes.items() if size < _FEW_EXPRESSIONS]:
        notes.append(f"Some cells have few distinct expressions, so their examples repeat: {'; '.join(few)}.")
    if 2 in sizes.values():
        notes.append("In a cell of only 2 expressions, the shots cannot help showing the question itself.")
    return Task(f"boolean ({operators})", subtasks, prompting=BOOLEAN_PROMPTING, notes=notes)


def boolean_consistency(
    *,
    operators: str = "not-and-or",
    lengths: Sequence[int] = range(1, MAX_LENGTH + 1),
    depths: Sequence[int] = range(1, MAX_DEPTH + 1),
    n: int = 1000,
    seed: int = 0,
) -> Task:
    """Two subtasks, "without parentheses" and "with parentheses", whose example i is the same expression.

    The two share their shots, each of which is as likely to have parentheses as not. Each has its own true
    value, since parentheses can change it.
    """
    possible, notes = _possible_lengths(operators, lengths)
    twins: dict[str, list[Example]] = {}
    generators = (random.Random(f"{seed}/consistency/{index}") for index in count())
    while len(twins) < n:
        rng = next(generators)
        pair = _twins(operators, rng.choice(possible), rng.choice(depths), rng)
        twins.setdefault(pair[0].clean, pair)  # A repeated row would count once, and leave its twin unmatched.
    names = ("without parentheses", "with parentheses")
    subtasks = [Subtask(name, [pair[side] for pair in twins.values()]) for side, name in enumerate(names)]
    return Task(f"boolean consistency ({operators})", subtasks, prompting=Prompting(choices=LITERALS), notes=notes)


def _twins(operators: str, length: int, depth: int, rng: random.Random) -> list[Example]:
    """One expression without its parentheses and with them, after the same shots."""
    nested = _draw(operators, length, depth, rng)
    shots: dict[Words, Problem] = {}
    while len(shots) < shot_count(BOOLEAN_PROMPTING):
        shot_length = rng.randint(3, MAX_LENGTH)  # Any length, since some have too few expressions for the shots.
        shot = _draw(operators, shot_length, rng.choice((0, depth)), rng)
        if _flat(shot) != _flat(nested):
            shots[shot] = _as_problem(shot)
    examples = []
    for words in _flat(nested), nested:
        opposite = _draw(operators, length, words.count("("), rng, value=not _value(words))
        clean, corrupted = (apply_template(BOOLEAN_PROMPTING, _as_problem(w)) for w in (words, opposite))
        example = Example(clean.clean, clean.answer, corrupted=corrupted.clean, wrong_answer=corrupted.answer)
        examples.append(prefixed(preamble(BOOLEAN_PROMPTING, list(shots.values())), example))
    return examples


def _possible_lengths(operators: str, lengths: Sequence[int]) -> tuple[list[int], list[str]]:
    """The lengths that have an expression, and a note that names the others."""
    if operators not in OPERATORS:
        raise EdgewiseError(f"Unknown operators {operators!r}. Choose from {', '.join(OPERATORS)}.")
    possible = [length for length in lengths if _flat_expressions(operators, length)]
    names = " or ".join(str(length) for length in lengths if length not in possible)
    if not names:
        return possible, []
    reason = f"No {operators} expression has length {names}, since {OPERATORS[operators][-1]!r} takes 3 words"
    if not possible:
        raise EdgewiseError(f"{reason}. Ask for a length of 3 or more.")
    return possible, [f"{reason}. Those cells are left out."]


@cache
def _flat_expressions(operators: str, length: int) -> list[Words]:
    """Every expression of this length that has no parentheses."""
    binary = OPERATORS[operators]

    def expressions(length: int) -> list[Words]:
        if length < 2:
            return [(literal,) for literal in LITERALS] if length else []
        negated = [("not", *rest) for rest in expressions(length - 1)]
        return negated + [(a, op, *rest) for a, op, rest in product(LITERALS, binary, expressions(length - 2))]

    return [words for words in expressions(length) if not binary or binary[-1] in words]


def _slots(words: Words, inner: int) -> tuple[list[int], list[int]]:
    """Where parentheses around the word at `inner` can open (before a word) and close (after one)."""
    opens = [i for i in range(inner + 1) if words[i] not in ("and", "or")]
    return opens, [i for i in range(inner, len(words)) if words[i] in LITERALS]


def _parenthesise(words: Words, opens: Sequence[int], closes: Sequence[int]) -> Words:
    pieces = (["("] * opens.count(i) + [word] + [")"] * closes.count(i) for i, word in enumerate(words))
    return tuple(word for piece in pieces for word in piece)


def _expressions(operators: str, length: int, depth: int) -> Iterator[Words]:
    """Every expression of a cell, once."""
    for words in _flat_expressions(operators, length):
        if not depth:
            yield words
            continue
        for inner in _slots(words, 0)[1]:
            opens, closes = _slots(words, inner)
            for first in combinations_with_replacement(opens, depth):
                for last in combinations_with_replacement(closes, depth - 1):
                    yield _parenthesise(words, first, (inner, *last))


def _draw(operators: str, length: int, depth: int, rng: random.Random, value: bool | None = None) -> Words:
    value = rng.random() < 0.5 if value is None else value
    while True:
        words = rng.choice(_flat_expressions(operators, length))
        if depth:
            inner = rng.choice(_slots(words, 0)[1])
            opens, closes = _slots(words, inner)
            words = _parenthesise(words, rng.choices(opens, k=depth), [inner, *rng.choices(closes, k=depth - 1)])
        if _value(words) == value:
            return words


def _boolean_problem(operators: str, length: int, depth: int, rng: random.Random) -> Problem:
    return _as_problem(_draw(operators, length, depth, rng))


def _as_problem(words: Words) -> Problem:
    return Problem(" ".join(words) + " is", str(_value(words)))


def _value(words: Words) -> bool:
    return bool(eval(" ".join(words)))  # Every word is a constant of this module. A user's text never gets here.


def _flat(words: Words) -> Words:
    return tuple(word for word in words if word not in ("(", ")"))


# These tables and the worked examples are model-written. Each action belongs to exactly one of the sports.
ATHLETES = {
    "American football": (
        "Tom Brady", "Peyton Manning", "Patrick Mahomes", "Jerry Rice", "Drew Brees",
        "Aaron Rodgers", "Emmitt Smith", "Rob Gronkowski", "Joe Montana", "Travis Kelce",
    ),
    "baseball": (
        "Babe Ruth", "Derek Jeter", "Mike Trout", "Shohei Ohtani", "Albert Pujols",
        "Hank Aaron", "Aaron Judge", "Ichiro Suzuki", "Willie Mays", "David Ortiz",
    ),
    "basketball": (
        "LeBron James", "Kobe Bryant", "Stephen Curry", "Kevin Durant", "Larry Bird",
        "Tim Duncan", "Dirk Nowitzki", "Diana Taurasi", "Magic Johnson", "Shaquille O'Neal",
    ),
    "ice hockey": (
        "Wayne Gretzky", "Sidney Crosby", "Alex Ovechkin", "Connor McDavid", "Mario Lemieux",
        "Bobby Orr", "Gordie Howe", "Jaromir Jagr", "Mark Messier", "Steve Yzerman",
    ),
    "soccer": (
        "Lionel Messi", "Cristiano Ronaldo", "Diego Maradona", "David Beckham", "Zinedine Zidane",
        "Megan Rapinoe", "Thierry Henry", "Mohamed Salah", "Wayne Rooney", "Mia Hamm",
    ),
    "tennis": (
        "Roger Federer", "Serena Williams", "Rafael Nadal", "Novak Djokovic", "Steffi Graf",
        "Andre Agassi", "Pete Sampras", "Naomi Osaka", "Andy Murray", "Maria Sharapova",
    ),
}  # fmt: skip
ACTIONS = {
    "American football": (
        "reached the end zone", "fumbled on third down", "gained twelve yards on the drive",
        "was tackled at the line of scrimmage", "converted a fourth down", "broke the huddle",
        "recovered an onside kick", "ran a play-action fake", "earned a first down", "won the Super Bowl",
    ),
    "baseball": (
        "homered to left field", "slid into second base", "struck out in the ninth inning",
        "laid down a sacrifice bunt", "rounded third base", "flied out to the shortstop",
        "batted with the bases loaded", "swung at a curveball", "drove in two runs", "won the World Series",
    ),
    "basketball": (
        "sank both free throws", "dunked on the fast break", "drained a corner three-pointer",
        "finished an alley-oop", "recorded a triple-double", "made a layup off the backboard",
        "was whistled for traveling", "won the jump ball", "hit a fadeaway jumper", "hung on the rim",
    ),
    "ice hockey": (
        "fired a slap shot", "won the face-off", "carried the puck over the blue line",
        "was penalized for high-sticking", "scored a short-handed goal", "was called for icing",
        "took a cross-check into the boards", "deked the goaltender", "dumped the puck in",
        "sharpened a skate",
    ),
    "soccer": (
        "curled in a corner kick", "headed the ball past the goalkeeper", "scored with a bicycle kick",
        "was booked for a handball", "took a quick throw-in", "nutmegged the center back",
        "equalized in stoppage time", "bent a free kick over the wall", "chipped the keeper",
        "was sent off after a second yellow card",
    ),
    "tennis": (
        "served an ace", "double-faulted at deuce", "won the second-set tiebreak", "saved three break points",
        "hit a forehand down the line", "held serve to love", "changed rackets between sets",
        "was called for a foot fault", "rallied from the baseline", "won Wimbledon",
    ),
}  # fmt: skip


def _question(athlete: str, action: str) -> str:
    return f'Is the following sentence plausible? "{athlete} {action}."'


WORKED = (
    Problem(
        _question("Venus Williams", "sliced a second serve out wide"),
        "yes",
        reasoning="Venus Williams plays tennis. A second serve belongs to tennis.",
    ),
    Problem(
        _question("Harry Kane", "threw a knuckleball from the mound"),
        "no",
        reasoning="Harry Kane plays soccer. Throwing from the mound belongs to baseball.",
    ),
    Problem(
        _question("Scottie Pippen", "scored off a pick and roll"),
        "yes",
        reasoning="Scottie Pippen plays basketball. The pick and roll belongs to basketball.",
    ),
)
SPORTS_PROMPTING = Prompting(
    instruction="Say whether each sentence about an athlete is plausible. Answer yes or no.",
    template=QA_TEMPLATE,
    separator=QA_SEPARATOR,
    style="few-shot",
    worked=WORKED,
    choices=("yes", "no"),
)


def sports(*, random_cells: int = 5, seed: int = 0) -> Task:
    """Whether a sentence such as "Roger Federer served an ace." is plausible, after three worked examples.

    There are 1,200 sentences, half of them plausible, split at random into disjoint cells.
    """
    problems = []
    names = list(ATHLETES)
    for home, sport in enumerate(names):
        for turn, action in enumerate(ACTIONS[sport]):
            for rank, athlete in enumerate(ATHLETES[sport]):
                # A rotation makes each athlete and each action plausible exactly half the time, so that
                # neither gives the answer away alone.
                other = names[(home + 1 + (turn + rank) % (len(names) - 1)) % len(names)]
                problems.append(Problem(_question(athlete, action), "yes"))
                problems.append(Problem(_question(athlete, ACTIONS[other][turn]), "no"))
    return split_at_random(Task("sports", [Subtask("all", problems)], prompting=SPORTS_PROMPTING), random_cells, seed)
