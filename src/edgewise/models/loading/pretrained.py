"""Reading a checkpoint from the hub or a folder as it was published, with errors that say what to do.

The config, the tokenizer and the weights all come from one commit. Weights are read from safetensors, or else from
`.bin` files of which only the tensors are read. A multimodal model's towers are dropped once it is loaded. If the
`kernels` package is installed, bitsandbytes itself fetches a kernel from the hub on some CPUs, though edgewise does not
need it.
"""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
)
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.utils import cached_file

from edgewise.environment import environment
from edgewise.errors import EdgewiseError
from edgewise.models.devices import first_line, is_out_of_memory
from edgewise.models.loading.folders import folder_of

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
# BERT keeps those two from its pretraining. A spare scale means that quantised weights were taken for plain ones.
_SPARE = re.compile(r"(?!.*(pooler|seq_relationship)\.).*\.(weight|weight_scale|weight_scale_inv)")
_QUANTISERS = {
    "bitsandbytes": ("bitsandbytes", "bitsandbytes"),
    "torchao": ("torchao", "torchao"),
    "quanto": ("optimum.quanto", "optimum-quanto"),
    "compressed-tensors": ("compressed_tensors", "compressed-tensors"),
}
"""By the config's name for a method: the module that it needs, and that module's name for pip."""


@dataclass(frozen=True)
class Pretrained:
    name: str
    """A hub name, `name@revision` or a folder."""
    commit: str | None = None

    def pinned(self) -> "Pretrained":
        """Fix the hub's current commit, so that every file comes from the commit that is recorded."""
        if folder_of(self.name):
            return self
        found = self.find("config.json") or self.find(ADAPTER_CONFIG)
        config = found or self.fetch(cached_file, filename="config.json")  # which says why there is none
        if config is None:
            raise EdgewiseError(f"Cannot load the model {self.name!r}: its repository has no config.json.")
        return replace(self, commit=Path(config).parent.name)

    @cached_property
    def has_adapter(self) -> bool:
        """Asked once, since it may take a request to the hub."""
        return bool(self.find(ADAPTER_CONFIG))

    @property
    def is_adapter(self) -> bool:
        """Whether it holds an adapter without its base model."""
        return self.has_adapter and not any(map(self.find, _WEIGHTS))

    def find(self, filename: str) -> Path | None:
        """A file's path on this machine, or None if there is no such file or the hub cannot be reached."""
        if folder := folder_of(self.name):
            return folder / filename if (folder / filename).is_file() else None
        optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        path = self.fetch(cached_file, filename=filename, **optional)
        return Path(path) if path else None

    def fetch(self, load: Callable[..., Any], **options: Any) -> Any:
        path, _, revision = (folder, "", "") if (folder := folder_of(self.name)) else self.name.partition("@")
        with self.reading():
            return load(path, revision=self.commit or revision or "main", trust_remote_code=False, **options)

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError, RuntimeError, EOFError, UnpicklingError, ImportError) as error:
            if is_out_of_memory(error) or isinstance(error, EdgewiseError):
                raise
            cause = _cause(error, self.name.partition("@")[0])
            raise EdgewiseError(
                f"Cannot load the model {self.name!r} (a hub name, name@revision or a folder): {cause}"
            ) from error

    def config(self) -> Any:
        """Refuses a model that needs a package that is not installed."""
        config = self.fetch(AutoConfig.from_pretrained)
        method = _quantisation(config).get("quant_method")
        if method in _QUANTISERS:
            module, package = _QUANTISERS[method]
            require_package(module, f"{self.name!r} is quantised", package)
        if self.has_adapter:  # transformers applies it with peft, and otherwise leaves it out in silence
            require_package("peft", f"{self.name!r} has an adapter")
        return config

    def language_model(self, config: Any, dtype: torch.dtype, device_map: Any, is_multimodal: bool = False) -> Any:
        """In the class that its weights fit, and dequantised if transformers can. `config` is its own.

        Where there is a class for text alone that leaves the other weights on disk, that is tried first, unless the
        model `is_multimodal`.
        """
        options = {}
        if dequantised_format(config):  # these formats' own kernels have no gradient, or round the activations too
            options["config"] = config = copy.deepcopy(config)
            _quantisation(config)["dequantize"] = True
        first, *others = _auto_classes(config, is_multimodal)
        try:
            model = self.model(dtype, device_map, first, **copy.deepcopy(options))
        except Misfit:
            if not others:
                raise
            model = None  # the other is loaded once the error has let go of this one
        model = self.model(dtype, device_map, others[0], **options) if model is None else model
        self._require_whole_blocks(_quantisation(config).get("weight_block_size"))
        return model

    def _require_whole_blocks(self, block: Sequence[int] | None) -> None:
        """transformers spreads FP8's scales evenly over a matrix, which is wrong if its last block is a partial one."""
        path = self.find("config.json") if block else None
        for file in sorted(path.parent.glob("model*.safetensors")) if path else ():
            with safe_open(file, "pt") as tensors:
                names = set(tensors.keys())
                for name in sorted(name for name in names if f"{name}_scale_inv" in names):
                    shape, grid = (tensors.get_slice(each).get_shape()[-2:] for each in (name, f"{name}_scale_inv"))
                    sizes = zip(shape, grid, block or (), strict=False)
                    if any(n > 1 and (n - 1) * step < size < n * step for size, n, step in sizes):
                        raise EdgewiseError(
                            f"{self.name!r} cannot be dequantised, since {name} has the shape {shape}, which is not a "
                            f"whole number of blocks of {list(block or ())}. Use the model's bfloat16 checkpoint."
                        )

    def model(self, dtype: torch.dtype, device_map: Any, auto: Any, **options: Any) -> Any:
        """From safetensors if there are any, and otherwise from `.bin` files, of which only tensors are read."""
        # Left to itself, transformers asks the hub to convert `.bin` files, which opens a pull request there.
        with environment({"DISABLE_SAFETENSORS_CONVERSION": "1"}):
            model, report = self.fetch(
                auto.from_pretrained,
                dtype=dtype,
                device_map=device_map,
                weights_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are reported, and refused below
                **options,
            )
        # Old checkpoints hold buffers, such as masks, that are no longer read. Spare weights mean a wrong config.
        faults = {
            "lacks": report["missing_keys"],
            "has no place for": [key for key in report["unexpected_keys"] if _SPARE.fullmatch(key)],
            "has the wrong shape for": [key for key, *_ in report["mismatched_keys"]],
        }
        refuse_misfits(self.name, faults)
        return model


def _auto_classes(config: Any, is_multimodal: bool) -> list[Any]:
    text, whole = (
        each.get(type(config), None) for each in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING)
    )
    if whole in (None, text):
        return [AutoModelForCausalLM]
    if text is None:
        return [AutoModelForMultimodalLM]
    reads_it = text._keys_to_ignore_on_load_unexpected or text.__name__ in (config.architectures or ())
    return [AutoModelForCausalLM, AutoModelForMultimodalLM][:: 1 if reads_it and not is_multimodal else -1]


def auto_class(config: Any) -> Any:
    """What builds a language model from the config: the class for text alone, if there is one."""
    return AutoModelForCausalLM if AutoModelForCausalLM in _auto_classes(config, False) else AutoModelForMultimodalLM


def _quantisation(config: Any) -> dict[str, Any]:
    found = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config(decoder=True)))
    return next(filter(None, found), {})


def dequantised_format(config: Any) -> str | None:
    """The name of a saved config's quantisation, if transformers can undo it while loading."""
    method = _quantisation(config).get("quant_method")
    kind = AUTO_QUANTIZATION_CONFIG_MAPPING.get(str(method))
    return method if kind and "dequantize" in inspect.signature(kind.__init__).parameters else None


class Misfit(EdgewiseError):
    """A checkpoint's weights are not those of the class that read it."""


def refuse_misfits(name: str, faults: Mapping[str, Sequence[str]]) -> None:
    """`faults` has the names of weights, by what the checkpoint does wrong with them."""
    for fault, keys in faults.items():
        if keys:
            raise Misfit(f"By its config, the checkpoint {name!r} {fault} {len(keys)} weights: {min(keys)} …")


def require_package(module: str, reason: str, package: str | None = None) -> None:
    if not (find_spec(module.partition(".")[0]) and find_spec(module)):
        package = package or module
        raise EdgewiseError(f"{reason}, which needs {package}. Install it with `pip install {package}`.")


def _cause(error: Exception, path: str | Path) -> str:
    if isinstance(error.__cause__, GatedRepoError):
        return (
            f"it is gated. Accept its terms at https://huggingface.co/{path}, and then log in with `hf auth login` "
            "or set HF_TOKEN, on every machine that loads it."
        )
    if isinstance(error, UnpicklingError | EOFError):  # PyTorch's own message suggests the unsafe way to load it
        return (
            "its .bin file is damaged, or holds objects other than tensors, which could run code when they are read. "
            "Get the file again, or save the model as safetensors with `save_pretrained`."
        )
    if "trust_remote_code" in str(error):
        return (
            "it comes with code of its own, which edgewise never runs. If you trust that code, load the model "
            "yourself in Python, and pass it as `model=`."
        )
    if "size mismatch" in str(error):  # PyTorch lists the weights after its first line
        return str(error).splitlines()[1].strip()
    # The hub's errors say what to do on a later line. The others go on with long lists and dumps.
    return " ".join(str(error).split()) if isinstance(error, OSError | ImportError) else first_line(error)
