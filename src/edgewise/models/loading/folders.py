"""What is known of a model before it is loaded: its folder, its language and its kind. This imports no PyTorch.

The checkpoints of a series are also found here, and put in order.
"""

import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from edgewise.errors import EdgewiseError
from edgewise.options.loaded import origin_of
from edgewise.text import listed

SHIPPED = "edgewise/dyck-2"
"""The checkpoint that comes with the package: two layers of three heads, trained on Dyck-(2, 8)."""
HEADS = ("SequenceClassification", "MaskedLM", "ImageClassification")
PLAIN = "plain"
"""A PyTorch module that looks up no tokens, such as an MLP or a CNN."""

_STEP = re.compile(r"(?:checkpoint|ckpt|step|iter|iteration|epoch)s?[-_=]?(\d+)|^(\d+)$", re.IGNORECASE)
_CONFIGS = ("config.json", "adapter_config.json")
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)


def folder_of(name: str | Path) -> Path | None:
    """The model's folder, or None for a name on the hub. A training run stands for its last checkpoint."""
    if name == SHIPPED:
        return Path(__file__).with_name(Path(SHIPPED).name)
    folder = Path(os.path.expanduser(name))  # noqa: PTH111  (Path's raises an error for an unknown user)
    is_run = any((folder / each).exists() for each in ("run.json", "pieces", "states"))  # its run.json may be lost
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
    model = origin_of(model)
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


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    source: Any
    """A hub name, a folder, a model in memory, or a `PatchableModel`."""
    step: int | None = None

    @property
    def origin(self) -> Any:
        return origin_of(self.source)

    @property
    def is_named(self) -> bool:
        return isinstance(self.origin, str | Path)


@dataclass(frozen=True, eq=False)
class Checkpoints:
    """A series, as it was given."""

    in_order: Sequence[Checkpoint]
    folder: Path | None
    """The folder of checkpoints, if that is how they were given."""
    notices: Sequence[str]


def checkpoints_in(given: str | Path) -> tuple[list[Checkpoint], list[str]]:
    """The numbered checkpoints of a folder, in order of step, and notices about what was left out."""
    folder = Path(given).expanduser()
    if not folder.is_dir():
        raise EdgewiseError(f"{given} is not a folder. For models on the hub, give each with `--model`.")
    numbered, others = _subfolders(folder)
    if not numbered and (folder / "checkpoints").is_dir():
        numbered, others = _subfolders(folder / "checkpoints")
    if not numbered:
        has = f" It has the models {listed(others)}." if others else " It is itself a model." * _is_model(folder)
        raise EdgewiseError(
            f"{given} holds no numbered checkpoints, such as checkpoint-500 or step-000100.{has} Give the folder "
            "that holds them, or give each model in order with `--model`."
        )
    found = sorted((Checkpoint(path.name, str(path), step_of(path.name)) for path in numbered), key=_step)
    for first, second in pairwise(found):
        if first.step == second.step or _stem(first.name) != _stem(second.name):
            raise EdgewiseError(
                f"{given} has both {first.name} and {second.name}, so the order of its checkpoints is not clear. "
                "Give each in order with `--model`."
            )
    notices = [f"These models have no step in their names, and were left out: {listed(others)}."] if others else []
    if fault := _unfinished(Path(found[-1].source)):
        notices.append(f"{found.pop().name} was left out, since {fault}. It may still be being written.")
    for checkpoint in found:
        if fault := _unfinished(Path(checkpoint.source)):
            raise EdgewiseError(f"{checkpoint.source} cannot be loaded, since {fault}. Move it out of the folder.")
    return found, notices


def listed_checkpoints(models: Any) -> tuple[list[Checkpoint], list[str]]:
    """In the order given, or in order of step if all are steps of one run. A mapping gives names or steps."""
    if isinstance(models, str | Path) or not isinstance(models, Iterable) or hasattr(models, "forward"):
        models = [models]
    if isinstance(models, Mapping):
        keys = {key: int(key) if hasattr(key, "__index__") else None for key in models}
        found = [checkpoint_of(models[key], str(key) if step is None else f"step {step}") for key, step in keys.items()]
    else:
        found = [checkpoint_of(model, number=number) for number, model in enumerate(models, 1)]
    steps = [step_of(each.name) for each in found]
    if None in steps or len(set(steps)) < len(steps) or len({_stem(each.name) for each in found}) > 1:
        return _named_apart(found), []
    ordered = sorted((replace(each, step=step) for each, step in zip(found, steps, strict=True)), key=_step)
    return ordered, ["The models were put in order of step."] if [each.step for each in ordered] != steps else []


def checkpoint_of(model: Any, name: str | None = None, number: int = 1) -> Checkpoint:
    if isinstance(origin := origin_of(model), str | Path) and origin is not model:
        return Checkpoint(name or str(origin), model)
    if not isinstance(model, str | Path):
        if not hasattr(origin, "forward"):
            raise EdgewiseError(f"A checkpoint is a hub name, a folder or a model, not a {type(model).__name__}.")
        return Checkpoint(name or f"model {number}", model)
    folder = folder_of(model)
    if folder and not _is_model(folder) and _subfolders(folder)[0]:
        raise EdgewiseError(f"{model} is a folder of checkpoints. Give it as `--checkpoints`.")
    if folder and (fault := _unfinished(folder)):
        raise EdgewiseError(f"{model} cannot be loaded, since {fault}.")
    return Checkpoint(name or str(model), pinned(model))


def after_base(base: Any, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """The model that training started from goes first, as step 0 unless a checkpoint is that."""
    first = checkpoint_of(base, None if isinstance(origin_of(base), str | Path) else "base")
    has_room = all(each.step for each in checkpoints)
    return _named_apart([replace(first, step=0 if has_room else None), *checkpoints])


def labels_of(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """The shortest ends of their names that tell them apart, such as `SmolLM2-135M` or `step1000`."""
    parts = [re.split(r"(?<=[/\\])|(?<=@)(?=step)", each.name.rstrip("/\\")) for each in checkpoints]
    for kept in range(1, max(map(len, parts)) + 1):
        if len(set(labels := ["".join(each[-kept:]) for each in parts])) == len(parts):
            return labels
    return [each.name for each in checkpoints]


def step_of(name: str) -> int | None:
    found = _step_in(name)
    return int(found[1] or found[2]) if found else None


def _step_in(name: str) -> re.Match[str] | None:
    """Only the last part of a path, or a hub name's revision, can hold the step."""
    return _STEP.search(re.split(r"[/\\@]", name.rstrip("/\\"))[-1].replace("step ", "step"))


def _stem(name: str) -> tuple[Path, str, str]:
    """All that comes before the step. The checkpoints of one run agree in it."""
    found = _step_in(name)
    return (
        Path(name).parent,
        Path(name).name.rpartition("@")[0],
        found.string[: found.start(found.lastindex or 0)] if found else name,
    )


def _step(checkpoint: Checkpoint) -> int:
    return checkpoint.step or 0


def _named_apart(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    names = [each.name for each in checkpoints]
    return [
        replace(each, name=f"{each.name} ({names[:i].count(each.name) + 1})") if each.name in names[:i] else each
        for i, each in enumerate(checkpoints)
    ]


def _subfolders(folder: Path) -> tuple[list[Path], list[str]]:
    """The numbered folders, and the names of other models' folders. Some trainers write to `tmp-checkpoint-N` first."""
    try:
        inside = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "tmp-")))
    except OSError as error:
        raise EdgewiseError(f"Cannot read {folder}: {error.strerror}.") from error
    stems = {_stem(path.name) for path in inside if step_of(path.name) is not None and _is_model(path)}
    numbered = [path for path in inside if step_of(path.name) is not None and _stem(path.name) in stems]
    return numbered, [path.name for path in inside if path not in numbered and _is_model(path)]


def _is_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (*_CONFIGS, *_WEIGHTS))


def _unfinished(folder: Path) -> str | None:
    """What shows that a model's folder was not written to the end, if anything does."""
    if not any((folder / name).is_file() for name in _CONFIGS):
        return "it has no config.json or adapter_config.json"
    weights = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if weights is None:
        return "it has no weights"
    settings = [folder / name for name in (*_CONFIGS, "tokenizer.json", "tokenizer_config.json")]
    for path in _whole_files(weights, [path for path in settings if path.is_file()]):
        if not _is_whole(path):
            return f"its {path.name} is {'cut short or damaged' if path.exists() else 'missing'}"
    return None


def _whole_files(weights: Path, settings: Sequence[Path]) -> Iterator[Path]:
    """The files that must be whole. An index is read only after it has been checked."""
    yield from (*settings, weights)
    if weights.suffix == ".json":
        yield from (
            weights.with_name(name) for name in sorted({*json.loads(weights.read_bytes())["weight_map"].values()})
        )


def _is_whole(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
            return not path.name.endswith(".index.json") or bool(content["weight_map"])
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy"):  # it checks the file's length against its header
                return True
        with path.open("rb") as file:  # PyTorch's files are archives, apart from old ones that start as a pickle does
            return file.read(1) == b"\x80" or zipfile.is_zipfile(file)
    except (OSError, ValueError, KeyError, TypeError, SafetensorError):
        return False
