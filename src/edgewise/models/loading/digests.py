"""Telling one model from another. Stored runs hold these digests, so how they are made must never change.

A config is hashed as transformers 5.27.1 wrote it, whatever defaults a later version adds or removes.
`config_defaults.json` has that version's defaults for each class, and is never made again. A setting that a class has
gained since counts only if it is not at its default, and one that it has lost is put back.
"""

import copy
import hashlib
import json
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import fields
from functools import cache, partial
from importlib.resources import files
from itertools import chain
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig

from edgewise.models.decoder.transformer import Transformer
from edgewise.models.loading.adapters import adapter_settings
from edgewise.models.quantised import dequantiser

_PIECE = 2**22  # weights that are hashed as one
_FIRST_TYPES = (
    *("gpt2", "gpt_neox", "phi", "attention_only", "llama", "mistral"),
    *("qwen2", "qwen3", "gemma2", "gemma3_text", "gemma3"),
)
"""Runs of these were stored by version 0.1.0, which hashed other settings than the config."""
_LIBRARIES = ("torch.", "transformers.", "edgewise.", "peft.", "bitsandbytes.", "torchao.", "optimum.")
_RECORDED_VERSION = (5, 27)
_NOT_SETTINGS = (
    "transformers_version",
    "dtype",
    "use_cache",
    "architectures",
    "name_or_path",
    "_name_or_path",
    "quantization_config",
)


def digest_of(source: Any, transformer: Transformer | None, logits: Tensor, dtype: torch.dtype) -> str:
    """A hash of the weights in `dtype`, and of all else that decides the `logits`, which are of a fixed input."""
    own_code = list(_own_code(source))
    if transformer and source.config.model_type in _FIRST_TYPES and not own_code and _is_as_built(source):
        tensors, settings = iter(source.parameters()), list(_first_settings(source, transformer))
    else:
        tensors = _weights(source)
        settings = [hashed_settings(getattr(source, "config", None)), *_structure(source), *adapter_settings(source)]
    if own_code:  # what it does may depend on anything, such as a steering vector that it closes over
        tensors, settings = chain(tensors, [logits]), [*settings, *own_code]

    def digest(weights: Tensor) -> bytes:
        rounded = weights.to(dtype) if weights.is_floating_point() else weights
        return hashlib.sha256(rounded.cpu().view(torch.uint8).numpy().data).digest()

    pieces, n_threads = list[Future[bytes]](), torch.get_num_threads()
    with ThreadPoolExecutor(n_threads) as threads:
        for x in tensors:
            pieces += [threads.submit(digest, piece) for piece in x.detach().flatten().split(_PIECE)]
            wait(pieces[-4 * n_threads :][:1])  # only a few ahead, since a quantised model may not fit once expanded
    digests = b"".join(piece.result() for piece in pieces)
    return hashlib.sha256(digests + json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()


def _is_as_built(model: Any) -> bool:
    """Whether it has the modules that its config gives, with no adapter, quantised weight or replaced part."""
    config = copy.deepcopy(model.config)
    config._attn_implementation = "eager"  # another may not be available here
    with torch.device("meta"):
        built = type(model)(config)
    ours, theirs = ([(path, type(module)) for path, module in each.named_modules()] for each in (model, built))
    return ours == theirs and all(type(weight) is nn.Parameter for weight in model.parameters())


def _weights(model: Any) -> Iterator[Tensor]:
    """Those of `state_dict`, which itself would rearrange bitsandbytes' weights. Quantised ones are expanded."""
    for module in model.modules():
        matrix = dequantiser(module)
        for name, x in (module._parameters | module._buffers).items():
            if x is not None and name not in module._non_persistent_buffers_set:
                yield matrix() if matrix and name == "weight" else x.data if type(x.data) is Tensor else x.dequantize()


def _structure(model: Any) -> Iterator[object]:
    """Where the weights are, and which of PyTorch's functions, such as a ReLU, stand between them."""
    for path, module in model.named_modules():
        yield from (f"{path}.{name}" for name, _ in module.named_parameters(recurse=False))
        if type(module).__module__ in ("torch.nn.modules.activation", "transformers.activations"):
            yield path, type(module).__name__


def has_own_code(model: Any) -> bool:
    """Whether its digest covers its logits."""
    return any(_own_code(model))


def _own_code(model: Any) -> Iterator[object]:
    """The user's classes, hooks and `forward`s. transformers puts hooks of its own on a model, which do not count."""
    for path, module in model.named_modules():
        forward = vars(module).get("_old_forward" if "_hf_hook" in vars(module) else "forward")
        for code in type(module), forward, *module._forward_hooks.values(), *module._forward_pre_hooks.values():
            while isinstance(code, partial):
                code = code.func
            if code is not None and not str(getattr(code, "__module__", "")).startswith(_LIBRARIES):
                function = getattr(module.forward if isinstance(code, type) else code, "__code__", None)
                constants = [x for x in getattr(function, "co_consts", ()) if isinstance(x, int | float)]
                yield path, getattr(function, "co_names", None), constants


def _first_settings(model: Any, transformer: Transformer) -> Iterator[object]:
    """The numbers that version 0.1.0 read from a model of one of the `_FIRST_TYPES`, in its order."""
    config, kind = model.config.get_text_config(), model.config.model_type
    is_gemma, layer_types = kind.startswith("gemma"), getattr(config, "layer_types", None)
    modules = dict(model.named_modules())
    paths = [sublayer.path for sublayer in transformer.sublayers if sublayer.name.startswith("a")]
    blocks = [modules[path.rpartition(".")[0]] for path in paths]
    rotary = modules.get(f"{paths[0].rsplit('.', 3)[0]}.rotary_emb")
    final_norm = modules[transformer.unembedding.program.calls[0].path]
    eps = getattr(config, "rms_norm_eps", None) or getattr(final_norm, "eps", 0)
    yield config.hidden_size**0.5 if is_gemma else 1.0, config.final_logit_softcapping if is_gemma else None, eps
    for layer, (path, block) in enumerate(zip(paths, blocks, strict=True)):
        is_sliding = kind == "mistral" or (layer_types and layer_types[layer] == "sliding_attention")
        is_parallel = kind == "phi" or (kind == "gpt_neox" and config.use_parallel_residual)
        scale = (block if kind == "attention_only" else modules[path]).scaling
        cap = config.attn_logit_softcapping if is_gemma else None
        yield config.num_attention_heads, scale, cap, config.sliding_window if is_sliding else None, is_parallel
        prefix = f"{config.layer_types[layer]}_" if kind.startswith("gemma3") else ""
        yield rotary and (
            getattr(rotary, f"{prefix}attention_scaling"),
            getattr(rotary, f"{prefix}original_inv_freq").bfloat16().tolist(),
        )
        mlp = getattr(block, "mlp", None)
        activation = mlp and next(
            getattr(mlp, name) for name in ("act_fn", "act", "activation_fn") if hasattr(mlp, name)
        )
        yield activation and round(float(activation(torch.tensor([-1.0]))), 4)


def hashed_settings(config: Any) -> dict[str, Any]:
    return _without_history(_as_recorded(config, config.to_diff_dict())) if isinstance(config, PreTrainedConfig) else {}


def _as_recorded(config: Any, written: dict[str, Any]) -> dict[str, Any]:
    # A class of the user's own changes with the library only in what it inherits.
    kind = next(each for each in type(config).__mro__ if each.__module__.startswith("transformers."))
    recorded, declared = _recorded(kind.__name__), declared_settings(kind)
    gained = (declared & written.keys()) - recorded["names"]
    defaults = _defaults(config, gained) if gained else {}
    settings = {key: value for key, value in written.items() if key not in defaults or defaults[key] != value}
    # Under an earlier version, stored digests lack what it did not have yet.
    if tuple(map(int, transformers.__version__.split(".")[:2])) >= _RECORDED_VERSION:
        present = declared | vars(config).keys()
        settings = {key: value for key, value in recorded["defaults"].items() if key not in present} | settings
    for key, part in vars(config).items():
        if isinstance(part, PreTrainedConfig) and isinstance(settings.get(key), dict):
            settings[key] = _as_recorded(part, settings[key])
    return settings


def declared_settings(kind: Any) -> set[str]:
    """The class's fields, and the settings that it derives from them."""
    names = {field.name for field in fields(kind)}
    with suppress(Exception):  # some classes have no defaults, and refuse in their own ways
        names |= kind().to_dict().keys()
    return names


def _defaults(config: Any, names: set[str]) -> dict[str, Any]:
    """The values that these settings take if only the others are given. A default may follow from those."""
    others = {key: value for key, value in config.to_dict().items() if key not in names}
    with suppress(Exception):  # a config that cannot be built without them has no defaults for them
        return {key: value for key, value in type(config)(**others).to_dict().items() if key in names}
    return {}


def _recorded(class_name: str) -> dict[str, Any]:
    """The `defaults` that the class wrote, and the `names` of all its settings. A later class has only the base's."""
    table = _table()
    own, base = table.get(class_name, {}), table["PreTrainedConfig"]
    defaults = own.get("defaults", {})
    return {"defaults": defaults, "names": {*defaults, *own.get("others", ()), *base["others"], *base["defaults"]}}


@cache
def _table() -> dict[str, Any]:
    return json.loads((files("edgewise.models.loading") / "config_defaults.json").read_bytes())


def _without_history(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {str(key): _without_history(value) for key, value in config.items() if key not in _NOT_SETTINGS}
