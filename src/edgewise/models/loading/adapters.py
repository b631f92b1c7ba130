"""The adapters of the peft library, such as LoRA. They sit inside the base model's layers, and run as part of them.

A saved adapter names its base model, but not what was done to that before training. Its weights' names and shapes show
which class held it, and how many tokens it had.

New tokens keep their embeddings if the adapter saved those. With only weights on top of them, they start from the mean
embedding, and with neither they are left out. Adapters that add tokens to the prompt, or that depend on more than a
layer's input, are refused.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from edgewise.errors import EdgewiseError
from edgewise.models.loading.pretrained import ADAPTER_CONFIG, Pretrained, refuse_misfits, require_package

_OF_TEXT_CLASS = re.compile(r"(model\.(layers|embed_tokens|norm)|lm_head)\.")
_WRAPPED = ("token_adapter", "original_module", "modules_to_save")
_STEM = re.compile(rf"(.+?)\.(?=\d+\.|lora_|(base_layer|{'|'.join(_WRAPPED)})\.|\w+$)")
"""The list of blocks that holds a weight, or else its module."""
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
class SavedAdapter:
    files: Pretrained
    config: Any
    base: Pretrained
    shapes: Mapping[str, tuple[int, ...]]
    """Of its weights, by their names within the base model."""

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
        weights = files.find("adapter_model.safetensors") or files.find("adapter_model.bin")
        if not weights:
            raise EdgewiseError(f"The adapter {files.name!r} has no adapter_model.safetensors or adapter_model.bin.")
        with files.reading():
            shapes = {name.removeprefix("base_model.model."): shape for name, shape in _shapes_in(weights).items()}
        return SavedAdapter(files, config, _base_of(files, config), shapes)

    @property
    def needs_multimodal_class(self) -> bool:
        """If its base model has one, and a class for text alone too."""
        return not all(map(_OF_TEXT_CLASS.match, self.shapes))

    def applied_to(self, model: Any) -> tuple[Any, list[str]]:
        """The model with the adapter inside it, and notices. `model` is changed, so it is one that edgewise loaded."""
        from peft import PeftModel

        path = self.files.find(ADAPTER_CONFIG)
        assert path
        self.config.inference_mode, self.config.base_model_name_or_path = True, model.name_or_path
        moved = _moved_stems(model, self.shapes)
        shapes = {_renamed(name, moved): shape for name, shape in self.shapes.items()}
        if moved:
            self.config.target_modules = _targets(model, shapes) or self.config.target_modules
        renamed = {f"^{re.escape(old)}\\.": f"{new}." for old, new in moved.items()}
        with self.files.reading(), torch.random.fork_rng(devices=[]):  # peft draws weights before it reads them
            notices = _resize_embeddings(model, shapes, getattr(self.config, "trainable_token_indices", None))
            adapted = PeftModel(model, self.config)
            try:
                report = adapted.load_adapter(
                    str(path.parent), "default", torch_device="cpu", key_mapping=renamed, strict_adapter_check="ignore"
                )
            except KeyError as error:  # of one of its `modules_to_save`
                raise ValueError(f"it lacks the weight {error}.") from error
        # peft saves an embedding that was both resized and trained twice, and reads only one of the two.
        spare = [name for name in report.unexpected_keys if ".modules_to_save." not in name]
        refuse_misfits(self.files.name, {"lacks": report.missing_keys, "has no place for": spare})
        return adapted.get_base_model(), notices


def _shapes_in(file: Path) -> dict[str, tuple[int, ...]]:
    if file.suffix == ".bin":
        return {name: tuple(x.shape) for name, x in torch.load(file, "meta", weights_only=True).items()}
    with safe_open(file, "pt") as tensors:
        return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118


def _moved_stems(model: Any, names: Mapping[str, Any]) -> dict[str, str]:
    """The new paths of parts that had others in training, under an earlier transformers or in a class for text."""
    paths = {module: path for path, module in model.named_modules()}
    known, moved = set(paths.values()), {}
    for stem in sorted({found[1] for name in names if (found := _STEM.match(name))} - known):
        converted = f"{stem}."
        for conversion in get_model_conversion_mapping(model):
            if isinstance(conversion, WeightRenaming):
                converted, _ = conversion.rename_source_key(converted)
        in_decoder = f"{paths.get(model.get_decoder())}.{stem.removeprefix('model.')}"
        beside_decoder = f"{paths.get(model.get_decoder(), '').rpartition('.')[0]}.{stem}"
        places = converted.removesuffix("."), in_decoder, beside_decoder, f"language_model.{stem}"
        if place := next((each for each in places if each in known), None):
            moved[stem] = place
    return moved


def _renamed(name: str, moved: Mapping[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in moved.items() if name.startswith(f"{old}.")), name)


def _targets(model: Any, names: Mapping[str, Any]) -> set[str]:
    """The layers that the weights adapt. Empty if any is not one of the model's, as an expert that is now fused."""
    layers, targets = {path for path, module in model.named_modules() if not module._modules}, set()
    for name in names:
        parts = name.split(".")
        end = next((end for end in range(len(parts)) if ".".join(parts[:end]) in layers), None)
        if end is None:
            return set()
        if parts[end] not in ("weight", "bias", *_WRAPPED):
            targets.add(".".join(parts[:end]))
    return targets


@torch.no_grad()
def _resize_embeddings(model: Any, shapes: Mapping[str, tuple[int, ...]], trained_tokens: Any) -> list[str]:
    """Gives the model as many tokens as it had in training, and a notice if the new ones' rows were not saved.

    Those are then the mean row, which is how transformers starts them, but for a noise of 1e-9 times the covariance.
    """
    paths = {module: path for path, module in model.named_modules()}
    layers = [each for each in (model.get_input_embeddings(), model.get_output_embeddings()) if each is not None]
    before = [len(layer.weight) for layer in layers]
    lists = trained_tokens.values() if isinstance(trained_tokens, dict) else [trained_tokens or []]
    sizes, saved = [token + 1 for tokens in lists for token in tokens if token >= before[0]], set()
    for layer, rows in zip(layers, before, strict=True):
        for name, shape in shapes.items():
            part = name.removeprefix(f"{paths[layer]}.")
            is_whole = part in ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
            size = shape[0] if is_whole or part == "lora_B.weight" else shape[1] if part == "lora_embedding_A" else rows
            sizes += [size] if size != rows else []
            saved |= {layer.weight.data_ptr()} if is_whole else set()
    if not sizes:
        return []
    old = {name: (weight.shape, weight.data_ptr() in saved) for name, weight in model.named_parameters()}
    model.resize_token_embeddings(max(sizes), mean_resizing=False)
    # Gemma 4 has another table of tokens, for the inputs of its layers.
    grown = [(weight, *old[name]) for name, weight in model.named_parameters() if weight.shape > old[name][0]]
    for weight, (rows, *_), _ in grown:
        weight[rows:] = weight[:rows].mean(0, dtype=torch.promote_types(weight.dtype, torch.float32))
    if all(is_saved or weight.ndim == 1 for weight, _, is_saved in grown):
        return []
    return [
        f"The adapter was trained with {max(sizes):,} tokens, and its base model has {before[0]:,}. Embeddings that "
        "were not saved with it are the mean of the others, which is how transformers starts them."
    ]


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
