"""From an example's text to two token inputs, and which corrupted token each clean token stands against.

Both inputs run as they were written. An ablated edge then carries, at each clean token, what its source gave at that
token's counterpart. Inputs of one length line up by position. In others:

1. The last tokens line up, since the prediction is read there.
2. So does the text that both have: their start, their end, and runs of tokens in between.
3. The spans that differ line up at their ends. Spare clean tokens stand against the first token of the corrupted span,
   or against the token after it if it is empty. Spare corrupted tokens act through the later ones that read them.

`Outputs.unmatched` in models/tensors.py says which edges carry what the counterparts leave out.
"""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from difflib import Match, SequenceMatcher
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

from edgewise.errors import EdgewiseError
from edgewise.models.tokenizer import Tokenizer, Tokens, common_length
from edgewise.records import IfPresent, digest
from edgewise.tasks.examples import Example, TokenId

Dropped = Literal["identical", "unequal", "undecided"]
"""Why an example gives no pair: its prompts are the same tokens, or differ in length, or its answers are the same."""

UNKNOWN_CLASS = -1
"""The answer of a pair that has none, such as a classifier's example whose label is none of its classes."""
Positions = tuple[int, ...]
SHARED_RUN = 3  # shorter runs of equal tokens turn up by chance, as in two random numbers


class RowPlace(NamedTuple):
    """What a row of a list gives its pair."""

    cluster: int
    prompts: tuple[str, ...]


@dataclass(frozen=True)
class Pair:
    index: int
    """The example's number in its subtask."""
    clean: Tokens
    corrupted: Tokens
    answer: Tokens
    """What the last `len(answer)` positions of the clean input should predict. Only they are scored."""
    wrong: Tokens = ()
    """The wrong answer, from the same position on. For `prob-diff`, every token that counts against."""
    right: Tokens = ()
    """For `prob-diff`, every token that counts in favour."""
    resized: bool = False
    """Whether the two prompts were written with different numbers of tokens."""
    merged: bool = False
    """Whether the prompt's end shares a token with an answer, and so is scored as part of it."""
    inputs: IfPresent[tuple[str, str]] = field(default=None, compare=False)
    """The names of a classifier's clean and corrupted image or tensor, whose one token each is a digest of it."""
    _: KW_ONLY
    is_own_answer: IfPresent[bool] = None
    """Whether the example has no answer, so that `answer` is what the model replies."""
    subtask: str = ""
    block: int = 0
    """Scores are summed by block, and their noise is judged from how the blocks differ."""
    cluster: int = 0
    """Two pairs of a subtask are independent of each other only if this differs. A cluster lies in one block."""
    is_row: bool = False
    """Whether the example is a row of a list. One that a function draws is a fresh sample, even if it repeats."""
    prompts: tuple[str, ...] = ()
    """For a row, digests of its own prompts' text, which no tokenizer, shots or template changes."""

    def placed(self, subtask: str, n_blocks: int, row: RowPlace | None = None) -> "Pair":
        """This pair as a member of a subtask. Clusters go into the blocks in turn, and a draw is a cluster alone."""
        cluster, prompts = row or (self.index, ())
        block, is_row = cluster % n_blocks, row is not None
        return replace(self, subtask=subtask, block=block, cluster=cluster, is_row=is_row, prompts=prompts)

    @property
    def is_graded(self) -> bool:
        return not self.is_own_answer and UNKNOWN_CLASS not in self.answer

    @property
    def prompt_length(self) -> int:
        return len(self.clean) - len(self.answer) + 1

    @property
    def prompt_tokens(self) -> tuple[Tokens, Tokens]:
        """The clean and the corrupted input, without the answer that each goes on with."""
        return self.clean[: self.prompt_length], self.corrupted[: len(self.corrupted) - len(self.answer) + 1]

    @property
    def counterparts(self) -> Positions:
        """For each clean token, the position of the corrupted token that it stands against."""
        clean, corrupted = self.prompt_tokens
        return (*counterparts(clean, corrupted), *range(len(corrupted), len(self.corrupted)))

    @property
    def was_rewritten(self) -> bool:
        """Whether an earlier version stored this pair, with the corrupted prompt padded or cut to the clean one."""
        return self.resized and len(self.clean) == len(self.corrupted)

    @property
    def longest(self) -> int:
        return max(len(self.clean), len(self.corrupted))

    @property
    def start(self) -> int:
        """The first position that differs or is scored. Before it, no source's output differs."""
        return min(common_length(*self.prompt_tokens), self.prompt_length - 1)


def nearest_in_length(candidates: Iterable[Example], tokenizer: Tokenizer, metric: str) -> Example:
    """The first candidate whose two prompts are equally long, or else the nearest in length.

    A shorter corrupted prompt is preferred, since each of its tokens can then have a clean token against it.
    """
    ranked = []
    for example in candidates:
        if example.corrupted is None:
            return example
        inputs = _inputs(example, tokenizer, metric)
        faults: tuple[int, ...] = (True,)
        if inputs and inputs.clean != inputs.corrupted:
            excess = len(inputs.corrupted) - len(inputs.clean)
            faults = (False, inputs.merged and not inputs.right, excess > 0, abs(excess))
        if not any(faults):
            return example
        ranked.append((faults, example))
    return min(ranked, key=lambda entry: entry[0])[1]


def noisy_to_clean(
    index: int, example: Example, tokenizer: Tokenizer, metric: str, unequal: str, must_differ: bool = True
) -> Pair | Dropped:
    """With no corrupted prompt, the two inputs are the same until they are blanked.

    Zero and mean ablation change the clean run by themselves, so their two inputs need not differ.
    """
    if example.corrupted is None:
        return _against_itself(index, with_some_answer(example), tokenizer)
    inputs = _inputs(example, tokenizer, metric)
    if inputs is None:
        return "undecided"
    clean, corrupted = inputs.clean, inputs.corrupted
    if not clean:
        raise EdgewiseError("The prompt is empty, and there is no BOS to predict the answer from.")
    if not corrupted:
        raise EdgewiseError("The corrupted prompt has no token to predict the answer from. Give it some text.")
    if len(clean) != len(corrupted):
        if unequal == "error":
            raise EdgewiseError(
                f"The clean prompt has {len(clean)} tokens and the corrupted one {len(corrupted)}. "
                "Make them equally long, or set `unequal` to align or skip."
            )
        if unequal == "skip":
            return "unequal"
    if clean == corrupted and must_differ:
        return "identical"
    rows = clean + inputs.clean_tail, corrupted + inputs.corrupted_tail
    resized = len(clean) != len(corrupted)
    return Pair(index, *rows, inputs.answer, inputs.wrong, inputs.right, resized, inputs.merged)


def with_some_answer(example: Example) -> Example:
    """An example with no answer ends at its prompts for now. An answer that is a token's id adds nothing to them."""
    if example.has_answer:
        return example
    corrupted = example.corrupted and example.corrupted.rstrip(" ")
    return Example(example.clean.rstrip(" "), TokenId.of(0), corrupted=corrupted)


def _against_itself(index: int, example: Example, tokenizer: Tokenizer) -> Pair:
    if isinstance(example.answer, TokenId):
        prompt, answer = tokenizer.encode(example.clean), Tokens([example.answer.number])
    else:
        prompt, answer = tokenizer.split(example.clean, example.answer)
    if not prompt or not answer or answer[0] >= tokenizer.vocab:
        raise EdgewiseError(f"The model has no tokens for the prompt, or none of its own for {example.answer!r}.")
    return Pair(index, prompt + answer[:-1], prompt + answer[:-1], answer)


def with_reply(pair: Pair, reply: Tokens) -> Pair:
    """Both prompts go on with `reply`, which takes the answer's place."""
    clean, corrupted = (prompt + reply[:-1] for prompt in pair.prompt_tokens)
    return replace(pair, clean=clean, corrupted=corrupted, answer=reply)


def with_partner(pair: Pair, partner: Pair) -> Pair:
    """`pair`, with the clean prompt of `partner` as its corrupted one."""
    own, other = pair.prompt_tokens[0], partner.prompt_tokens[0]
    corrupted = other + pair.clean[len(own) :]
    return replace(pair, corrupted=corrupted, resized=len(own) != len(other), prompts=(digest(own), digest(other)))


def clean_to_clean(index: int, prompt: Tokens, response: Tokens, tokenizer: Tokenizer) -> Pair | Dropped:
    """The model's own response against as many pad tokens. Its last token is predicted, but never read."""
    read, blank = response[:-1], (tokenizer.pad,) * (len(response) - 1)
    return "identical" if read == blank else Pair(index, prompt + read, prompt + blank, response)


def with_blanks(pair: Pair, kept_at_start: int, kept_at_end: int, tokenizer: Tokenizer) -> Pair:
    stop = max(pair.prompt_length - kept_at_end, kept_at_start)
    padding = (tokenizer.pad,) * (stop - kept_at_start)
    return replace(pair, corrupted=pair.clean[:kept_at_start] + padding + pair.clean[stop:])


def cut_at_fork(pair: Pair) -> Pair | Dropped:
    """A pair of kl as one of logit-diff: both prompts go on with the tokens that the two answers start with."""
    fork = common_length(pair.answer, pair.wrong)
    if fork in (len(pair.answer), len(pair.wrong)):
        return "undecided"
    clean, corrupted = (prompt + pair.answer[:fork] for prompt in pair.prompt_tokens)
    return replace(pair, clean=clean, corrupted=corrupted, answer=(pair.answer[fork],), wrong=(pair.wrong[fork],))


@dataclass(frozen=True)
class _Inputs:
    """The two prompts, and the answer's tokens that follow each (its tail)."""

    clean: Tokens
    corrupted: Tokens
    answer: Tokens
    wrong: Tokens
    right: Tokens = ()
    clean_tail: Tokens = ()
    corrupted_tail: Tokens = ()
    merged: bool = False


def texts_to_encode(example: Example, metric: str) -> list[str]:
    """What `_inputs` will encode, for the tokenizer to read ahead. Any other text is encoded by itself."""
    if isinstance(example.answer, TokenId) or metric == "prob-diff" or not (example.has_answer and example.corrupted):
        return []
    clean, corrupted, wrong_answer = example.clean, str(example.corrupted), _wrong_answer(example)
    texts = [clean.rstrip(" "), corrupted.rstrip(" "), clean + example.answer, clean + wrong_answer]
    return texts if metric == "logit-diff" else [*texts, corrupted + wrong_answer]


def _wrong_answer(example: Example) -> str:
    return example.wrong_answer or next(iter(example.rejected), example.answer)


def _inputs(example: Example, tokenizer: Tokenizer, metric: str) -> _Inputs | None:
    """None if the metric compares two answers that no token tells apart."""
    example = with_some_answer(example)
    assert example.corrupted is not None
    if metric in ("logit-diff", "prob-diff") and not (example.wrong_answer or example.rejected):
        raise EdgewiseError(f"The metric {metric} needs a `wrong_answer`. Give one, or use the metric kl.")
    if isinstance(example.answer, TokenId):
        return _token_ids(example, tokenizer, metric)
    if metric == "prob-diff":
        return _answer_sets(example, tokenizer)

    wrong_answer = _wrong_answer(example)
    clean, answer = tokenizer.split(example.clean, example.answer)
    if not answer:
        raise EdgewiseError(f"The answer {example.answer!r} has no tokens of its own.")
    right, wrong = clean + answer, tokenizer.encode(example.clean + wrong_answer)
    fork = common_length(right, wrong)
    if metric == "logit-diff":
        if fork in (len(right), len(wrong)):
            return None
        clean = clean[:fork]
    # Where an answer merges with the prompt's last tokens (" 17" and "50"), both prompts end before those.
    merged = len(tokenizer.prompt(example.clean)) - len(clean)
    corrupted = tokenizer.prompt(example.corrupted)[: -merged or None]
    if metric == "logit-diff":
        shared = right[len(clean) : fork]
        return _Inputs(clean, corrupted, (right[fork],), (wrong[fork],), (), shared, shared, merged > 0)

    # The corrupted prompt continues with its own answer, if that is as long as the clean one.
    whole = tokenizer.encode(example.corrupted + wrong_answer)
    fits = whole[: len(corrupted)] == corrupted and len(whole) == len(corrupted) + len(answer)
    tail = whole[len(corrupted) :] if fits else answer
    against = wrong[len(clean) :] if fork >= len(clean) else tokenizer.bare(wrong_answer)
    return _Inputs(clean, corrupted, answer, against, (), answer[:-1], tail[:-1], merged > 0)


def _token_of(answer: TokenId, tokenizer: Tokenizer) -> int:
    if answer.number >= tokenizer.vocab:
        raise EdgewiseError(
            f"The token id {answer.number} is not among the model's {tokenizer.vocab:,}. The ids come from another "
            "tokenizer: use the model that they were made for, or give the answers as text."
        )
    return answer.number


def _token_ids(example: Example, tokenizer: Tokenizer, metric: str) -> _Inputs | None:
    """For answers that are token ids. The prompts keep any trailing space, since an id cannot take it."""
    wrong_answer = example.wrong_answer or example.answer
    assert isinstance(example.answer, TokenId) and isinstance(wrong_answer, TokenId)
    right, wrong = (_token_of(example.answer, tokenizer),), (_token_of(wrong_answer, tokenizer),)
    if right == wrong and metric in ("logit-diff", "prob-diff"):
        return None
    prompts = tokenizer.encode(example.clean), tokenizer.encode(str(example.corrupted))
    return _Inputs(*prompts, right, wrong, right if metric == "prob-diff" else ())


def _answer_sets(example: Example, tokenizer: Tokenizer) -> _Inputs | None:
    """The first token of each accepted and each rejected answer. One that starts both counts for neither."""
    answers = example.accepted or [example.answer], example.rejected or [str(example.wrong_answer)]
    prompt = tokenizer.stem(example.clean, [*answers[0], *answers[1]])
    merged = len(tokenizer.prompt(example.clean)) - len(prompt)
    space = example.clean[len(example.clean.rstrip(" ")) :]

    def first_tokens(answers: Sequence[str]) -> set[int]:
        # Where only a few answers merge with the prompt (" 17" and "00"), the prompt stands as it was given.
        rows = ((answer, tokenizer.encode(example.clean + answer)) for answer in answers)
        follows = ((text, row[len(prompt) :] if row[: len(prompt)] == prompt else ()) for text, row in rows)
        return {(rest or tokenizer.bare(space + text))[0] for text, rest in follows}

    accepted, rejected = map(first_tokens, answers)
    right, wrong = tuple(sorted(accepted - rejected)), tuple(sorted(rejected - accepted))
    if not right and not wrong:
        return None
    corrupted = tokenizer.prompt(str(example.corrupted))[: -merged or None]
    return _Inputs(prompt, corrupted, (min(right or accepted),), wrong, right, merged=merged > 0)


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
