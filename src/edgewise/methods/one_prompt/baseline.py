"""The contrast of a prompt that was given none: the same prompt, with the tokens that decide the answer swapped.

1. The candidates are the words that surprise the model most, up to half of the tokens. Punctuation and English
   function words are never among them. The rest are mostly grammar.
2. A token's stand-ins are its nearest neighbours among the embeddings, which are mostly words of the same kind.
3. Swaps are tried one at a time. A good one lowers the answer's odds, and leaves those of the other tokens alone. So
   it changes what is known ("France" to "England"), and not what is asked ("capital" to "cash").
4. The best swaps at different tokens are made together, until the answer's log-odds have fallen by 2 and it
   is no longer the likeliest.

If that hardly moves the answer, the other tokens are tried too.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from edgewise.engine.batches import in_turns
from edgewise.methods.one_prompt.runs import PromptRun, log_odds
from edgewise.models.decoder.generation import log_probabilities
from edgewise.models.loading.language_model import LanguageModel
from edgewise.models.tensors import widen
from edgewise.models.tokenizer import Tokenizer, Tokens

_ENOUGH, _LITTLE, _NOTHING = 2.0, 1.0, 0.3  # falls in log-odds
_NEIGHBOURS, _POSITIONS, _TRIED = 64, 7, 28
_HARMLESS = 0.25  # a KL divergence, which keeps a swap that changes almost nothing from counting as the best
_ROWS_AT_ONCE = 16_384
_FUNCTION_WORDS = frozenset(
    "the an this that of to in on at for with by from as and or but if then when while after once what which who how "  # noqa: SIM905
    "is are was were be been has have had do does did will it".split()
)
"""The first word of a text is always a surprise, and is often one of these."""


class _Outcome(NamedTuple):
    """Of some swaps. A better one is larger."""

    suffices: bool
    merit: float
    """The fall, over the KL divergence among the tokens that are neither run's answer."""
    fall: float
    """In the answer's log-odds."""


def swapped_row(model: LanguageModel, run: PromptRun, text: range) -> Tokens:
    """`text` are the positions that the user wrote. If no token has a stand-in, this is the run's own row."""
    row, tokenizer = run.row, model.tokenizer
    expected = [-torch.inf, *(log_probabilities(run.model, row[: text.stop]) if text.stop > 1 else ())]
    words = sorted((i for i in text if not _is_grammar(tokenizer.spelling(row[i]))), key=expected.__getitem__)
    candidates, best, made = words[: (len(text) + 1) // 2], _Outcome(False, 0, -torch.inf), dict[int, int]()
    for positions in filter(None, [candidates, [i for i in text if i not in candidates]]):
        for position, token in _best_swaps(model, run, text, positions).items():
            tried = made | {position: token}
            if not best.suffices and _is_as_written(_with(row, tried), row, text, tokenizer):
                (outcome,) = _outcomes(run, [tried])
                best, made = (outcome, tried) if outcome.fall > best.fall + _NOTHING else (best, made)
        if best.fall >= _LITTLE:
            break
    return _with(row, made)


def _is_grammar(spelling: str) -> bool:
    return not any(map(str.isalnum, spelling)) or spelling.strip().casefold() in _FUNCTION_WORDS


def _best_swaps(model: LanguageModel, run: PromptRun, text: range, positions: list[int]) -> dict[int, int]:
    """Each position's best stand-in, the best first."""
    swaps = list(islice(_likeliest_swaps(model, run, text, positions), _TRIED))
    swaps = [swaps[i] for i in run.affordable([position - run.start for position, _ in swaps])]
    best: dict[int, int] = {}
    for _, swap in sorted(zip(_outcomes(run, [dict([swap]) for swap in swaps]), swaps, strict=True), reverse=True):
        best.setdefault(*swap)
    return best


def _outcomes(run: PromptRun, swaps: Sequence[Mapping[int, int]]) -> Iterator[_Outcome]:
    for logits in run.logits_of(run.rewritten([_with(run.row, each) for each in swaps])):
        theirs, ours = logits[:, 0], run.logits[:1].expand(len(logits), -1)
        gainers = (theirs.softmax(-1) - ours.softmax(-1)).argmax(-1)
        answers = torch.stack([gainers, torch.full_like(gainers, run.answer[0])], 1)
        log_p, log_q = (x.scatter(1, answers, torch.finfo(x.dtype).min / 4).log_softmax(-1) for x in (ours, theirs))
        fall, spill = run.log_odds - log_odds(logits, run.answer), (log_p.exp() * (log_p - log_q)).sum(-1)
        is_beaten = (logits.argmax(-1) != gainers.new_tensor(run.answer)).any(-1)
        merit = fall.clamp(max=3 * _ENOUGH) / (spill + _HARMLESS)
        yield from map(_Outcome, (is_beaten & (fall >= _ENOUGH)).tolist(), merit.tolist(), fall.tolist())


def _likeliest_swaps(model: LanguageModel, run: PromptRun, text: range, among: list[int]) -> Iterator[tuple[int, int]]:
    """At the positions with the largest gradient, the nearest stand-in of each, and then the next nearest."""
    row, tokenizer, sizes = run.row, model.tokenizer, run.gradients["input"].norm(dim=-1).tolist()
    positions = sorted(among, key=lambda position: -sizes[position - run.start])[:_POSITIONS]
    table = model.source.get_input_embeddings().weight[: min(tokenizer.vocab, len(tokenizer.inner))]
    taken = {*row, *run.answer} if len(table) > _NEIGHBOURS else set()  # a toy language has none to spare

    def swaps_at(position: int, neighbours: list[int]) -> Iterator[tuple[int, int]]:
        for other in (x for x in neighbours if x not in taken and _is_another_word(x, row[position], tokenizer)):
            if _is_as_written(_with(row, {position: other}), row, text, tokenizer):
                yield position, other

    by_position = map(swaps_at, positions, _nearest(table, [row[position] for position in positions]))
    return in_turns(by_position)


def _nearest(table: Tensor, tokens: list[int]) -> list[list[int]]:
    """By the cosine of their embeddings, less the mean embedding."""
    mean = torch.stack([widen(rows).sum(0) for rows in table.split(_ROWS_AT_ONCE)]).sum(0) / len(table)
    own = widen(table[tokens]) - mean
    cosines = [own @ functional.normalize(widen(rows) - mean).T for rows in table.split(_ROWS_AT_ONCE)]
    return torch.cat(cosines, 1).topk(min(_NEIGHBOURS, len(table))).indices.tolist()


def _is_another_word(token: int, own: int, tokenizer: Tokenizer) -> bool:
    """With the same space before it and the same case, and no mere form of the word, as "German" is of "Germany"."""
    new, old = (re.sub("<0x..>", "\N{REPLACEMENT CHARACTER}", tokenizer.spelling(x)) for x in (token, own))
    is_alike = new.startswith(" ") == old.startswith(" ") and new.islower() == old.islower()
    short, long = sorted((new.strip().casefold(), old.strip().casefold()), key=len)
    is_a_form = long.startswith(short) and short.isalpha() and (short == long or len(short) > 2)
    return is_alike and not is_a_form and token not in tokenizer.inner.all_special_ids


def _is_as_written(swapped: Tokens, row: Tokens, text: range, tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer would give these tokens for their text, where it does so for the prompt's own."""

    def is_read_back(tokens: Tokens) -> bool:
        own = tokens[text.start : text.stop]
        return tokenizer.bare(tokenizer.decode(own)) == own

    return is_read_back(swapped) or not is_read_back(row)


def _with(row: Tokens, swaps: Mapping[int, int]) -> Tokens:
    return tuple(swaps.get(position, token) for position, token in enumerate(row))
