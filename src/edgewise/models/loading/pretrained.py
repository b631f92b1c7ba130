"""Reading a model's or an adapter's files from the hub or a folder, with errors that say what to do.

The adapters are those of the peft library, such as LoRA. They sit inside the base model's layers, and run as part of
them.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields, replace
from importlib.util import find_spec
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import cached_file

from edgewise.environment import environment
from edgewise.errors import EdgewiseError
from edgewise.models.devices import first_line, is_out_of_memory
from edgewise.models.loading.folders import folder_of

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SPARE = re.compile(r"(?!.*(pooler|seq_relationship)\.).*\.weight")  # BERT keeps those two from its pretraining
_QUANTISERS = {
    "bitsandbytes": ("bitsandbytes", "bitsandbytes"),
    "torchao": ("torchao", "torchao"),
    "quanto": ("optimum.quanto", "optimum-quanto"),
}
"""By the config's name for a method: the module that it needs, and that module's name for pip."""
_ADDS_TOKENS = "adds virtual tokens before the input, which no node of the graph writes"
_CANNOT_BE_SCORED = {
    "XLORA": "mixes its experts by a first pass through the whole model, which is a path that no edge describes",
    "POLY": "needs a task's number beside each input",
    "SHADOW": "passes a second stream from layer to layer, which no edge describes",
}
_NOT_SETTINGS = (
    *("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping", "task_type"),
    *("target_modules", "modules_to_save", "runtime_config"),  # the weights' names show the first two
)


@dataclass(frozen=True)
class Pretrained:
    name: str
    """A hub name, `name@revision` or a folder."""
    commit: str | None = None

    def pinned(self) -> "Pretrained":
        """Fix the hub's current commit, so that every file comes from the commit that is recorded."""
        if folder_of(self.name):
            return self
        config = self.find(ADAPTER_CONFIG) or self.fetch(cached_file, filename="config.json")
        if config is None:
            raise EdgewiseError(f"Cannot load the model {self.name!r}: its repository has no config.json.")
        return replace(self, commit=Path(config).parent.name)

    @property
    def is_adapter(self) -> bool:
        """Whether it holds an adapter without its base model."""
        return bool(self.find(ADAPTER_CONFIG)) and not any(map(self.find, _WEIGHTS))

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
        method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
        if method in _QUANTISERS:
            module, package = _QUANTISERS[method]
            require_package(module, f"{self.name!r} is quantised", package)
        if self.find(ADAPTER_CONFIG):  # transformers applies it with peft, and otherwise leaves it out in silence
            require_package("peft", f"{self.name!r} has an adapter")
        return config

    def model(self, dtype: torch.dtype, device_map: Any, auto: Any = AutoModelForCausalLM) -> Any:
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
            )
        # Old checkpoints hold buffers, such as masks, that are no longer read. Spare weights mean a wrong config.
        faults = {
            "lacks": report["missing_keys"],
            "has no place for": [key for key in report["unexpected_keys"] if _SPARE.fullmatch(key)],
            "has the wrong shape for": [key for key, *_ in report["mismatched_keys"]],
        }
        refuse_misfits(self.name, faults)
        return model


def refuse_misfits(name: str, faults: Mapping[str, Sequence[str]]) -> None:
    """`faults` has the names of weights, by what the checkpoint does wrong with them."""
    for fault, keys in faults.items():
        if keys:
            raise EdgewiseError(f"By its config, the checkpoint {name!r} {fault} {len(keys)} weights: {min(keys)} …")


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


@dataclass(frozen=True)
class SavedAdapter:
    files: Pretrained
    config: Any
    base: Pretrained

    @staticmethod
    def read(files: Pretrained) -> "SavedAdapter":
        """Whatever can be refused is refused here, before the base model is downloaded."""
        require_package("peft", f"{files.name!r} is an adapter")
        from peft import PeftConfig

        path = files.find(ADAPTER_CONFIG)
        assert path
        with files.reading():
            try:
                config = PeftConfig.from_pretrained(str(path.parent))
            except (KeyError, TypeError, AttributeError) as error:
                raise ValueError(f"this version of peft does not understand its {ADAPTER_CONFIG} ({error}).") from error
        _check_kind(config)
        if not (files.find("adapter_model.safetensors") or files.find("adapter_model.bin")):
            raise EdgewiseError(f"The adapter {files.name!r} has no adapter_model.safetensors or adapter_model.bin.")
        return SavedAdapter(files, config, _base_of(files, config))

    def applied_to(self, model: Any) -> Any:
        """`model` is changed, and must be one that edgewise has loaded."""
        from peft import PeftModel

        path = self.files.find(ADAPTER_CONFIG)
        assert path
        self.config.inference_mode, self.config.base_model_name_or_path = True, model.name_or_path
        renamed = getattr(model, "_checkpoint_conversion_mapping", {})
        with self.files.reading(), torch.random.fork_rng(devices=[]):  # peft draws weights before it reads them
            adapted = PeftModel(model, self.config)
            report = adapted.load_adapter(
                str(path.parent), "default", torch_device="cpu", key_mapping=renamed, strict_adapter_check="ignore"
            )
        refuse_misfits(self.files.name, {"lacks": report.missing_keys, "has no place for": report.unexpected_keys})
        return adapted.get_base_model()


def _base_of(files: Pretrained, config: Any) -> Pretrained:
    name, mend = config.base_model_name_or_path, f"Set `base_model_name_or_path` in its {ADAPTER_CONFIG}."
    if not name:
        raise EdgewiseError(f"The adapter {files.name!r} does not name its base model. {mend}")
    try:
        base = Pretrained(f"{name}@{config.revision}" if config.revision and not Path(name).exists() else name).pinned()
    except EdgewiseError as error:
        raise EdgewiseError(f"The base model of the adapter {files.name!r} is missing. {mend} {error}") from error
    if base.is_adapter:
        raise EdgewiseError(f"The base model of the adapter {files.name!r} is itself an adapter. {mend}")
    return base


def check_adapters(model: Any) -> None:
    """Refuses a model in memory whose adapters cannot be scored."""
    for path, module in model.named_modules():
        configs = vars(module).get("peft_config") or vars(module).get("_peft_config") or {}
        active = getattr(module, "active_adapters", None)
        for name, config in configs.items():
            if not isinstance(active, list) or name in active:
                _check_kind(config)
        if _is_adapter_layer(module) and module.disable_adapters and getattr(module, "merged", False):
            raise EdgewiseError(
                f"The adapter in {path} is merged and also disabled, so running it would change its weights. "
                "Call `unmerge_adapter()` first."
            )


def _check_kind(config: Any) -> None:
    kind = getattr(config.peft_type, "value", config.peft_type)
    cause = _ADDS_TOKENS if config.is_prompt_learning else _CANNOT_BE_SCORED.get(kind)
    if getattr(config, "alora_invocation_tokens", None):
        cause = "is switched on by tokens of the input (aLoRA), which is a path that no edge describes"
    if config.task_type not in (None, "CAUSAL_LM"):
        cause = f"was trained for {getattr(config.task_type, 'value', config.task_type)}, not to predict tokens"
    if cause:
        raise EdgewiseError(f"This {kind} adapter cannot be scored, since it {cause}. Its base model can.")


def _is_adapter_layer(module: Any) -> bool:
    return isinstance(getattr(type(module), "disable_adapters", None), property)


def adapter_settings(model: Any) -> Iterator[object]:
    """All that decides what the adapters do, apart from their weights."""
    for module in model.modules():
        if _is_adapter_layer(module):
            merged, scaling = getattr(module, "merged_adapters", None), getattr(module, "scaling", None)
            yield module.active_adapters, module.disable_adapters, merged, scaling
        for name, config in vars(module).get("peft_config", {}).items():
            yield name, dict(_changed_settings(config))


def _changed_settings(config: Any) -> Iterator[tuple[str, str]]:
    """Those at their defaults are left out, since a later version of peft adds more."""
    for setting in fields(config):
        default = setting.default if setting.default_factory is MISSING else setting.default_factory()
        if setting.name not in _NOT_SETTINGS and (value := getattr(config, setting.name)) != default:
            yield setting.name, json.dumps(sorted(value) if isinstance(value, set) else value, default=str)
