"""Loading a model by name, or adopting one that is already in memory."""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import cached_file

from edgewise.errors import EdgewiseError
from edgewise.models.checking import check_against
from edgewise.models.families import family_of
from edgewise.models.reading import Reader
from edgewise.models.tokenizer import Tokenizer
from edgewise.models.transformer import Transformer


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    revision: str | None
    """The hub's commit, if the weights came straight from there."""
    transformer: Transformer
    tokenizer: Tokenizer
    source: Any  # Hugging Face's model

    @cached_property
    def fingerprint(self) -> str:
        """What tells these weights from any others."""
        if self.revision:
            return self.revision
        digest = hashlib.sha256()
        for weight in self.source.parameters():
            digest.update(weight.detach().cpu().contiguous().view(torch.uint8).numpy())
        return digest.hexdigest()


@torch.inference_mode(False)
def load_model(
    model: Any,
    tokenizer: Any = None,
    *,
    device: str | None = None,
    dtype: str | None = None,
    bos: bool = True,
    random_seed: int | None = None,
) -> Model:
    """`model` is a hub name, `name@revision`, a folder, or a Hugging Face model, which is never changed.

    A model in memory keeps its device and dtype unless they are given. With `random_seed`, the weights are
    drawn afresh, as for training.
    """
    in_memory = not isinstance(model, str | Path)
    if in_memory:
        _check_in_memory(model)
        name, config, revision = model.name_or_path, model.config, None
        place = _device(device) if device else model.device
        precision = getattr(torch, dtype) if dtype else model.dtype
    else:
        name, place = str(model), _device(device)
        precision = getattr(torch, dtype or ("bfloat16" if place.type == "cuda" else "float32"))
        config = _fetch(AutoConfig.from_pretrained, name)
        revision = None if Path(name).exists() else Path(_fetch(cached_file, name, filename="config.json")).parent.name
    family_of(config)
    if tokenizer is None and not name:
        raise EdgewiseError("This model has no name by which to find its tokenizer. Pass `tokenizer=`.")
    if tokenizer is None:
        tokenizer = _fetch(AutoTokenizer.from_pretrained, name)

    if random_seed is not None:
        model, revision = _random_model(config, precision, random_seed), None
    elif not in_memory:
        model = _pretrained_model(name, precision, place)
    check_against(model, Reader(model, model.device, model.dtype).transformer())
    transformer = Reader(model, place, precision).transformer()

    ends = model.generation_config.eos_token_id
    ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    first = tokenizer.bos_token_id if bos else None
    rules = Tokenizer(tokenizer, first, frozenset(ends), len(transformer.embedding))
    return Model(name or config.model_type, revision, transformer, rules, model)


def _device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        probe = torch.ones(1, device=name)
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise EdgewiseError(f"The device {name!r} cannot be used here: {_first_line(error)}") from error


def _check_in_memory(model: Any) -> None:
    if not isinstance(model, PreTrainedModel) or not hasattr(model, "lm_head"):
        if isinstance(model, PreTrainedModel):
            family_of(model.config)
        raise EdgewiseError(
            f"A model is a name, a folder, or what `AutoModelForCausalLM` gives, not a {type(model).__name__}."
        )
    devices = {str(weight.device) for weight in model.parameters()}
    if len(devices) > 1 or "meta" in devices:
        raise EdgewiseError(f"The model's weights must be on one device, not on {', '.join(sorted(devices))}.")


def _pretrained_model(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    model, report = _fetch(
        AutoModelForCausalLM.from_pretrained,
        name,
        dtype=dtype,
        device_map=device,
        use_safetensors=True,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise EdgewiseError(f"The checkpoint {name!r} lacks {len(missing)} weights, such as {missing[0]}.")
    return model


def _random_model(config: Any, dtype: torch.dtype, seed: int) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype)


def _fetch(load: Callable[..., Any], name: str, **options: Any) -> Any:
    path, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    try:
        return load(path, revision=revision or "main", trust_remote_code=False, **options)
    except (OSError, ValueError, SafetensorError) as error:
        raise EdgewiseError(
            f"Cannot load the model {name!r} (a hub name, name@revision or a folder): {_first_line(error)}"
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
