"""From a user's prompts, sources and `at`, to the tokens that engine/edits.py runs and changes."""

import re
import reprlib
from collections.abc import Iterable
from numbers import Integral

import numpy as np
import torch

from edgewise.engine.edits import Prompt
from edgewise.engine.naming import texts_in
from edgewise.engine.pairs import counterparts
from edgewise.errors import EdgewiseError
from edgewise.models.loading.language_model import LanguageModel
from edgewise.models.tokenizer import Tokenizer, Tokens
from edgewise.options.interventions import InterventionOptions
from edgewise.tasks.examples import require_characters


def read_prompts(model: LanguageModel, chat: bool, options: InterventionOptions, takes_list: bool) -> list[Prompt]:
    """One `source` serves all the prompts."""
    for text in (options.prompt, options.source) if isinstance(options.prompt, str) or not takes_list else ():
        if text is not None and not isinstance(text, str):
            raise EdgewiseError(f"Here a prompt is one string, not a {type(text).__name__}.")
    texts = texts_in(options.prompt, "The prompt")
    sources = [None] * len(texts) if options.source is None else texts_in(options.source, "`source`")
    sources = sources * len(texts) if isinstance(options.source, str) else sources
    if len(sources) != len(texts):
        raise EdgewiseError(f"There are {len(texts)} prompts and {len(sources)} sources. Give one source for each.")
    at = options.at.tolist() if isinstance(options.at, np.ndarray | torch.Tensor) else options.at
    at = [slice(None)] if at is None else list(at) if isinstance(at, Iterable) and not isinstance(at, str) else [at]
    open_ended, prompts = [each for each in at if isinstance(each, slice) and each.stop is None], []
    for text, source in zip(texts, sources, strict=True):
        tokens, other = tokens_of(model, chat, text), () if source is None else tokens_of(model, chat, source)
        chosen = {place for each in at for place in _positions(each, model.tokenizer, chat, text, tokens)}
        onset = min((each.start or 0 for each in open_ended), default=None)
        if not chosen and not (open_ended and options.name == "generate"):
            raise EdgewiseError(f"at={reprlib.repr(options.at)} is none of the prompt's {len(tokens)} tokens.")
        is_changed = tuple(place in chosen for place in range(len(tokens)))
        prompts.append(Prompt(tokens, is_changed, onset, other, tuple(counterparts(tokens, other)) if other else ()))
    return prompts


def tokens_of(model: LanguageModel, chat: bool, text: str) -> Tokens:
    require_characters("A prompt", text)
    tokens = model.tokenizer.encode(model.tokenizer.chat(text) if chat else text)
    model.transformer.require_room(len(tokens))
    return tokens


def _positions(at: object, tokenizer: Tokenizer, chat: bool, text: str, tokens: Tokens) -> Iterable[int]:
    n = len(tokens)
    if (
        isinstance(at, slice)
        and at.step in (None, 1)
        and all(isinstance(x, Integral | None) for x in (at.start, at.stop))
    ):
        return range(n)[at]
    if isinstance(at, Integral) and not isinstance(at, bool):
        if not -n <= int(at) < n:
            raise EdgewiseError(f"at={at} is outside the prompt, which has {n} tokens with any BOS. See `tokens`.")
        return [int(at) % n]
    if not isinstance(at, str) or not at:
        raise EdgewiseError(f"`at` takes tokens' indices, slices with no step, or pieces of the prompt, not {at!r}.")
    if not (found := _covering(at, tokenizer, tokenizer.chat(text) if chat else text, text)):
        raise EdgewiseError(
            f"at={reprlib.repr(at)} is not one or more whole tokens of the prompt, whose tokens end "
            f"with {tokenizer.spellings(tokens)[-40:]}."
        )
    return [n + place for place in found if n + place >= 0]


def _covering(piece: str, tokenizer: Tokenizer, written: str, text: str) -> list[int]:
    """The tokens of each occurrence of `piece` in the user's `text`, counted from the end of all that is `written`.

    An occurrence must be whole tokens, but for spaces. So "to" is not found in " store".
    """
    offsets, first = tokenizer.offsets(written), written.rfind(text.strip())
    start, stop = (0, len(written)) if first < 0 or written == text else (first, first + len(text.strip()))
    found = []
    for match in re.compile(re.escape(piece.strip(" ") or piece)).finditer(written, start, stop):
        own = [i for i, (a, b) in enumerate(offsets) if a < match.end() and b > match.start()]
        if own and written[offsets[own[0]][0] : offsets[own[-1]][1]].strip() == piece.strip():
            found += [i - len(offsets) for i in own]
    return found
