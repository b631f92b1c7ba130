"""A run's folder. docs/runs.md describes its files."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load, save

from edgewise.circuits.blocks import Blocks
from edgewise.errors import EdgewiseError

FORMAT = 1

Json = dict[str, Any]


@dataclass(frozen=True)
class NewIn:
    """Asks for a folder under `parent` that is named after the run."""

    parent: Path


Out = str | Path | NewIn


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Folder:
    path: Path

    @staticmethod
    def open(path: str | Path) -> "Folder":
        folder = Folder(Path(path).expanduser())
        if not (folder.path / "run.json").is_file():
            raise EdgewiseError(f"{path} is not a run's folder: it has no run.json.")
        if (found := folder.read("run.json").get("format")) != FORMAT:
            raise EdgewiseError(f"{path} is in format {found}, and this edgewise reads {FORMAT}. Upgrade it.")
        if not (folder.path / "summary.json").is_file():
            raise EdgewiseError(f"The run in {path} did not finish. Repeat its command to go on with it.")
        return folder

    def read(self, name: str) -> Json:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise _damaged(self.path / name, error) from error

    def write(self, name: str, content: Json) -> None:
        write_file(self.path / name, json.dumps(content, allow_nan=False, ensure_ascii=False).encode())

    def has_subtask(self, number: int) -> bool:
        return (self.path / f"{_stem(number)}.json").is_file()

    def read_subtask(self, number: int) -> tuple[Blocks, Json]:
        path = self.path / f"{_stem(number)}.safetensors"
        try:
            tensors = load(path.read_bytes())
            return Blocks(tensors["scores"], tensors["counts"]), self.read(f"{_stem(number)}.json")
        except (OSError, SafetensorError, KeyError) as error:
            raise _damaged(path, error) from error

    def write_subtask(self, number: int, blocks: Blocks, record: Json) -> None:
        write_file(self.path / f"{_stem(number)}.safetensors", save({"scores": blocks.scores, "counts": blocks.counts}))
        self.write(f"{_stem(number)}.json", record)  # last, since it marks the subtask as done


@contextmanager
def claimed(out: Out | None, title: str, identity: Mapping[str, Any]) -> Iterator[Folder | None]:
    """A folder that is new, empty, or holds the run that `identity` describes. Any other is left untouched.

    If the work fails before it has written anything, the folder is free again.
    """
    if out is None:
        yield None
        return
    if isinstance(out, NewIn):
        words = "".join(c if c.isascii() and c.isalnum() else " " for c in title.lower()).split()
        out = out.parent / "-".join([*words, digest(identity)[:6]])[-100:]
    folder, wanted = Folder(Path(out).expanduser()), json.loads(json.dumps({"format": FORMAT, **identity}))
    marker, existed = folder.path / "run.json", folder.path.exists()
    if marker.is_file():
        held = folder.read(marker.name)
        if differing := [key for key in held | wanted if held.get(key) != wanted.get(key)]:
            raise EdgewiseError(
                f"{folder.path} holds a different run (it differs in: {', '.join(differing)}). "
                "Choose another folder, or delete that one."
            )
    elif folder.path.is_file() or any(folder.path.glob("*")):
        raise EdgewiseError(f"{folder.path} is not empty and is not a run's folder. Choose a new one.")
    else:
        folder.write(marker.name, wanted)
    try:
        yield folder
    finally:
        if list(folder.path.glob("*")) == [marker]:
            marker.unlink()
            if not existed:
                folder.path.rmdir()


def write_file(path: Path, content: bytes) -> None:
    """All of `content` or nothing."""
    partial = path.parent / f".{path.name}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise EdgewiseError(f"Cannot write {path}: {error.strerror}.") from error


def _stem(number: int) -> str:
    return f"subtasks/{number:04d}"


def _damaged(path: Path, error: Exception) -> EdgewiseError:
    return EdgewiseError(f"{path} is missing or damaged ({error}).")
