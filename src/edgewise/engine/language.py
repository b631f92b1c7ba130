"""The engine of a language model. pairs.py makes its pairs, and responses.py gets its responses.

The floor is the circuit of ordinary text: the edges that matter whatever the task. Each of its pairs is built like a
task's. The two inputs start alike, differ in a few tokens, and end alike, and the last few tokens are scored. The
tokens that differ come from a second passage, which no other pair uses.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from random import Random
from statistics import fmean

from torch import Tensor

from edgewise.engine.pairs import (
    UNKNOWN_CLASS,
    Dropped,
    Pair,
    clean_to_clean,
    nearest_in_length,
    noisy_to_clean,
    texts_to_encode,
    with_blanks,
)
from edgewise.engine.protocol import FLOOR_PAIRS, Description, Engine, PairTexts, Response, T
from edgewise.engine.responses import prefers_answers, respond, tokens_to_complete, up_to_first_text
from edgewise.errors import EdgewiseError
from edgewise.models.decoder.attention import attention_from, attention_patterns, head_names
from edgewise.models.decoder.generation import log_probabilities
from edgewise.models.decoder.sublayers import Sublayer
from edgewise.models.decoder.tracing import TOLERANCE
from edgewise.models.loading.language_model import LanguageModel, bears_16_bits, load_model
from edgewise.models.quantised import KERNEL_TOLERANCE
from edgewise.models.tokenizer import Tokenizer, Tokens, common_length
from edgewise.options.groups import ModelSpec
from edgewise.progress import ProgressCallback
from edgewise.records import digest
from edgewise.tasks.examples import Example, TokenId
from edgewise.tasks.files.cells import starts_a_word
from edgewise.tasks.prompting import Prompting
from edgewise.text import counted, listed

_PASSAGE_TOKENS = 13
_PASSAGES = 2 * FLOOR_PAIRS
_CHAT_REQUEST = "Write a sentence about anything."
_JUDGED_ROWS, _SHOWN_IDS = 32, 6
_READS_WELL = 2.0
"""Nats above a blind guess, for each token of the prompts. GPT-2 gives 4 to 7, and random weights under 0."""
_MEND = "use the model that the ids were made for, or give the answers as text."


class LanguageEngine(Engine):
    model: LanguageModel

    @staticmethod
    def load(spec: ModelSpec, device: str | None) -> LanguageModel:
        if spec.scoring.layer_nodes:
            raise EdgewiseError("`layer_nodes` joins the channels of an MLP or a CNN. A transformer's nodes are heads.")
        return load_model(
            spec.source,
            spec.tokenizer,
            device=device,
            device_map=spec.hardware.device_map,
            dtype=spec.hardware.dtype,
            precise=spec.precise,
            bos=spec.scoring.bos,
            chat=spec.scoring.chat,
            random_seed=spec.scoring.seed if spec.scoring.random_weights else None,
            drawn_in=spec.drawn_in,
        )

    def pair(self, index: int, candidates: Iterable[Example]) -> tuple[Example, Pair | Dropped]:
        example, options = self.choose(candidates), self.options
        pair = noisy_to_clean(
            index, example, self.model.tokenizer, options.metric_name, options.unequal, options.needs_corrupted
        )
        if isinstance(pair, Pair):
            self.model.transformer.require_room(pair.longest)
        return example, pair

    def choose(self, candidates: Iterable[Example]) -> Example:
        return nearest_in_length(candidates, self.model.tokenizer, self.options.metric_name)

    def reading_ahead(self, items: Iterable[T], example_of: Callable[[T], Example]) -> Iterator[T]:
        metric = self.options.metric_name
        return self.model.tokenizer.reading_ahead(items, lambda each: texts_to_encode(example_of(each), metric))

    def reading_digest(self, prompt: str) -> str:
        return digest([self.model.tokenizer.prompt(prompt), sorted(self.model.tokenizer.ends)])

    def check_token_ids(self, examples: Sequence[Example], judge: bool) -> list[str]:
        model = self.model
        rows = [(each.clean, each.answer.number) for each in examples if isinstance(each.answer, TokenId)]
        if not rows:
            return []
        answers = (answer for each in examples for answer in (each.answer, each.wrong_answer))
        ids = list(dict.fromkeys(answer.number for answer in answers if isinstance(answer, TokenId)))
        if unknown := [number for number in ids if model.tokenizer.inner.convert_ids_to_tokens(number) is None]:
            raise EdgewiseError(f"The token id {unknown[0]} stands for no text in this model's tokenizer, so {_MEND}")
        texts = ", ".join(f"{number} as {model.tokenizer.spelling(number)!r}" for number in ids[:_SHOWN_IDS])
        reading = f"The answers are token ids. This model reads {texts}{', and so on' * (len(ids) > _SHOWN_IDS)}."
        sample = (
            rows if len(rows) <= _JUDGED_ROWS else [rows[i * len(rows) // _JUDGED_ROWS] for i in range(_JUDGED_ROWS)]
        )
        if judge and (fault := next(_signs_of_foreign_ids(model, sample), None)):
            raise EdgewiseError(f"{reading} {fault} They seem to come from another tokenizer, so {_MEND}")
        return [reading]

    def respond(
        self,
        examples: Sequence[Example],
        prompting: Prompting,
        limit: int | None,
        batch_tokens: int,
        on_progress: ProgressCallback,
        may_cut: Sequence[bool] = (),
    ) -> list[Response]:
        if self.options.is_own_response:  # the whole reply is scored, and not only its first word
            examples = [each if each.has_answer else replace(each, answer=" ") for each in examples]
        return respond(self.model, examples, prompting, self.options.chat, limit, batch_tokens, on_progress, may_cut)

    def prefers_answers(self, examples: Sequence[Example], batch_tokens: int) -> list[bool | None]:
        return prefers_answers(self.model, examples, batch_tokens)

    def completes_prompt(self, example: Example, prompting: Prompting) -> bool:
        return bool(tokens_to_complete(example, prompting, self.model.tokenizer))

    def choice_tokens(self, choices: Sequence[str]) -> list[Tokens]:
        bare = self.model.tokenizer.bare
        spellings = (tuple(bare(space + choice.lstrip(" "))[0] for choice in choices) for space in (" ", ""))
        return [tokens for tokens in spellings if tokens and len(set(tokens)) == len(choices)]

    def floor_pairs(self, lines: Sequence[str], blanked: Pair | None) -> tuple[str, list[Pair]]:
        """A toy language cannot spell the shipped text, and gets random strings. A user's text is never replaced."""
        options, tokenizer, context = self.options, self.model.tokenizer, self.model.transformer.context
        is_text = options.floor is not None or _can_spell(lines[0], tokenizer)
        passages = _passages_of(lines, tokenizer) if is_text else _random_passages(tokenizer)
        made = _floor_pairs(passages, tokenizer, context, chat=options.chat, own_response=options.is_own_response)
        pairs = list(made)
        name = "ordinary text" if is_text else "random strings"
        return name, _blanked_like(blanked, pairs, tokenizer) if blanked else pairs

    def describe(self, precise: bool = False) -> Description:
        model, date = self.model, self.model.tokenizer.chat_date if self.options.chat else None
        by_layer = groupby(model.transformer.sublayers, lambda sublayer: sublayer.name[1:])
        layers = [", ".join(map(_kind_of, sublayers)) for _, sublayers in by_layer]
        size, notices = sum(weight.numel() for weight in model.source.parameters()), list(self._notices(date, precise))
        return Description(layers, dict(model.traced.kept_whole), list(_checks(model)), size, notices, date)

    def differences_from_mib(self) -> Iterator[str]:
        model, options = self.model, self.options
        if model.transformer.has_norm_after_attention:
            yield (
                "This model has a norm after attention. edgewise ablates a head's share of that norm's output, and MIB "
                "ablates the head before the norm, so scores and faithfulness differ."
            )
        if model.tokenizer.bos is None:
            yield (
                "These prompts start with no BOS. MIB always puts one first, and uses EOS where the tokenizer has none."
            )
        if options.ablation != "corrupted" and model.transformer.embeds_positions:
            yield f"Here {options.ablation} ablation of `input` takes the position embeddings too. MIB leaves them in."
        if options.ablation == "mean":
            yield "The mean is over all the clean tokens. MIB's are taken from the last token, or position by position."
        if options.metric != "logit-diff":
            yield f"The metric is {options.metric_name}. MIB's CPR and CMD are under logit-diff."

    def texts_of(self, pair: Pair) -> PairTexts:
        decode, (prompt, corrupted) = self.model.tokenizer.decode, pair.prompt_tokens
        answer = "" if UNKNOWN_CLASS in pair.answer else decode(pair.answer, prompt)
        return PairTexts(decode(prompt), decode(corrupted), answer, answer)

    def spelling(self, output: int) -> str:
        return self.model.tokenizer.spelling(output)

    def tokens_of(self, pair: Pair) -> list[str]:
        return self.model.tokenizer.spellings(pair.clean)

    def start_of_answer(self, pair: Pair, written: str) -> str:
        return up_to_first_text(pair.answer, pair.prompt_tokens[0], self.model.tokenizer)[1]

    def head_names(self) -> list[str]:
        return head_names(self.model.transformer)

    def attention(self, pairs: Sequence[Pair], pooled: int) -> list[Tensor]:
        rows, n_scored = [pair.clean for pair in pairs], [len(pair.answer) for pair in pairs]
        return attention_patterns(self.model.transformer, rows, n_scored, pooled)

    def attention_from(
        self, pairs: Sequence[Pair], queries: Sequence[tuple[int, int]], heads: Sequence[str]
    ) -> dict[str, Tensor]:
        return attention_from(self.model.transformer, [pair.clean for pair in pairs], queries, heads)

    def _notices(self, date: str | None, precise: bool) -> Iterator[str]:
        dtype = self.model.dtype
        if kept_whole := self.model.traced.kept_whole:
            names, reason = listed(list(kept_whole)), next(iter(kept_whole.values()))
            yield f"The attention of {names} is one node, and is not split into heads, since {reason}."
        if date:
            yield (
                f"The chat template writes today's date into each prompt. It was given {date}, so that the run repeats."
            )
        if self.options.random_weights:
            yield "The weights are random, so these figures are the floor that the architecture and the prompts give."
        if dtype in ("bfloat16", "float16"):
            if not bears_16_bits(self.model.source.config):
                yield f"In {dtype}, the scores of this family of models can be mostly rounding error. Use float32."
            if precise:
                yield f"In {dtype}, the exact scores of all but the largest edges are rounding error. Use float32."


def _signs_of_foreign_ids(model: LanguageModel, rows: Sequence[tuple[str, int]]) -> Iterator[str]:
    """Another tokenizer's ids decode to arbitrary tokens.

    A model that reads the prompts well finds most such tokens less likely than a blind guess, which it seldom does of
    a real answer, even in a task that it fails. A model that cannot read the prompts cannot judge, and then only the
    text does: arbitrary tokens are often pieces of words.
    """
    tokenizer, blind = model.tokenizer, -math.log(model.tokenizer.vocab)
    read = [log_probabilities(model.transformer, (*tokenizer.encode(prompt), answer)) for prompt, answer in rows]
    of_prompts = [value for values in read for value in values[:-1]]
    if of_prompts and fmean(of_prompts) > blind + _READS_WELL:
        odd = [row for row, values in zip(rows, read, strict=True) if values[-1] < blind]
        fault, too_many = "the model finds the answer less likely than a blind guess", len(rows) / 3
    else:
        odd = [row for row in rows if " " in row[0] and starts_a_word(row[0], tokenizer.spelling(row[1]))]
        fault, too_many = "the answer runs into the prompt's last word", len(rows) / 2
    if len(odd) >= too_many:
        prompt, answer = odd[0]
        example = prompt[-40:] + tokenizer.spelling(answer)
        yield f"In {len(odd)} of the {len(rows)} rows that were tried, {fault}, as in {example!r}."


def _passages_of(lines: Sequence[str], tokenizer: Tokenizer) -> list[Tokens]:
    """The first tokens of as many `lines` as the floor needs."""
    by_middle: dict[Tokens, Tokens] = {}  # passages with the same middle could not corrupt each other
    for tokens in (tokenizer.bare(line)[:_PASSAGE_TOKENS] for line in lines):
        if len(tokens) == _PASSAGE_TOKENS and len(by_middle) < _PASSAGES:
            by_middle.setdefault(tokens[_changed(_PASSAGE_TOKENS)], tokens)
    passages = list(by_middle.values())
    if len(passages) < _PASSAGES:
        raise EdgewiseError(
            f"The floor needs {_PASSAGES} lines of at least {_PASSAGE_TOKENS} tokens that start differently, and this "
            f"text gives {len(passages)}. Give `--floor` a longer text, or leave it out to use the shipped one."
        )
    return passages


def _can_spell(text: str, tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer has tokens for `text`. That of a toy language has none for most of English."""
    try:
        spelt = tokenizer.decode(tokenizer.bare(text))
    except Exception:  # for a word that they lack, some tokenizers raise nothing more specific
        return False
    return "".join(spelt.lower().split()) == "".join(text.lower().split())


def _random_passages(tokenizer: Tokenizer) -> list[Tokens]:
    """Random strings of a toy language's tokens."""
    known = sorted(set(range(min(tokenizer.vocab, len(tokenizer.inner)))) - set(tokenizer.inner.all_special_ids))
    rng = Random(0)
    return [tuple(rng.choices(known, k=_PASSAGE_TOKENS)) for _ in range(_PASSAGES)]


def _floor_pairs(
    passages: Sequence[Tokens], tokenizer: Tokenizer, context: int, *, chat: bool, own_response: bool
) -> Iterator[Pair]:
    """Under `chat` a passage is the assistant's reply, and under `own_response` its end is corrupted with padding."""
    opening = tokenizer.encode(tokenizer.chat(_CHAT_REQUEST) if chat else "")
    length = min(_PASSAGE_TOKENS, context + 1 - len(opening))  # the last token is predicted, but never read
    scored, changed = _scored(length), _changed(length)
    for index in range(FLOOR_PAIRS):
        text, other = passages[2 * index][:length], passages[2 * index + 1]
        if own_response:
            pair = clean_to_clean(index, opening + text[: length // 2], text[length // 2 :], tokenizer)
        else:
            corrupted = text[: changed.start] + other[changed] + text[changed.stop :]
            pair = Pair(index, opening + text[:-1], opening + corrupted[:-1], text[-scored:])
        if isinstance(pair, Pair) and pair.clean != pair.corrupted:
            yield pair


def _scored(length: int) -> int:
    return max(length // 4, 1)


def _changed(length: int) -> slice:
    return slice(length // 6, max(length - _scored(length) - 2, 1))


def _blanked_like(blanked: Pair, pairs: Sequence[Pair], tokenizer: Tokenizer) -> list[Pair]:
    """`pairs`, which keep as many of their last tokens as `blanked` does, or half of them at most."""
    start = common_length(*(pair.clean for pair in pairs))
    end = common_length(*(tokens[::-1] for tokens in blanked.prompt_tokens))
    end = min(end, (len(pairs[0].clean) - start) // 2)
    return [with_blanks(replace(pair, answer=pair.answer[-1:]), start, end, tokenizer) for pair in pairs]


def _kind_of(sublayer: Sublayer) -> str:
    """Such as "12 heads (a, packed)"."""
    letter = sublayer.name[0]
    kind = {"a": "whole attention", "m": "MLP", "s": "sequence mixer", "e": "embedding of its own"}[letter]
    if len(sublayer.destinations) > 1:
        kind = counted(len(sublayer.nodes), "head", "heads")
    way = f", {type(sublayer.layout).__name__.lower()}" if sublayer.layout else ""
    beside = " in parallel" if sublayer.n_read < sublayer.number else ""
    if sublayer.depth_of(len(sublayer.destinations) - 1) != sublayer.n_read:
        beside += " with an earlier layer's keys and values"
    return f"{sublayer.kind or kind} ({letter}{way}){beside}"


def _checks(model: LanguageModel) -> Iterator[tuple[str, float, float]]:
    tolerance = TOLERANCE[model.transformer.dtype]
    worst, error = max(model.traced.errors.items(), key=lambda item: item[1])
    yield f"Each sublayer gives its own output beside another example (worst: {worst})", error, tolerance
    yield from ((claim, error, tolerance) for claim, error in model.traced.checks.items())
    if model.kernel_error is not None:
        yield "Each quantised layer gives its library's own output", model.kernel_error, KERNEL_TOLERANCE
