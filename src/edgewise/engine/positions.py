"""The roles of a pair's tokens, so that tokens which play the same role in different pairs are taken together.

A patch at a position means something only if the clean and the corrupted prompt have the same word there, or words
that were swapped for each other. A mean over pairs means something only if that position plays one role in them all.

A task with named spans goes by those, and the tokens between two spans are named after the earlier one. Otherwise
tokens are counted from the prompt's end, where −1 is its last token, and +1 the first token of the answer.

Under the default ablation, the tokens before a pair's first difference have no position. The positions' scores add up
to their edge's under `eap` and `eap-ig`. Under `fisher` and `exact` they do not, since positions also act together.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import groupby, pairwise
from statistics import fmean

from edgewise.engine.pairs import SHARED_RUN, Pair
from edgewise.errors import EdgewiseError
from edgewise.models.tokenizer import Tokenizer, common_length
from edgewise.tasks.examples import MAX_SPANS, Example, Spans, TokenId

Column = list[list[int]]
"""For each pair, the positions of the tokens that are patched together."""
TokenNames = tuple[str, ...]
"""A position's name for each token of a pair."""
LAST_TOKEN, ANSWER = "last token", "answer"
MOST_COUNTED = 24
"""Tokens that are further from the prompt's end count as one position, which bounds the memory and the charts."""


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


def from_the_end(pair: Pair) -> TokenNames:
    def name(offset: int) -> str:
        if abs(offset) > MOST_COUNTED:
            return "earlier" if offset < 0 else "later"
        return f"{offset:+}".replace("-", "−")

    return tuple(map(name, [*range(-pair.prompt_length, 0), *range(1, len(pair.answer))]))


def by_role(pairs: Sequence[Pair]) -> dict[Pair, TokenNames]:
    """Where there are no spans: offsets if those play one role in all the pairs, and otherwise the prompts' parts."""
    if share_positions(pairs) or not all(map(swapped_positions, pairs)):
        return {pair: from_the_end(pair) for pair in pairs}
    names = {pair: ["before the swap"] * len(pair.clean) for pair in pairs}
    for name, column in parts_of(pairs).items():
        for pair, positions in zip(pairs, column, strict=True):
            for at in positions:
                names[pair][at] = name
    return {pair: tuple(own) for pair, own in names.items()}


def by_spans(pair: Pair, example: Example, tokenizer: Tokenizer) -> TokenNames:
    prompt = example.clean if isinstance(example.answer, TokenId) else example.clean.rstrip(" ")
    tokens, named = tokenizer.encode(prompt), dict[int, str]()
    if isinstance(example.spans, Spans):
        named = _named_tokens(example.spans, prompt, len(tokens), tokenizer)
    # An answer can take the prompt's last tokens, and reasoning can come between the two.
    kept = min(common_length(tokens, pair.clean), pair.prompt_length)
    names, between = [], f"before {named[min(named)]}" if named else "other tokens"
    for at in range(pair.prompt_length):
        if at < kept and at in named:
            names.append(named[at])
            between = f"after {named[at]}"
        else:
            names.append(LAST_TOKEN if at == pair.prompt_length - 1 else between if at < kept else "after the prompt")
    return (*names, *[ANSWER] * (len(pair.answer) - 1))


def _named_tokens(spans: Spans, prompt: str, n_tokens: int, tokenizer: Tokenizer) -> dict[int, str]:
    """The span of each token that is in one. A token that holds some of two spans is the later one's."""
    text = spans.text.strip()  # a template may have trimmed it
    if (start := prompt.rfind(text)) < 0:
        raise spans.error("cannot be placed, since the prompt that the model is given does not hold that text.")
    offsets = tokenizer.offsets(prompt)

    def tokens_at(first: int, stop: int) -> list[int]:
        # Counted from the end, since a BOS may have been put first.
        return [n_tokens - len(offsets) + i for i, (a, b) in enumerate(offsets) if a < stop and first < max(b, a + 1)]

    if (names := spans.token_names) is not None:
        return _one_name_each(spans, names, tokens_at(start, start + len(text)))
    start -= spans.text.index(text)
    covered = spans.characters().items()
    return {at: name for name, span in covered for at in tokens_at(start + span.start, start + span.stop)}


def _one_name_each(spans: Spans, names: Sequence[str], tokens: Sequence[int]) -> dict[int, str]:
    """Neighbours with one name are one span. A name that comes again later, such as a comma, is numbered."""
    if len(names) - len(tokens) not in (0, 1):  # the first name may be that of a BOS
        raise spans.error(
            f"name {len(names)} tokens, and this model's tokenizer makes {len(tokens)} of the prompt. "
            "Give each span's text instead, as in: subject=Mary; verb=gave"
        )
    numbered, seen = [], Counter[str]()
    for name, run in groupby(names[len(names) - len(tokens) :]):
        seen[name] += 1
        numbered += [name if seen[name] == 1 else f"{name} ({seen[name]})"] * len(list(run))
    return dict(zip(tokens, numbered, strict=True))


def in_order(named: Iterable[tuple[Pair, TokenNames, int]]) -> list[str]:
    """The names of each pair's tokens from some token on, ordered by their mean distance from the prompt's end."""
    offsets: Mapping[str, list[int]] = defaultdict(list)
    for pair, names, first in named:
        for at in range(first, len(names)):
            offsets[names[at]].append(at - pair.prompt_length)
    if len(offsets) > 2 * MAX_SPANS:
        raise EdgewiseError(
            f"The spans divide the prompts into {len(offsets):,} positions, past the limit of {2 * MAX_SPANS}. "
            "A span's name is its role, such as subject, and should be the same in every example."
        )
    means = {name: fmean(own) for name, own in offsets.items()}

    def place(name: str) -> tuple[float, int]:
        """Only the longer prompts may have tokens after a span, whose own mean would then come before the span's."""
        word, _, span = name.partition(" ")
        if word in ("after", "before") and span in means:
            return means[span], 1 if word == "after" else -1
        return means[name], 0

    return sorted(offsets, key=place)


def share_spans(pairs: Sequence[Pair], token_names: Mapping[Pair, TokenNames]) -> bool:
    """Whether each position from the first difference on, counted from the prompt's end, has one name in all pairs."""
    first = min(pair.start - pair.prompt_length for pair in pairs)
    return len({token_names[pair][max(pair.prompt_length + first, 0) : pair.prompt_length] for pair in pairs}) == 1


def span_columns(pairs: Sequence[Pair], token_names: Mapping[Pair, TokenNames]) -> dict[str, Column]:
    """For each position, each pair's tokens there. Those before a pair's first difference are left out."""
    return {
        name: [[at for at in range(p.start, len(p.clean)) if token_names[p][at] == name] for p in pairs]
        for name in in_order((pair, token_names[pair], pair.start) for pair in pairs)
    }
