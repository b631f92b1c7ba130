"""A model that stays loaded from one call to the next.

A module in memory shares its weights with the traced copy, and its user may go on training it or add a hook. What was
traced and hashed would then describe another model. So each use first takes the module's `state_of`, which costs about
a forward pass, and loads it again if that has changed. A tokenizer in memory is followed in the same way.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from edgewise.models.copies import working_copy
from edgewise.models.decoder.tracing import probe_tokens
from edgewise.models.devices import inputs_following
from edgewise.models.loading.digests import has_own_code
from edgewise.models.loading.folders import located
from edgewise.models.loading.language_model import LanguageModel, load_tokenizer, tokenizer_of

_SUMS = 4099  # a prime, so that rows or columns which change places go into other sums
_PLAIN = bool | int | float | str


class Held:
    def __init__(self, origin: Any, load: Callable[[], LanguageModel], bos: bool, chat: bool) -> None:
        self._origin, self._load, self._bos, self._chat = origin, load, bos, chat
        self._place = located(origin) if isinstance(origin, str | Path) else None
        self._load_again()

    def _load_again(self) -> None:
        self._model, self._variants = self._load(), dict[Hashable, tuple[Any, LanguageModel]]()
        self._state, self._settings = self._state_now(), _settings_of(self.tokenizer)
        self.results: dict[str, tuple[Hashable, Any]] = {}
        """What one call has computed for the next, such as the floor's scores."""

    @property
    def origin(self) -> Any:
        """What it was loaded from. A relative path stays so while it leads to the same folder."""
        return self._origin if self._place is None or located(self._origin) == self._place else str(self._place)

    @property
    def dtype(self) -> str:
        return self._model.dtype

    @property
    def tokenizer(self) -> Any:
        return self._model.tokenizer.inner

    def current(self) -> LanguageModel:
        """Call this once for each use, since for a module in memory it reads every weight."""
        if self._state_now() != self._state:
            self._load_again()
        elif self.results and not self._place and has_own_code(self._model.source):
            self.results = {}  # a change to such code may show on other inputs than the one that is tried
        if _settings_of(self.tokenizer) != self._settings:
            return self.with_tokenizer(self._model, None, self._bos, self._chat)
        return self._model

    def with_tokenizer(self, model: LanguageModel, given: Any, bos: bool, chat: bool) -> LanguageModel:
        """The `current` model under other rules for its tokens. None is the tokenizer that it was loaded with."""
        inner = model.tokenizer.inner if given is None else given
        key = inner if isinstance(inner, str | Path) else (id(inner), _settings_of(load_tokenizer(inner))), bos, chat
        if key not in self._variants:
            rules = tokenizer_of(model.source, inner, model.transformer.vocab, bos, chat)
            variant = replace(model, tokenizer=rules, digests=(model.fingerprint, model.checksum))
            self._variants[key] = given, variant  # an object's id is its own only while it is kept
        return self._variants[key][1]

    def _state_now(self) -> list[object]:
        return [] if self._place else list(state_of(self._origin, self._model))


def _settings_of(inner: Any) -> str:
    """What a user may set on a tokenizer, and a `Tokenizer` reads only once."""
    return repr([inner.chat_template, inner.special_tokens_map, len(inner.added_tokens_decoder), inner.encode("")])


@torch.no_grad()
def state_of(module: nn.Module, loaded: LanguageModel) -> Iterator[object]:
    """Whatever of a module decides its replies. PyTorch's version counters will not do: `.data` goes around them."""
    configs = {}
    for path, each in module.named_modules():
        state = vars(each)
        yield path, type(each), state.get("forward"), [*each._forward_hooks], [*each._forward_pre_hooks]
        yield {name: repr(value) for name, value in state.items() if name != "training" and _is_plain(value)}
        yield repr(getattr(state.get("generation_config"), "eos_token_id", None))
        if isinstance(config := state.get("config"), PreTrainedConfig):
            configs[id(config)] = config
    yield from (repr(vars(config)) for config in configs.values())
    for x in (*module.parameters(), *module.buffers()):
        yield x.data_ptr(), x.shape, x.dtype, *map(_sums, _plain_tensors(x))
    if has_own_code(loaded.source):  # it may depend on anything, such as a steering vector that it closes over
        copied = working_copy(loaded.source, "eager")
        embedding, config = copied.get_input_embeddings().weight, copied.config.get_text_config()
        tokens = probe_tokens(config, len(embedding), loaded.transformer.context).to(embedding.device)  # the digest's
        with inputs_following(copied):
            output = copied(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
        yield _sums(getattr(output, "logits", output))


def _is_plain(value: object) -> bool:
    """Such as a scale, or the list of an adapter's active names."""
    items = value.values() if type(value) is dict else value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, _PLAIN) for item in items)


def _plain_tensors(x: Any) -> list[Tensor]:
    """A quantised weight may be made of several."""
    if not hasattr(x, "__tensor_flatten__"):
        return [x.data]
    return [inner for name in x.__tensor_flatten__()[0] for inner in _plain_tensors(getattr(x, name))]


def _sums(x: Tensor) -> int:
    """A checksum of the bits, made on their own device and at the speed of its memory."""
    data = x.contiguous().flatten().view(torch.uint8)
    word = torch.int32 if x.storage_offset() * x.element_size() % 4 == 0 else torch.uint8
    whole = len(data) - len(data) % (word.itemsize * _SUMS)
    sums = data[:whole].view(word).view(-1, _SUMS).sum(0, dtype=word).view(torch.uint8)
    return hash(torch.cat([sums, data[whole:]]).cpu().numpy().tobytes())
