"""The checkpoints of a series, before any is loaded.

They are found and put in order. Their small files show whether they can be compared, and which tokenizer serves all.
"""

import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig

from edgewise.errors import EdgewiseError
from edgewise.models.loading.folders import folder_of, pinned
from edgewise.models.loading.language_model import bears_16_bits, load_tokenizer
from edgewise.models.loading.pretrained import Pretrained, SavedAdapter
from edgewise.models.tokenizer import first_tokens
from edgewise.records import digest
from edgewise.text import listed

_STEP = re.compile(r"(?:checkpoint|ckpt|step|iter|iteration|epoch)s?[-_=]?(\d+)|^(\d+)$", re.IGNORECASE)
_CONFIGS = ("config.json", "adapter_config.json")
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)
_SIZES = {"num_hidden_layers": "layers", "num_attention_heads": "heads in a layer", "hidden_size": "dimensions"}
_SAME_ARCHITECTURE = "`track` follows one architecture, since it compares the same edges. `compare` takes runs of any."


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    source: Any
    """A hub name, a folder, or a model in memory."""
    step: int | None = None

    @property
    def is_named(self) -> bool:
        return isinstance(self.source, str | Path)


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
    if not isinstance(model, str | Path):
        if not hasattr(model, "forward"):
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
    first = checkpoint_of(base, None if isinstance(base, str | Path) else "base")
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


@dataclass(frozen=True, eq=False)
class CheckpointFiles:
    name: str
    config: Any
    tokenizer: Pretrained | None
    """Where its own tokenizer is, if it has one."""
    signature: str | None
    """Changes whenever its weights may have. None for a model in memory."""

    @staticmethod
    def of(checkpoint: Checkpoint, may_look_up: bool) -> "CheckpointFiles":
        """With `may_look_up`, a model in memory has the tokenizer of the name that it was loaded by."""
        if not checkpoint.is_named:
            name = getattr(checkpoint.source, "name_or_path", None)
            own = _with_tokenizer([Pretrained(name)]) if name and may_look_up else None
            return CheckpointFiles(checkpoint.name, getattr(checkpoint.source, "config", None), own, None)
        files = [Pretrained(str(checkpoint.source)).pinned()]
        files += [SavedAdapter.read(files[0]).base] if files[0].is_adapter else []
        signature = digest([each.commit or _file_states(each.name) for each in files])
        return CheckpointFiles(checkpoint.name, files[-1].config(), _with_tokenizer(files), signature)

    def setting(self, name: str) -> Any:
        text_config = getattr(self.config, "get_text_config", lambda: self.config)()
        return getattr(text_config, name, None)


def require_one_architecture(files: Sequence[CheckpointFiles]) -> None:
    """As far as their configs show. Their graphs are compared too, once they are loaded."""
    for other in files[1:]:
        for name, noun in _SIZES.items():
            ours, theirs = files[0].setting(name), other.setting(name)
            if ours and theirs and ours != theirs:
                raise EdgewiseError(
                    f"{files[0].name} has {ours} {noun} and {other.name} has {theirs}. {_SAME_ARCHITECTURE}"
                )


def common_dtype(checkpoints: Sequence[Checkpoint], files: Sequence[CheckpointFiles]) -> str | None:
    """One that rounds no checkpoint's weights, or None if they all get the same one by default.

    Otherwise a change of rounding would pass for a change in the circuit.
    """
    own = {_own_dtype(each.source) for each in checkpoints}
    narrow = {isinstance(each.config, PreTrainedConfig) and bears_16_bits(each.config) for each in files}
    if len(own) == len(narrow) == 1:
        return None
    return "float64" if torch.float64 in own else "float32"


def _own_dtype(source: Any) -> torch.dtype | None:
    weights = source.parameters() if isinstance(source, torch.nn.Module) else ()
    return next((weight.dtype for weight in weights if weight.is_floating_point()), None)


def different_graphs(first: str, second: str) -> EdgewiseError:
    return EdgewiseError(f"{first} and {second} have different nodes or edges. {_SAME_ARCHITECTURE}")


def shared_tokenizer(
    files: Sequence[CheckpointFiles], given: Any, folder: Path | None, chat: bool
) -> tuple[dict[str, Any], list[str]]:
    """For each checkpoint, the tokenizer to load it with, or None where its own is just the same; and notices.

    All get one tokenizer, or a special token that only some put first would pass for a change in the circuit.
    """
    source = _chosen_tokenizer(files, folder, chat) if given is None else given
    shared = load_tokenizer(source)
    about = f"the tokenizer of {source}" if isinstance(source, str | Path) else "the given tokenizer"
    tokenizers, overridden = dict.fromkeys((each.name for each in files), source), []
    for each in files:
        if own := each.tokenizer and load_tokenizer(each.tokenizer):
            _require_same_vocabulary(shared, own, about, each.name)
            if _behaviour(own, chat) == _behaviour(shared, chat):
                tokenizers[each.name] = None
            else:
                overridden.append(each.name)
    return tokenizers, list(_notices(files, about, overridden))


def shared_processor(checkpoints: Sequence[Checkpoint], folder: Path | None) -> str | None:
    """Where the first image processor is. All get that one, so that they see the same pixels."""
    names = [each.source if each.is_named else getattr(each.source, "name_or_path", None) for each in checkpoints]
    places = (Pretrained(str(name)) for name in (*names, folder) if name)
    return next((place.name for place in places if place.find("preprocessor_config.json")), None)


def _chosen_tokenizer(files: Sequence[CheckpointFiles], folder: Path | None, chat: bool) -> str:
    """That of the first checkpoint with one, and with a chat template if needed. A trainer may leave it in `folder`."""
    beside = _with_tokenizer([Pretrained(str(folder))]) if folder and not (folder / "run.json").exists() else None
    known = [each for each in (*(each.tokenizer for each in files), beside) if each]
    if not known:
        raise EdgewiseError(
            "None of the checkpoints has a tokenizer. Give the one that they were trained with, by its name on the hub "
            "or its folder, as `--tokenizer`."
        )
    return next((each for each in known if not chat or load_tokenizer(each).chat_template), known[0]).name


def _notices(files: Sequence[CheckpointFiles], about: str, overridden: Sequence[str]) -> Iterator[str]:
    if overridden:
        yield (
            f"So that all get the same tokens, every checkpoint was scored with {about}. These have their own, with "
            f"other special tokens or settings: {listed(overridden)}."
        )
    if len({each.setting("vocab_size") for each in files} - {None}) > 1:
        yield (
            "The checkpoints differ in the size of their vocabularies, so Fisher scores' random probes differ a little "
            "between them. That adds noise, which the tests allow for."
        )


def _require_same_vocabulary(shared: Any, own: Any, about: str, name: str) -> None:
    """Special and added tokens may differ. No task's text has them."""
    added = {*shared.added_tokens_decoder, *own.added_tokens_decoder}
    ours, theirs = ({i: token for token, i in each.get_vocab().items() if i not in added} for each in (shared, own))
    if differing := [i for i in sorted({*ours, *theirs}) if ours.get(i) != theirs.get(i)]:
        i = differing[0]
        raise EdgewiseError(
            f"{name} has another vocabulary than {about}: token {i} is {theirs.get(i)!r} in one and {ours.get(i)!r} in "
            "the other. They cannot be scored on the same tokens. Run `stability` on each, and then `compare`."
        )


def _behaviour(tokenizer: Any, chat: bool) -> list[object]:
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    return [
        rules,
        tokenizer.bos_token_id,
        first_tokens(tokenizer),
        tokenizer.eos_token_id,
        tokenizer.pad_token_id,
        chat and tokenizer.chat_template,
    ]


def _with_tokenizer(candidates: Sequence[Pretrained]) -> Pretrained | None:
    return next(
        (each for each in candidates if each.find("tokenizer_config.json") or each.find("tokenizer.json")), None
    )


def _file_states(name: str) -> list[object]:
    folder = folder_of(name)
    assert folder
    states = ((path.name, path.stat()) for path in sorted(folder.iterdir()) if path.is_file())
    return [[name, state.st_size, state.st_mtime_ns, state.st_ctime_ns] for name, state in states]
