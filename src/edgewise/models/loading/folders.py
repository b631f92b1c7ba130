"""What is known of a model before it is loaded: its folder, its language and its kind. This imports no PyTorch."""

import json
import os
from pathlib import Path
from typing import Any

from edgewise.errors import EdgewiseError

SHIPPED = "edgewise/dyck-2"
"""The checkpoint that comes with the package: two layers of three heads, trained on Dyck-(2, 8)."""
HEADS = ("SequenceClassification", "MaskedLM", "ImageClassification")
PLAIN = "plain"
"""A PyTorch module that looks up no tokens, such as an MLP or a CNN."""


def folder_of(name: str | Path) -> Path | None:
    """The model's folder, or None for a name on the hub. A training run stands for its last checkpoint."""
    if name == SHIPPED:
        return Path(__file__).with_name(Path(SHIPPED).name)
    folder = Path(os.path.expanduser(name))  # noqa: PTH111  (Path's raises an error for an unknown user)
    is_run = (folder / "run.json").is_file() or (folder / "states").is_dir()  # its run.json may have been lost
    if not is_run or (folder / "config.json").is_file():
        return folder if folder.exists() else None
    if steps := [path.parent for path in folder.glob("checkpoints/step-*/config.json")]:
        return max(steps, key=lambda path: (len(path.name), path.name))
    inside = min(folder.glob("*/checkpoints"), default=None)
    offer = f" Name one of the runs in it, such as {inside.parent}." if inside else ""
    raise EdgewiseError(f"{name} is a run's folder with no checkpoint of its own.{offer}")


def pinned(model: Any) -> Any:
    """Replace a training run's folder with its latest checkpoint, since the training may go on."""
    if not isinstance(model, str | Path) or model == SHIPPED:
        return model
    folder = folder_of(model)
    return f"./{SHIPPED}" if folder == Path(SHIPPED) else str(folder or model)


def short_name(name: str) -> str:
    """The model's part of an output folder's name. For a checkpoint, it names the training run too."""
    path = Path(name)
    return f"{path.parent.parent.name} {path.name}" if path.parent.name == "checkpoints" else path.name


def located(name: str | Path) -> str | Path:
    """A folder's absolute path, or a hub name as it is: either finds the model from any working directory."""
    return Path(name).resolve() if name != SHIPPED and Path(name).exists() else str(name)


def language_of(model: Any) -> dict[str, Any]:
    """The language that `train` trained a checkpoint on. Empty for any other model."""
    if not isinstance(model, str | Path):
        return getattr(getattr(model, "config", None), "language", None) or {}
    folder = folder_of(model)
    try:
        return (folder and json.loads((folder / "config.json").read_bytes()).get("language")) or {}
    except (OSError, ValueError):
        return {}  # loading the model says what is wrong with it


def classifier_kind(model: Any) -> str | None:
    """One of `HEADS`, or `PLAIN`. None for a language model, and for anything that loading will find fault with."""
    if isinstance(model, str | Path):
        return _head_among(_architectures(str(model)))
    if not hasattr(model, "modules"):
        return None
    classes = [[kind.__name__ for kind in type(module).__mro__] for module in model.modules()]
    is_wrapped = type(model).__module__.startswith(("peft.", "torch._dynamo", "torch.nn.parallel"))
    head = _head_among([name for names in classes[: 3 if is_wrapped else 1] for name in names])
    reads_tokens = any("Embedding" in names or "GenerationMixin" in names for names in classes)
    return head or (None if reads_tokens else PLAIN)


def _head_among(names: list[str]) -> str | None:
    return next((head for name in names for head in HEADS if name.endswith(f"For{head}")), None)


def _architectures(name: str) -> list[str]:
    try:
        path = folder / "config.json" if (folder := folder_of(name)) else _hub_config(*name.partition("@")[::2])
        return list(map(str, json.loads(Path(path).read_bytes())["architectures"]))
    except Exception:  # loading the model says what is wrong with it, which the hub's client reports in many ways
        return []


def _hub_config(name: str, revision: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, "config.json", revision=revision or None)
    return cached if isinstance(cached, str) else hf_hub_download(name, "config.json", revision=revision or None)
