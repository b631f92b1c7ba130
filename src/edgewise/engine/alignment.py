"""Lining tokens up for activation patching: within a pair, and from one pair to the next.

A patch at a position means something only if the clean and the corrupted prompt have the same word there, or words
that were swapped for each other. A mean over pairs means something only if that position plays one role in them all.
"""

from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import groupby, pairwise

from edgewise.engine.counterparts import SHARED_RUN
from edgewise.engine.pairs import Pair

Column = list[list[int]]
"""For each pair, the positions of the tokens that are patched together."""


def is_shifted(pair: Pair) -> bool:
    """Whether two prompts of one length share a run of text that stands at other positions in each."""
    if len(pair.clean) != len(pair.corrupted):
        return False
    clean, corrupted = (row[pair.start : pair.prompt_length] for row in (pair.clean, pair.corrupted))
    matches = SequenceMatcher(None, clean, corrupted, autojunk=False).get_matching_blocks()
    gained = sum(match.size for match in matches) - (len(clean) - len(swapped_positions(pair)))
    return gained > 1 and any(match.a != match.b and match.size >= SHARED_RUN for match in matches)


def share_positions(pairs: Sequence[Pair]) -> bool:
    """Whether a position, counted from the prompt's end, plays the same role in every pair.

    It does not if one pair has a swap where another has fixed text, or if no position is swapped in most pairs. A
    token that is swapped in any pair is not fixed text: a digit can be the same in two problems by chance.
    """
    swaps = [(pair, at) for pair in pairs for at in swapped_positions(pair)]
    variable = {token for pair, at in swaps for token in (pair.clean[at], pair.corrupted[pair.counterparts[at]])}
    counts = Counter(at - pair.prompt_length for pair, at in swaps)
    return 2 * max(counts.values(), default=len(pairs)) > len(pairs) and all(
        (at := pair.prompt_length + back) >= 0 and pair.clean[at] in variable for back in counts for pair in pairs
    )


def parts_of(pairs: Sequence[Pair]) -> dict[str, Column]:
    """The prompts' parts by role: each swapped span if all pairs have equally many, or else all swaps as one."""
    spans = [_spans(swapped_positions(pair)) for pair in pairs]
    count = len(spans[0]) if len(set(map(len, spans))) == 1 else 0
    parts: dict[str, Column] = {}
    for pair, pair_spans in zip(pairs, spans, strict=True):
        last, swapped = pair.prompt_length - 1, [at for span in pair_spans for at in span]
        if count > 1:
            named: dict[str, list[int]] = {}
            for number, (span, following) in enumerate(pairwise([*pair_spans, [last]]), 1):
                named |= {f"swap {number}": span, f"after swap {number}": list(range(span[-1] + 1, following[0]))}
        else:
            between = [at for at in range(swapped[0], swapped[-1]) if at not in swapped]
            named = {"swap": swapped, "between swaps": between, "after the swap": list(range(swapped[-1] + 1, last))}
        named |= {"last token": [last], "answer": list(range(last + 1, len(pair.clean)))}
        for name, positions in named.items():
            parts.setdefault(name, []).append(positions)
    return {name: positions for name, positions in parts.items() if any(positions)}


def swapped_positions(pair: Pair) -> list[int]:
    """The clean tokens that stand against another token, or that follow text which only one of the prompts has."""
    steps = enumerate(pairwise((-1, *pair.counterparts[: pair.prompt_length])))
    return [at for at, (before, place) in steps if pair.clean[at] != pair.corrupted[place] or place != before + 1]


def _spans(positions: Sequence[int]) -> list[list[int]]:
    return [[at for _, at in run] for _, run in groupby(enumerate(positions), lambda each: each[1] - each[0])]
