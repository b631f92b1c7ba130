"""A page is mailed, so it names files and folders without saying where they lie on this machine."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from edgewise.store.summaries import Summary
from edgewise.tasks.files.labelled import is_image_path

T = TypeVar("T")

_PATH_KEYS = {"base", "checkpoints", "data", "floor", "folder", "model", "sample", "source", "task", "tokenizer"}
_NAMED_BY_PATH = {"checkpoints", "model", "task"}
_IN_A_SENTENCE = r"""(?:^|(?<=[\s'"`(]))(?:/{}+)+/[^\s/'"`]*[^\s/'"`.,:;)]"""
_WITH_SPACES, _WITHOUT_SPACES = (re.compile(_IN_A_SENTENCE.format(letter)) for letter in ("[^/]", r"[^\s/]"))


class LocalPaths:
    """The absolute paths in a summary, each with the relative one that the page shows in its place."""

    def __init__(self, summary: Summary) -> None:
        paths = set(_paths_in(summary, "", ""))
        for notice in summary.notices or ():  # such as an adapter's base model, which has no field of its own
            for found in _paths_in_sentence(notice):
                if not any(path.startswith(f"{found} ") for path in paths):
                    paths.add(found)
        places = {Path(path) for path in paths}
        self._short = {path: _short(Path(path), places) for path in paths if Path(path).name}
        longest_first = "|".join(map(re.escape, sorted(self._short, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<![\w./])(?:{longest_first})(?![\w-])")

    def left_out_of(self, value: T) -> T:
        """A copy of a text, or of a record with all its texts."""
        shorten = partial(self._pattern.sub, lambda found: self._short[found[0]])
        return _with_texts(value, shorten) if self._short else value

    def as_argument(self, word: str) -> str:
        """With `./`, a folder that the reader lacks is not taken for a model on the hub."""
        return f"./{self._short[word]}" if word in self._short else word


def _paths_in(value: Any, key: str, parent: str) -> Iterator[str]:
    if isinstance(value, str):
        is_path = key in _PATH_KEYS or (key == "name" and parent in _NAMED_BY_PATH) or is_image_path(value)
        if is_path and Path(value).is_absolute():
            yield value
    elif isinstance(value, BaseModel | dict):
        for name, item in dict(value).items():
            yield from _paths_in(item, name, key)
    elif _may_hold_text(value):
        for item in value:
            yield from _paths_in(item, key, parent)


def _paths_in_sentence(sentence: str) -> list[str]:
    """A space ends a path, unless it is part of a folder that exists."""
    spaced = [path for path in _WITH_SPACES.findall(sentence) if os.path.isdir(Path(path).parent)]  # noqa: PTH112
    return [*spaced, *_WITHOUT_SPACES.findall(sentence)]


def _short(path: Path, others: set[Path]) -> str:
    """From the working directory, if it lies there and that names nobody's home. Or else its shortest distinct end."""
    here = Path.cwd()
    if here in path.parents and here not in Path.home().parents:
        return path.relative_to(here).as_posix()
    ends = (path.parts[-kept:] for kept in range(1, len(path.parts)))
    distinct = (end for end in ends if not any(other != path and other.parts[-len(end) :] == end for other in others))
    return "/".join(next(distinct, path.parts[1:]))


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return value if (changed := change(value)) == value else changed
    if isinstance(value, BaseModel):
        fields = {name: _with_texts(item, change) for name, item in value if item is not None}
        return value.model_copy(update={name: x for name, x in fields.items() if x is not getattr(value, name)})
    if isinstance(value, dict):
        return {_with_texts(name, change): _with_texts(item, change) for name, item in value.items()}
    return type(value)(_with_texts(item, change) for item in value) if _may_hold_text(value) else value


def _may_hold_text(value: Any) -> bool:
    return type(value) in (list, tuple) and bool(value) and not isinstance(value[0], float)
