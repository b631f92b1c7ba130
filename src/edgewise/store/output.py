"""Choosing and locking the folder that a command writes to. A folder that holds anything else is left untouched."""

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.records import digest
from edgewise.store.folder import (
    COPY,
    FORMAT,
    LEASE,
    LOCK,
    MARKER,
    UNFINISHED,
    Folder,
    Settings,
    is_locked,
    lock,
    read_marker,
    require_unlocked,
    write_marker,
)


@dataclass(frozen=True)
class NewIn:
    """Asks for a folder under `parent` that is named after the run, or from `prune`, for a file there."""

    parent: Path


@dataclass(frozen=True)
class PartOfRecipe:
    """The folder of one of a reproduction's runs. The reproduction's own folder decides how large that must be."""

    path: Path


Out = str | Path | NewIn | PartOfRecipe
WouldLose = Callable[[Folder, Settings | None, Settings], list[str]]
"""From a folder, its extent if that is known, and a command's extent: the settings in which the command is smaller."""
CompareFiles = Callable[[Folder], list[str] | None]
"""For a folder without its run.json: the settings in which its other files differ, or None if they cannot tell."""


def differing(first: Mapping[str, object], second: Mapping[str, object], but: Collection[str] = ()) -> list[str]:
    return [key for key in {**first, **second} if key not in but and first.get(key) != second.get(key)]


def with_method(stored: Mapping[str, Any]) -> Settings:
    """A stored run's settings. Up to version 0.2.0, a recipe recorded no method where it took the default, eap-ig."""
    is_unrecorded = "method" not in stored and stored.get("recipe", "dyck") != "dyck"
    return {**stored, "method": "eap-ig"} if is_unrecorded else dict(stored)


def compare_arguments(arguments: Settings, but: Collection[str], folder: Folder) -> list[str] | None:
    """A `CompareFiles` that goes by the arguments in the folder's summary."""
    if not (summary := folder.summary()):
        return None
    return differing(with_method(summary.get("arguments", {})), json.loads(json.dumps(arguments)), but)


def _smaller_numbers(folder: Folder, stored: Settings | None, wanted: Settings) -> list[str]:
    """A `WouldLose` for an extent made of numbers. Only a finished run binds them."""
    finished = {**(stored or {}), **folder.summary().get("arguments", {})} if folder.is_finished() else {}
    changed = [key for key in wanted if key in finished and finished[key] != wanted[key]]
    return [key for key in changed if not (finished[key] or math.inf) < (wanted[key] or 0)]


@contextmanager
def open_output(
    out: Out | None,
    title: str,
    identity: Settings,
    extent: Settings | None = None,
    would_lose: WouldLose = _smaller_numbers,
    *,
    adjustable: Collection[str] = (),
    compare_files: CompareFiles = lambda _: None,
) -> Iterator[Folder | None]:
    """Lock a folder that has no work in it, or that holds the run which `identity` describes.

    `extent` says how far the run goes, and may grow. The `adjustable` keys of `identity` may change until it finishes.
    """
    if out is None:
        yield None
        return
    marker = json.loads(json.dumps({"format": FORMAT, **identity, "extent": extent or {}}))
    request = _Request(marker, would_lose, adjustable, compare_files)
    path = _default_path(out.parent, title, identity, request) if isinstance(out, NewIn) else _path_of(out)
    request.require_usable(path)  # before locking too, since the lock's file has no place in a stranger's folder
    with _removed_if_empty(path), lock(path) as require_lock:
        request.require_usable(path)
        try:
            write_marker(path, marker)
            yield Folder(path, require_lock)
        finally:
            if _contents(path) in ([], [MARKER]):  # the work failed before it had written anything
                for name in MARKER, COPY:
                    (path / name).unlink(missing_ok=True)


def require_free(out: Out | None) -> None:
    """Refuse a folder that is in use now, before a model is loaded beside the one that is working on it."""
    if out is not None and not isinstance(out, NewIn):
        require_unlocked(_path_of(out))


@dataclass(frozen=True)
class _Request:
    marker: Settings
    would_lose: WouldLose
    adjustable: Collection[str]
    compare_files: CompareFiles

    def require_usable(self, path: Path) -> None:
        if message := self.refusal(path):
            raise EdgewiseError(message)

    def refusal(self, path: Path) -> str | None:
        folder, stored = Folder(path), read_marker(path)
        is_occupied = _has_work(path) if stored else path.is_file() or bool(_contents(path))
        if not is_occupied:
            return None
        may_differ = ["extent"] if folder.is_finished() else ["extent", *self.adjustable]
        differences = differing(with_method(stored), self.marker, may_differ) if stored else self.compare_files(folder)
        if differences is None:
            return _unrecognised(folder)
        differences = differences or self.would_lose(folder, stored and stored.get("extent"), self.marker["extent"])
        if not differences:
            return None
        mend = "Choose another folder, or delete that one."
        method = with_method(stored or folder.summary().get("arguments", {})).get("method")
        if method and method != self.marker.get("method", method) and not {"command", "recipe"} & set(differences):
            mend = f"To go on with that run, give `--method {method}`. Otherwise choose another folder."
        return f"{path} holds a different run (it differs in: {', '.join(differences)}). {mend}"


def _unrecognised(folder: Folder) -> str:
    if folder.has_units() or (folder.path / MARKER).exists():
        return (
            f"{folder.path} has no run.json that edgewise can read, and its other files do not show that it holds "
            "this run. Choose a new folder. If it does hold this run, start the command in a new folder, and copy "
            "the run.json that it writes there into this one."
        )
    return f"{folder.path} is not empty and is not a run's folder. Choose a new one."


def _default_path(parent: Path, title: str, identity: Settings, request: _Request) -> Path:
    """Among `name`, `name-2` and so on: this run's folder, or else one that it can go on in, or else a new one."""
    words = "".join(c if c.isascii() and c.isalnum() else " " for c in title.lower()).split()
    # A recipe that recorded no method has a folder whose name was made without one.
    without_method = {key: value for key, value in identity.items() if key != "method"}
    name, earlier_name = ("-".join([*words, digest(each)[:6]])[-100:] for each in (identity, without_method))
    names = {name, earlier_name} if with_method(without_method) == identity else {name}
    existing = sorted(path for each in names for path in parent.glob(f"{each}*"))
    same_run = (path for path in existing if read_marker(path) == request.marker)
    with_work_first = sorted(existing, key=lambda path: not _has_work(path))
    usable = (path for path in with_work_first if not request.refusal(path) and not is_locked(path))
    numbered = [parent / name, *(parent / f"{name}-{number}" for number in range(2, len(existing) + 2))]
    return next(chain(same_run, usable, (path for path in numbered if path not in existing)))


@contextmanager
def _removed_if_empty(path: Path) -> Iterator[None]:
    new_folders = list(takewhile(lambda folder: not folder.exists(), [path, *path.parents]))
    try:
        yield
    finally:
        with suppress(OSError):
            for folder in new_folders:
                folder.rmdir()


def _path_of(out: str | Path | PartOfRecipe) -> Path:
    return out.path if isinstance(out, PartOfRecipe) else Path(out).expanduser()


def _is_left_behind(file: Path) -> bool:
    """Whether it is one of the hidden files that a killed process leaves, none of which is work."""
    is_partial = file.name.startswith(".") and file.suffix == ".partial"
    return is_partial or file.name in (LOCK, COPY) or file.name.startswith(LEASE)


def _contents(path: Path) -> list[str]:
    return [entry.name for entry in path.glob("*") if not _is_left_behind(entry)]


def _has_work(path: Path) -> bool:
    """A run that was killed before it stored anything has only a run.json, as have the runs within it."""
    files = (entry for entry in path.rglob("*") if not entry.is_dir() and entry.parent != path / UNFINISHED)
    return any(file.name != MARKER and not _is_left_behind(file) for file in files)
