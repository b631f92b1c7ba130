"""Loading a language model by name, or adopting one that is already in memory.

One in memory is taken out of its wrappers, and is given the interface of Hugging Face's models if it lacks that.

A class of the user's own has its attention split into heads if that module's class has `Attention` or `Attn` in its
name, and an attribute such as `n_head` counts them. A forward hook inside a sublayer is scored as part of it. Such a
model's fingerprint includes its logits on a fixed input, so it can differ between devices and dtypes, and misses a
change that has no effect on that input.
"""

import copy
import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from edgewise.errors import EdgewiseError
from edgewise.models.copies import text_only, unwrapped, working_copy
from edgewise.models.decoder.tracing import TracedDecoder, trace_decoder
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.devices import device_of, devices_of, first_line, is_out_of_memory, place_new_model
from edgewise.models.loading import attention_only  # noqa: F401  (it makes its checkpoints known to transformers)
from edgewise.models.loading.adapters import SavedAdapter, check_adapters
from edgewise.models.loading.digests import digest_of, has_own_code
from edgewise.models.loading.pretrained import Pretrained, auto_class, dequantised_format
from edgewise.models.programs import tensors_in
from edgewise.models.quantised import check_quantised_layers, is_quantised, require_dequantised
from edgewise.models.tokenizer import Tokenizer, first_tokens

_HEADS = ("num_attention_heads", "num_heads", "n_heads", "n_head")
_CONTEXT = ("max_position_embeddings", "max_seq_len", "n_positions", "n_ctx", "block_size", "context_length")
_PROBE = [[2, 1, 2]]


@dataclass(frozen=True, eq=False)
class LanguageModel:
    name: str
    revision: str | None
    """The hub's commit, if the model was loaded from there."""
    traced: TracedDecoder
    tokenizer: Tokenizer
    source: Any
    """Hugging Face's model, with any adapter inside it, or a `CustomModel`. It has no vision tower."""
    notices: tuple[str, ...] = ()
    """Notices to the user about its device, an adapter's base model, and quantised weights."""
    kernel_error: float | None = None
    """How far any quantised layer is from its library's own output. None if no layer is quantised."""
    digests: tuple[str, str] | None = None
    """The fingerprint and checksum, if they cover what has been freed: a multimodal model's towers, or the logits of a
    model with code of its own."""

    @property
    def transformer(self) -> Transformer:
        return self.traced.transformer

    network = transformer
    """The name by which a `Classifier` has it too."""

    @property
    def dtype(self) -> str:
        return str(self.transformer.dtype).removeprefix("torch.")

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the model, and is the same whether it was loaded in float32 or in bfloat16."""
        return self.digests[0] if self.digests else self._digest(torch.bfloat16)

    @cached_property
    def checksum(self) -> str:
        """A digest in the model's own dtype, which tells apart models whose weights are equal in bfloat16."""
        if self.transformer.dtype == torch.bfloat16:
            return self.fingerprint
        return self.digests[1] if self.digests else self._digest(self.transformer.dtype)

    def _digest(self, dtype: torch.dtype) -> str:
        return digest_of(self.source, self.transformer, self.traced.logits, dtype)


@torch.inference_mode(False)
def load_model(
    model: Any,
    tokenizer: Any = None,
    *,
    device: str | None = None,
    device_map: Any = None,
    dtype: str | None = None,
    precise: bool = False,
    bos: bool = True,
    chat: bool = False,
    random_seed: int | None = None,
    drawn_in: str | None = None,
) -> LanguageModel:
    """`model` is a hub name, `name@revision`, a folder, or a model in memory, which is never changed.

    A model in memory keeps its devices unless one is given. `precise` makes the default dtype at least float32. With
    `random_seed`, the weights are initialised afresh. Each dtype draws other weights, and `drawn_in` chooses whose.
    With `chat`, the template decides on a BOS.
    """
    if device and device_map:
        raise EdgewiseError("`device` puts the model on one device and `device_map` on several. Give only one of them.")
    adapter, place = None, device_of(device) if device or isinstance(model, str | Path) else None
    if isinstance(model, str | Path) and place:
        files = Pretrained(str(model)).pinned()
        adapter = SavedAdapter.read(files) if files.is_adapter else None
        base = adapter.base if adapter else files
        config = base.config()
        _require_causal(config)
        precision = getattr(torch, dtype or default_dtype(config, place, precise))
        place = None if device_map else place
    else:
        model = _adopted(model, place, device_map)
        files = base = Pretrained(model.name_or_path)
        config, precision = model.config, getattr(torch, dtype) if dtype else dtype_in_memory(model, precise)
    if tokenizer is None:
        tokenizer = files if adapter and files.find("tokenizer_config.json") else base
    tokenizer, name = load_tokenizer(tokenizer), files.name or config.model_type or type(model.model).__name__
    notices = list(_base_notice(adapter))
    with _reporting_out_of_memory(name, precision):
        if random_seed is not None:
            drawn = getattr(torch, drawn_in) if drawn_in else precision
            model = _with_random_weights(model, config, drawn, random_seed, place, device_map)
        elif isinstance(model, str | Path):
            model, more = _saved_model(base, adapter, config, precision, device_map or place)
            notices += more
        devices_of(model)  # refuses one that has been offloaded
        text_model = text_only(model)
        kernel_error = check_quantised_layers(text_model, _dtype_of(model))
        # An adapter may be in float32 on a model in 16 bits, and stays so unless another dtype is asked for.
        traced = trace_decoder(text_model, place, None if precision == _dtype_of(model) else precision)
    rules = tokenizer_of(model, tokenizer, traced.transformer.vocab, bos, chat)
    if kernel_error is not None:
        notices.append("The weights are quantised, and are scored as they are. Activations are not quantised.")
    loaded = LanguageModel(name, files.commit, traced, rules, model, tuple(notices), kernel_error)
    digests = (loaded.fingerprint, loaded.checksum) if text_model is not model or has_own_code(model) else None
    return replace(loaded, source=text_model, digests=digests, traced=replace(traced, logits=torch.empty(0)))


def _base_notice(adapter: SavedAdapter | None) -> Iterator[str]:
    if adapter:
        name, commit = adapter.base.name, adapter.base.commit
        yield f"The adapter's base model is {name.partition('@')[0] + '@' + commit if commit else name}."


def _saved_model(
    base: Pretrained, adapter: SavedAdapter | None, config: Any, dtype: torch.dtype, device_map: Any
) -> tuple[Any, list[str]]:
    model = base.language_model(config, dtype, device_map, bool(adapter and adapter.needs_multimodal_class))
    model.config.dtype = config.dtype  # that of the checkpoint, which `bears_16_bits` asks for
    model, notices = adapter.applied_to(model) if adapter else (model, [])
    check_adapters(model)
    if method := dequantised_format(config):
        notices.append(f"The weights were dequantised from {method}. Activations are not quantised.")
    return model, notices


def _require_causal(config: Any) -> None:
    """PaliGemma's mask is causal under eager attention, so it passes the checks. It was not trained so."""
    if getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all"):
        raise EdgewiseError(
            f"In a {config.model_type} model with `use_bidirectional_attention`, a prompt's tokens attend both ways. "
            "edgewise scores decoders in which a token sees only earlier ones."
        )


def _dtype_of(model: Any) -> torch.dtype:
    dtype = model.get_input_embeddings().weight.dtype
    if not dtype.is_floating_point:
        raise EdgewiseError("The model's embedding is quantised. Quantise only its linear layers.")
    return dtype


def dtype_in_memory(model: Any, precise: bool) -> torch.dtype:
    """The model's own, unless its results would be rounding error in that. Then a copy runs in float32."""
    own = _dtype_of(model)
    return own if bears_16_bits(model.config) and not precise else torch.promote_types(own, torch.float32)


def default_dtype(config: Any, device: torch.device, precise: bool) -> str:
    return "bfloat16" if device.type == "cuda" and bears_16_bits(config) and not precise else "float32"


def bears_16_bits(config: Any) -> bool:
    """A model that was not trained in bfloat16 may not. Pythia-70m's scores in it are noise (ρ = 0.1)."""
    if config.model_type in ("gpt2", "gpt_neox", "phi", "attention_only"):
        return False
    return config.model_type.startswith(("llama", "mistral", "qwen", "gemma")) or config.dtype == torch.bfloat16


def load_tokenizer(source: Any) -> Any:
    tokenizer = Pretrained(str(source)) if isinstance(source, str | Path) else source
    if isinstance(tokenizer, Pretrained):
        if not tokenizer.name:
            raise EdgewiseError("This model has no name by which to find its tokenizer. Pass `tokenizer=`.")
        files, tokenizer = tokenizer, tokenizer.fetch(AutoTokenizer.from_pretrained)
        # A multimodal checkpoint may keep its chat template only in this file, which is its processor's.
        if not tokenizer.chat_template and (path := files.find("chat_template.json")):
            with files.reading():
                tokenizer.chat_template = json.loads(path.read_bytes()).get("chat_template")
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise EdgewiseError(f"A tokenizer is a name, a folder or Hugging Face's, not a {type(tokenizer).__name__}.")
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes up where the files are missing
        raise EdgewiseError(f"{tokenizer.name_or_path!r} holds no tokenizer. Save the tokenizer beside the model.")
    return tokenizer


def tokenizer_of(model: Any, source: Any, vocab: int, bos: bool, chat: bool) -> Tokenizer:
    inner = load_tokenizer(source)
    first = first_tokens(inner, chat) if bos else ()
    return Tokenizer(inner, next(iter(first), None), _end_tokens(model, inner), vocab, first[1:])


def _end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    ends = model.generation_config.eos_token_id if model.can_generate() else None
    return frozenset({*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None})


def _adopted(model: Any, device: torch.device | None, device_map: Any) -> Any:
    model = language_model_in(model)
    if device_map:
        raise EdgewiseError(
            "A model in memory is scored on the devices where it lies. Give `device_map` to `from_pretrained` instead."
        )
    if device and devices_of(model) != {device} and any(map(is_quantised, model.modules())):
        raise EdgewiseError(
            f"A quantised model in memory cannot be moved to {device}. Load it there, or give no device."
        )
    return model


def _with_random_weights(
    model: Any, config: Any, dtype: torch.dtype, seed: int, device: torch.device | None, device_map: Any
) -> Any:
    """The architecture that the config describes, with no adapter and no quantisation."""
    if not isinstance(model, str | Path):
        if isinstance(model, CustomModel) or not type(model).__module__.startswith(("transformers.", "edgewise.")):
            raise EdgewiseError(
                "`random_weights` cannot build a model of your own class. Pass an untrained one instead."
            )
        if device is None and len(devices_of(model)) == 1:
            (device,) = devices_of(model)
    config = copy.deepcopy(config)
    for each in config, config.get_text_config():
        vars(each).pop("quantization_config", None)
    return place_new_model(random_model(config, dtype, seed), device, device_map, like=model)


@contextmanager
def _reporting_out_of_memory(name: str, dtype: torch.dtype) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, OSError, SafetensorError) as error:
        if not is_out_of_memory(error):
            raise
        narrower = "`--dtype bfloat16`, " if dtype.itemsize > 2 else ""
        raise EdgewiseError(
            f"Memory ran out while loading {name!r} in {str(dtype).removeprefix('torch.')}. Free some, or use "
            f"{narrower}`--device-map auto` over several GPUs, fewer `--workers` or a larger device."
        ) from error


def random_model(config: Any, dtype: torch.dtype, seed: int) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, attn_implementation="eager")


def language_model_in(model: Any) -> Any:
    if not isinstance(model, nn.Module):
        raise EdgewiseError(
            f"A model is a name, a folder, or a PyTorch module from token ids to logits, not a {type(model).__name__}."
        )
    check_adapters(model)
    devices_of(model)  # refuses one that has been offloaded
    model = unwrapped(model)
    if not isinstance(model, PreTrainedModel) or not _takes_usual_arguments(model):
        return CustomModel(model)
    _require_causal(model.config)
    require_dequantised(model.config)
    if model.get_output_embeddings() is None and not model.can_generate():
        raise EdgewiseError(
            f"A {type(model).__name__} gives no logits of the next token. Load the model with `AutoModelForCausalLM`."
        )
    if not hasattr(model.get_input_embeddings(), "weight"):
        raise EdgewiseError(f"A {type(model).__name__} has several embeddings, so it cannot be run on token ids alone.")
    return model


def _takes_usual_arguments(model: Any) -> bool:
    try:
        inspect.signature(model.forward).bind(input_ids=None, attention_mask=None, use_cache=None)
        model.get_input_embeddings()
    except (TypeError, NotImplementedError):
        return False
    return True


class CustomModel(nn.Module):
    """Holds any module that takes [batch, position] token ids and gives [batch, position, vocab] logits."""

    _supports_sdpa, name_or_path = False, ""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self._embedding_path = model, ""
        self._embedding_path, tables = self._find_embeddings()
        settings = (model, getattr(model, "config", None), getattr(model, "cfg", None))
        limits = [*tables, *_numbers(settings, _CONTEXT)]
        self.config = PreTrainedConfig(
            num_attention_heads=next(iter(_numbers(settings, _HEADS)), None),
            max_position_embeddings=min(limits, default=None),
        )

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None, **_: Any) -> Tensor:
        """It needs no mask, since rows are padded on the right."""
        if position_ids is not None:
            raise NotImplementedError("A custom model takes no packed batch.")
        is_named = "input_ids" in inspect.signature(self.model.forward).parameters
        output = self.model(input_ids=input_ids) if is_named else self.model(input_ids)
        return output.get("logits", output) if isinstance(output, dict) else getattr(output, "logits", output)

    def get_input_embeddings(self) -> Any:
        return self.get_submodule(self._embedding_path)

    def num_parameters(self) -> int:
        return sum(weight.numel() for weight in self.parameters())

    def can_generate(self) -> bool:
        return False

    @torch.no_grad()
    def _find_embeddings(self) -> tuple[str, list[int]]:
        """The path of the table that is given the tokens, and the size of each that is given their positions."""
        copied, name = working_copy(self, "eager"), type(self.model).__name__
        tables = {module: path for path, module in copied.named_modules() if isinstance(module, nn.Embedding)}
        given: dict[Any, list[int]] = {}
        for table in tables:
            table.register_forward_hook(lambda table, args, _: given.update({table: args[0].flatten().tolist()}))
        try:
            device = next(iter(tables)).weight.device if tables else None
            logits = tensors_in(copied(torch.tensor(_PROBE, device=device)))[0]
        except Exception as error:  # the user's code may fail in any way
            if is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise EdgewiseError(f"The {name} does not give logits from token ids alone ({cause}).") from error
        of_tokens = next((table for table, ids in given.items() if [ids] == _PROBE), None)
        if of_tokens is None:
            raise EdgewiseError(f"The {name} does not look its tokens up in an `nn.Embedding`, which edgewise needs.")
        if logits.shape[:-1] != (1, 3) or logits.shape[-1] < of_tokens.num_embeddings:
            raise EdgewiseError(
                f"The {name} gives the shape {list(logits.shape)} for a row of 3 tokens. It must give the logits at "
                f"every position: [1, 3, {of_tokens.num_embeddings}]."
            )
        return tables[of_tokens], [table.num_embeddings for table, ids in given.items() if ids == [0, 1, 2]]


def _numbers(owners: tuple[Any, ...], names: tuple[str, ...]) -> list[int]:
    values = (getattr(owner, name, None) for owner in owners for name in names)
    return [value for value in values if isinstance(value, int)]
