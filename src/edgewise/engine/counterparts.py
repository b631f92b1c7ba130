"""Which token of the corrupted input each clean token stands against.

Both inputs run as they were written. An ablated edge then carries, at each clean token, what its source gave at that
token's counterpart. Inputs of one length line up by position. In others:

1. The last tokens line up, since the prediction is read there.
2. So does the text that both have: their start, their end, and runs of tokens in between.
3. The spans that differ line up at their ends. Spare clean tokens stand against the first token of the corrupted span,
   or against the token after it if it is empty. Spare corrupted tokens act through the later ones that read them.

`Outputs.unmatched` in models/transformer.py says which edges carry what the counterparts leave out.
"""

from difflib import Match, SequenceMatcher
from functools import lru_cache
from itertools import pairwise

from edgewise.models.tokenizer import Tokens, common_length

Positions = tuple[int, ...]

SHARED_RUN = 3  # shorter runs of equal tokens turn up by chance, as in two random numbers


@lru_cache(maxsize=4096)
def counterparts(clean: Tokens, corrupted: Tokens) -> Positions:
    """A position in `corrupted` for each token of `clean`. They never decrease."""
    if len(clean) == len(corrupted):
        return tuple(range(len(clean)))
    places: list[int] = []
    span_start = 0
    for match in _shared_text(clean[:-1], corrupted[:-1]):
        places += [max(match.b - back, span_start) for back in range(match.a - len(places), 0, -1)]
        span_start = match.b + match.size
        places += range(match.b, span_start)
    return (*places, len(corrupted) - 1)


def counterparts_around(clean: Tokens, corrupted: Tokens, ours: int, theirs: int) -> Positions:
    """For an encoder, which is read at the position `ours` of the clean text and at `theirs` of the corrupted one."""
    before = counterparts(clean[: ours + 1], corrupted[: theirs + 1])
    rest, other = clean[ours + 1 :], corrupted[theirs + 1 :]
    after = [theirs + 1 + at for at in counterparts(rest, other)] if rest and other else [theirs] * len(rest)
    return (*before, *after)


def _shared_text(clean: Tokens, corrupted: Tokens) -> list[Match]:
    """Runs of tokens that both have, in order. The first starts both, and the last ends both. Those may be empty."""
    head = common_length(clean, corrupted)
    tail = common_length(clean[head:][::-1], corrupted[head:][::-1])
    matcher = SequenceMatcher(None, clean[head : len(clean) - tail], corrupted[head : len(corrupted) - tail], False)
    matches = [Match(0, 0, head), Match(len(clean) - tail, len(corrupted) - tail, tail)]
    for a, b, size in sorted(matcher.get_matching_blocks()[:-1], key=lambda match: -match.size):
        tried = sorted([*matches, Match(head + a, head + b, size)])
        gaps = [(y.a - x.a - x.size, y.b - x.b - x.size) for x, y in pairwise(tried)]
        is_one_way = sum(abs(room - span) for room, span in gaps) == abs(len(corrupted) - len(clean))
        # The 1 that 12 shares with 315 is chance, and no reason to take the 3 for an added span.
        if size >= SHARED_RUN or (is_one_way and all(bool(room) == bool(span) for room, span in gaps)):
            matches = tried
    return matches
