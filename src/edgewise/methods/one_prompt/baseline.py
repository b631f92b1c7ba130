"""The contrast of a prompt that was given none: the same prompt, with the tokens that decide the answer swapped.

1. A token's stand-ins are its nearest neighbours among the embeddings, which are mostly words of the same kind.
2. The likeliest swaps are tried one at a time. A good one lowers the answer's odds, and leaves the order of the other
   tokens alone. So it changes what is known ("France" to "Germany"), and not what is asked ("capital" to "financial").
3. The best swaps at different tokens are made together, until the answer's log-odds have fallen by `ENOUGH`.
"""

from collections.abc import Iterator, Mapping
from itertools import chain, islice, zip_longest

import torch
from torch import Tensor
from torch.nn import functional

from edgewise.methods.one_prompt.runs import PromptRun, log_odds
from edgewise.models.loading.language_model import LanguageModel
from edgewise.models.tensors import FinalStream, widen
from edgewise.models.tokenizer import Tokenizer, Tokens

ENOUGH = 3.0
"""In log-odds, which makes the answer's odds 20 times as low."""
_NEIGHBOURS, _POSITIONS, _TRIED, _MOST_SWAPS = 64, 10, 30, 8
_HARMLESS = 0.25  # a KL divergence, which keeps a swap that changes almost nothing from counting as the best
_ROWS_AT_ONCE = 16_384


def swapped_row(model: LanguageModel, run: PromptRun, text: range) -> Tokens:
    """`text` are the positions that the user wrote. If no token has a stand-in, this is the run's own row."""
    row, tokenizer = run.row, model.tokenizer
    swaps = list(islice(_likeliest_swaps(model, run, text), _TRIED))
    swaps = [swaps[i] for i in run.affordable([position - run.start for position, _ in swaps])]
    merits = _merits(run, run.rewritten([_with(row, {position: token}) for position, token in swaps]))
    best: dict[int, int] = {}
    for _, (position, token) in sorted(zip(merits, swaps, strict=True), reverse=True):
        best.setdefault(position, token)
    lowest, made = torch.inf, dict[int, int]()
    for position in list(best)[:_MOST_SWAPS]:
        tried = made | {position: best[position]}
        if _is_as_written(_with(row, tried), row, text, tokenizer):
            (value,) = run.log_odds_of(run.rewritten([_with(row, tried)]))
            if value < lowest - (ENOUGH / 10 if made else 0):
                lowest, made = value, tried
        if run.log_odds - lowest >= ENOUGH:
            break
    return _with(row, made)


def _merits(run: PromptRun, finals: FinalStream) -> Iterator[float]:
    """The fall in the answer's log-odds, over the KL divergence among the tokens that are neither run's answer."""
    for logits in run.logits_of(finals):
        theirs, ours = logits[:, 0], run.logits[:1].expand(len(logits), -1)
        gainers = (theirs.softmax(-1) - ours.softmax(-1)).argmax(-1)
        answers = torch.stack([gainers, torch.full_like(gainers, run.answer[0])], 1)
        log_p, log_q = (x.scatter(1, answers, torch.finfo(x.dtype).min / 4).log_softmax(-1) for x in (ours, theirs))
        fall, spill = run.log_odds - log_odds(logits, run.answer), (log_p.exp() * (log_p - log_q)).sum(-1)
        yield from (fall.clamp(max=2 * ENOUGH) / (spill + _HARMLESS)).tolist()


def _likeliest_swaps(model: LanguageModel, run: PromptRun, text: range) -> Iterator[tuple[int, int]]:
    """At the positions with the largest gradient, the nearest stand-in of each, and then the next nearest."""
    row, tokenizer, sizes = run.row, model.tokenizer, run.gradients["input"].norm(dim=-1).tolist()
    positions = sorted(text, key=lambda position: -sizes[position - run.start])[:_POSITIONS]
    table = model.source.get_input_embeddings().weight[: min(tokenizer.vocab, len(tokenizer.inner))]

    def swaps_at(position: int, neighbours: list[int]) -> Iterator[tuple[int, int]]:
        for other in (x for x in neighbours if _is_another_word(x, row[position], tokenizer)):
            if _is_as_written(_with(row, {position: other}), row, text, tokenizer):
                yield position, other

    by_position = map(swaps_at, positions, _nearest(table, [row[position] for position in positions]))
    return filter(None, chain.from_iterable(zip_longest(*by_position)))


def _nearest(table: Tensor, tokens: list[int]) -> list[list[int]]:
    """By the cosine of their embeddings, less the mean embedding."""
    mean = torch.stack([widen(rows).sum(0) for rows in table.split(_ROWS_AT_ONCE)]).sum(0) / len(table)
    own = widen(table[tokens]) - mean
    cosines = [own @ functional.normalize(widen(rows) - mean).T for rows in table.split(_ROWS_AT_ONCE)]
    return torch.cat(cosines, 1).topk(min(_NEIGHBOURS, len(table))).indices.tolist()


def _is_another_word(token: int, own: int, tokenizer: Tokenizer) -> bool:
    """With the same space before it, the same case, and other letters."""
    new, old = tokenizer.spelling(token), tokenizer.spelling(own)
    is_alike = new.startswith(" ") == old.startswith(" ") and new.islower() == old.islower()
    return is_alike and new.casefold() != old.casefold() and token not in tokenizer.inner.all_special_ids


def _is_as_written(swapped: Tokens, row: Tokens, text: range, tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer would give these tokens for their text, where it does so for the prompt's own."""

    def is_read_back(tokens: Tokens) -> bool:
        own = tokens[text.start : text.stop]
        return tokenizer.bare(tokenizer.decode(own)) == own

    return is_read_back(swapped) or not is_read_back(row)


def _with(row: Tokens, swaps: Mapping[int, int]) -> Tokens:
    return tuple(swaps.get(position, token) for position, token in enumerate(row))
