"""Loading a model by name, or adopting one that is already in memory."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from edgewise.errors import EdgewiseError
from edgewise.models import attention_only  # noqa: F401  (it makes its checkpoints known to transformers)
from edgewise.models.checking import check_against
from edgewise.models.digests import digest_of
from edgewise.models.families import Family, family_of
from edgewise.models.folders import folder_of
from edgewise.models.placement import devices_of, place_like, spread
from edgewise.models.reading import Reader
from edgewise.models.tokenizer import Tokenizer
from edgewise.models.transformer import Transformer


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    revision: str | None
    """The hub's commit, if the model was loaded from there."""
    transformer: Transformer
    tokenizer: Tokenizer
    source: Any  # Hugging Face's model

    @property
    def dtype(self) -> str:
        return str(self.transformer.embedding.dtype).removeprefix("torch.")

    @cached_property
    def fingerprint(self) -> str:
        """What tells this model from another, whether it was loaded in float32 or in bfloat16."""
        return digest_of(self.source, self.transformer, torch.bfloat16)

    @cached_property
    def checksum(self) -> str:
        """The same in its own dtype, which tells apart even models that round to the same in bfloat16."""
        dtype = self.transformer.embedding.dtype
        return self.fingerprint if dtype == torch.bfloat16 else digest_of(self.source, self.transformer, dtype)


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
    random_seed: int | None = None,
) -> Model:
    """`model` is a hub name, `name@revision`, a folder, or a Hugging Face model, which is never changed.

    A model in memory keeps its devices and dtype unless they are given. For any other, `device_map` is transformers'
    own, and `precise` makes float32 the default on CUDA too. With `random_seed`, the weights are drawn afresh, as
    for training.
    """
    if device and device_map:
        raise EdgewiseError("`device` puts the model on one device and `device_map` on several. Give only one of them.")
    in_memory = not isinstance(model, str | Path)
    if in_memory:
        _check_in_memory(model, device_map)
        name, config, revision = model.name_or_path, model.config, None
        place = device_of(device) if device else None
        precision = getattr(torch, dtype) if dtype else model.dtype
    else:
        name, first_choice = str(model), device_of(device)
        place = None if device_map else first_choice
        config = _fetch(AutoConfig.from_pretrained, name)
        revision = None if folder_of(name) else Path(_fetch(cached_file, name, filename="config.json")).parent.name
        precision = getattr(torch, dtype or default_dtype(family_of(config), first_choice, precise))
    family_of(config)
    tokenizer = _tokenizer(name if tokenizer is None else tokenizer)

    if random_seed is not None:
        drawn = _random_model(config, precision, random_seed)
        model = drawn.to(place) if place else spread(drawn, device_map) if device_map else place_like(drawn, model)
    elif not in_memory:
        model = _pretrained_model(name, precision, device_map or place)
    transformer = _checked_transformer(model, place, precision)

    ends = model.generation_config.eos_token_id if model.can_generate() else None
    ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    first = tokenizer.bos_token_id if bos else None
    rules = Tokenizer(tokenizer, first, frozenset(ends), len(transformer.embedding))
    return Model(name or config.model_type, revision, transformer, rules, model)


def default_dtype(family: Family, device: torch.device, precise: bool) -> str:
    return "bfloat16" if device.type == "cuda" and family.bfloat16 and not precise else "float32"


def _checked_transformer(model: Any, device: torch.device | None, dtype: torch.dtype) -> Transformer:
    """The check is made as the model lies, since only there can the model itself be run."""
    is_unchanged = devices_of(model) == {device} or device is None
    own = Reader(model, None, model.dtype).transformer()
    check_against(model, own)
    return own if is_unchanged and dtype == model.dtype else Reader(model, device, dtype).transformer()


def _tokenizer(source: Any) -> Any:
    if source == "":
        raise EdgewiseError("This model has no name by which to find its tokenizer. Pass `tokenizer=`.")
    tokenizer = _fetch(AutoTokenizer.from_pretrained, str(source)) if isinstance(source, str | Path) else source
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise EdgewiseError(f"A tokenizer is a name, a folder or Hugging Face's, not a {type(tokenizer).__name__}.")
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes up where the files are missing
        raise EdgewiseError(f"{tokenizer.name_or_path!r} holds no tokenizer. Save the tokenizer beside the model.")
    return tokenizer


def device_of(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        probe = torch.ones(1, device=name)
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise EdgewiseError(f"The device {name!r} cannot be used here: {_first_line(error)}") from error


def _check_in_memory(model: Any, device_map: Any) -> None:
    if not isinstance(model, PreTrainedModel) or not hasattr(model, "lm_head"):
        if isinstance(model, PreTrainedModel):
            family_of(model.config)
        raise EdgewiseError(
            f"A model is a name, a folder, or what `AutoModelForCausalLM` gives, not a {type(model).__name__}."
        )
    if device_map:
        raise EdgewiseError(
            "A model in memory is scored on the devices where it lies. Give `device_map` to `from_pretrained` instead."
        )
    devices_of(model)


def _pretrained_model(name: str, dtype: torch.dtype, device_map: Any) -> Any:
    model, report = _fetch(
        AutoModelForCausalLM.from_pretrained,
        name,
        dtype=dtype,
        device_map=device_map,
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that they are reported, and refused below
    )
    # Old checkpoints hold buffers, such as masks, that are no longer read. Spare weights mean a wrong config.
    faults = {
        "lacks": report["missing_keys"],
        "has no place for": [key for key in report["unexpected_keys"] if key.endswith(".weight")],
        "has the wrong shape for": [key for key, *_ in report["mismatched_keys"]],
    }
    for fault, keys in faults.items():
        if keys:
            raise EdgewiseError(f"By its config, the checkpoint {name!r} {fault} {len(keys)} weights: {min(keys)} …")
    return model


def _random_model(config: Any, dtype: torch.dtype, seed: int) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype, attn_implementation="eager")


def _fetch(load: Callable[..., Any], name: str, **options: Any) -> Any:
    path, _, revision = (folder, "", "") if (folder := folder_of(name)) else name.partition("@")
    try:
        return load(path, revision=revision or "main", trust_remote_code=False, **options)
    except (OSError, ValueError, SafetensorError) as error:
        raise EdgewiseError(
            f"Cannot load the model {name!r} (a hub name, name@revision or a folder): {_first_line(error)}"
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
