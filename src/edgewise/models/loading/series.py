"""What the small files of a series' checkpoints show: whether they can be compared, and which tokenizer serves all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from edgewise.errors import EdgewiseError
from edgewise.models.copies import unwrapped
from edgewise.models.loading.adapters import SavedAdapter
from edgewise.models.loading.folders import Checkpoint, folder_of
from edgewise.models.loading.language_model import bears_16_bits, load_tokenizer
from edgewise.models.loading.pretrained import Pretrained
from edgewise.models.tokenizer import first_tokens
from edgewise.options.loaded import Loaded
from edgewise.records import digest
from edgewise.text import listed

_SIZES = {"num_hidden_layers": "layers", "num_attention_heads": "heads in a layer", "hidden_size": "dimensions"}
_SAME_ARCHITECTURE = "`track` follows one architecture, since it compares the same edges. `compare` takes runs of any."


@dataclass(frozen=True, eq=False)
class CheckpointFiles:
    name: str
    config: Any
    tokenizer: Pretrained | None
    """Where its own tokenizer is, if it has one."""
    signature: str | None
    """Changes whenever its weights may have. None for a model in memory."""
    loaded_tokenizer: Any = None
    """Its own, if a `PatchableModel` has loaded that already."""

    @staticmethod
    def of(checkpoint: Checkpoint, may_look_up: bool) -> "CheckpointFiles":
        """With `may_look_up`, a model in memory has the tokenizer of the name that it was loaded by."""
        if isinstance(checkpoint.source, Loaded):  # its files may have changed since, so they give no signature
            saved = CheckpointFiles.of(replace(checkpoint, source=checkpoint.origin), may_look_up)
            own = None if checkpoint.source._spec.tokenizer else saved.tokenizer
            loaded = checkpoint.source._held.tokenizer if own else None
            return replace(saved, signature=None, tokenizer=own, loaded_tokenizer=loaded)
        if not checkpoint.is_named:
            model = unwrapped(checkpoint.source) if isinstance(checkpoint.source, torch.nn.Module) else None
            name = getattr(model, "name_or_path", None)
            own = _with_tokenizer([Pretrained(name)]) if name and may_look_up else None
            return CheckpointFiles(checkpoint.name, getattr(model, "config", None), own, None)
        files = [Pretrained(str(checkpoint.source)).pinned()]
        files += [SavedAdapter.read(files[0]).base] if files[0].is_adapter else []
        signature = digest([each.commit or _file_states(each.name) for each in files])
        return CheckpointFiles(checkpoint.name, files[-1].config(), _with_tokenizer(files), signature)

    def own_tokenizer(self) -> Any:
        return self.loaded_tokenizer or load_tokenizer(self.tokenizer)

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
    if isinstance(source, Loaded):
        return getattr(torch, source._held.dtype)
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
    owner = next((each for each in files if each.tokenizer and each.tokenizer.name == source), None)
    shared = owner.own_tokenizer() if owner else load_tokenizer(source)
    about = f"the tokenizer of {source}" if isinstance(source, str | Path) else "the given tokenizer"
    tokenizers, overridden = dict.fromkeys((each.name for each in files), source), []
    behaviour = _behaviour(shared, chat)
    for each in (each for each in files if each.tokenizer):
        if each is owner or _behaviour(own := each.own_tokenizer(), chat) == behaviour:
            tokenizers[each.name] = None
        else:
            _require_same_vocabulary(shared, own, about, each.name)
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
