"""What the driver and a tool's process say to each other, as JSON. Every environment can import this."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

STEPS = 5
Scores = dict[str, float]
"""By edgewise's names for the edges, and with its sign."""
Raw = TypeVar("Raw")


class Pair(NamedTuple):
    """Two prompts of equally many tokens, and two answers of one token each."""

    clean: str
    corrupted: str
    answer: str
    wrong_answer: str


WARM_UP = Pair("A cat", "A dog", " sat", " ran")


@dataclass(frozen=True)
class Job:
    task: str
    method: str
    """`eap-ig`, `eap`, `training` or `sliced training`."""
    metric: str = ""
    n: int = 0
    pairs: Sequence[Pair] = ()
    """Empty for edgewise, which goes first and hands back the pairs that it scored."""


@dataclass(frozen=True)
class Result:
    seconds: float
    """For a pair, or for a step of training."""
    peak_gib: float
    scores: dict[str, Scores] = field(default_factory=dict)
    """By metric."""
    pairs: Sequence[Pair] = ()
    rounds: Sequence[float] = ()
    """The seconds of each, where `seconds` is their median."""


def serve(measure: Callable[[Job], Result]) -> None:
    """A tool's `main`: read a job from standard input, and write its result to the file named by the argument."""
    job = json.load(sys.stdin)
    result = measure(Job(**job | {"pairs": [Pair(*pair) for pair in job["pairs"]]}))
    Path(sys.argv[1]).write_text(json.dumps(asdict(result)))


def timed(score: Callable[[Sequence[Pair]], Raw], pairs: Sequence[Pair]) -> tuple[float, Raw]:
    """Seconds for each pair in one call, after a call on a tiny pair has done any lazy loading; and what it gave."""
    score([WARM_UP])
    started = time.perf_counter()
    raw = score(pairs)
    return (time.perf_counter() - started) / len(pairs), raw


def batches(pairs: Sequence[Pair], tokenizer: Any, tokens: int) -> Iterator[list[Pair]]:
    """Pairs of one length, so that nothing is spent on padding: as many as fit in `tokens`, and at least one."""

    def length(pair: Pair) -> int:
        return 1 + len(tokenizer.tokenize(pair.clean))

    for width, group in groupby(sorted(pairs, key=length), length):
        equal, size = list(group), max(1, tokens // width)
        yield from (equal[i : i + size] for i in range(0, len(equal), size))


def token(tokenizer: Any, answer: str) -> int:
    (only,) = tokenizer.encode(answer, add_special_tokens=False)
    return only
