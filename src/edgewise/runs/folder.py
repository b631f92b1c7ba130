"""A run's folder. docs/runs.md describes its files."""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from edgewise.errors import EdgewiseError
from edgewise.stats.plain import Json

FORMAT = 1

_MARKER, _LOCK = "run.json", ".lock"
_RECORD, _CHECKSUM = "record.json", "sha256"


@dataclass(frozen=True)
class NewIn:
    """Asks for a folder under `parent` that is named after the run."""

    parent: Path


Out = str | Path | NewIn


class Unit(NamedTuple):
    """Work that is stored whole or not at all."""

    tensors: dict[str, NDArray[Any]]
    record: Json
    checksum: str


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Folder:
    path: Path

    @staticmethod
    def open(path: str | Path) -> "Folder":
        """The folder of a finished run."""
        folder = Folder(Path(path).expanduser())
        if not (folder.path / _MARKER).is_file():
            raise EdgewiseError(f"{path} is not a run's folder: it has no run.json.")
        _held(folder)
        if not folder.is_finished():
            raise EdgewiseError(f"The run in {path} did not finish. Repeat its command to go on with it.")
        return folder

    def is_finished(self) -> bool:
        """It may have been taken further since."""
        return (self.path / "summary.json").is_file()

    def read(self, name: str) -> Json:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            mend = "Choose another folder, or delete that one" if name == _MARKER else "Repeat the run's command"
            raise EdgewiseError(f"{self.path / name} is missing or damaged ({error}). {mend}.") from error

    def write(self, name: str, content: Json) -> None:
        write_file(self.path / name, json.dumps(content, allow_nan=False, ensure_ascii=False).encode())

    def narrow(self, extent: Json) -> None:
        """Say that the run, which this process has claimed, got only this far."""
        self.write(_MARKER, self.read(_MARKER) | {"extent": extent})

    def write_unit(self, name: str, tensors: Mapping[str, NDArray[Any]], record: Json) -> str:
        """Store arrays and a record as the one file `name`.safetensors, and give its checksum."""
        arrays = {key: np.asarray(array, order="C") for key, array in tensors.items()}
        arrays[_RECORD] = np.frombuffer(json.dumps(record, allow_nan=False, separators=(",", ":")).encode(), np.uint8)
        checksum = _checksum(arrays)
        write_file(self.unit_path(name), save(arrays | {_CHECKSUM: np.frombuffer(checksum, np.uint8)}))
        return checksum.hex()

    def read_unit(self, name: str) -> Unit | None:
        """None, if the unit is missing or damaged, and so has to be done again."""
        path = self.unit_path(name)
        try:
            arrays = load(path.read_bytes())
            checksum = arrays.pop(_CHECKSUM).tobytes()
        except (FileNotFoundError, SafetensorError, KeyError):
            return None
        except OSError as error:
            raise EdgewiseError(f"Cannot read {path}: {error.strerror}.") from error
        if checksum != _checksum(arrays):
            return None
        record = json.loads(arrays.pop(_RECORD).tobytes())
        return Unit(arrays, record, checksum.hex())

    def unit_path(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def units(self, pattern: str) -> list[str]:
        """The names of the units that match a glob, whole or not."""
        paths = sorted(self.path.glob(f"{pattern}.safetensors"))
        return [path.relative_to(self.path).with_suffix("").as_posix() for path in paths]

    def keep_only(self, directory: str, units: Collection[str]) -> None:
        """Delete the other units in `directory`, and those that a killed process left half written."""
        spare = [self.unit_path(name) for name in self.units(f"{directory}/*") if name not in units]
        for path in [*spare, *self.path.glob(f"{directory}/.*.partial")]:
            with suppress(OSError):  # they only take room
                path.unlink()


def larger(folder: Folder, held: Json, wanted: Json) -> list[str]:
    """For an extent of numbers: those that would shrink."""
    return [key for key in held if held[key] != wanted.get(key) and not (held[key] or np.inf) < (wanted.get(key) or 0)]


@contextmanager
def claimed(
    out: Out | None,
    title: str,
    identity: Mapping[str, Any],
    extent: Json | None = None,
    lost: Callable[[Folder, Json, Json], list[str]] = larger,
) -> Iterator[Folder | None]:
    """Lock a folder that is new, empty, or holds the run that `identity` describes. Any other is left untouched.

    `extent` is how far the run goes, and may grow: `lost(folder, its extent, extent)` names what it would leave out.
    If the work fails before it has written anything, the folder is free again.
    """
    if out is None:
        yield None
        return
    wanted = json.loads(json.dumps({"format": FORMAT, **identity, "extent": extent or {}}))

    def differences(folder: Folder, held: Json) -> list[str]:
        keys = [key for key in held | wanted if key != "extent" and held.get(key) != wanted.get(key)]
        return keys or lost(folder, held.get("extent", {}), wanted["extent"])

    def require_own() -> Json | None:
        if (held := _held(folder)) is not None and (differing := differences(folder, held)):
            raise EdgewiseError(
                f"{folder.path} holds a different run (it differs in: {', '.join(differing)}). "
                "Choose another folder, or delete that one."
            )
        if held is None and (folder.path.is_file() or _contents(folder)):
            raise EdgewiseError(f"{folder.path} is not empty and is not a run's folder. Choose a new one.")
        return held

    if isinstance(out, NewIn):
        words = "".join(c if c.isascii() and c.isalnum() else " " for c in title.lower()).split()
        out = _default_path(out.parent, "-".join([*words, digest(identity)[:6]])[-100:], wanted, differences)
    folder = Folder(Path(out).expanduser())
    require_own()  # before the lock as well, whose file has no place in a stranger's folder
    made = list(takewhile(lambda path: not path.exists(), [folder.path, *folder.path.parents]))
    try:
        with _lock(folder):
            try:
                if require_own() != wanted:
                    folder.write(_MARKER, wanted)
                yield folder
            finally:
                if _contents(folder) == [_MARKER] and _held(folder) == wanted:
                    (folder.path / _MARKER).unlink()
    finally:
        with suppress(OSError):  # they stay, if anything was written
            for path in made:
                path.rmdir()


def require_free(out: Out | None) -> None:
    """Refuse a folder that is in use now, before a model is loaded beside the one that is working on it."""
    if isinstance(out, str | Path) and (folder := Folder(Path(out).expanduser())) and (folder.path / _LOCK).exists():
        with _lock(folder):
            pass


@contextmanager
def locked(path: str | Path) -> Iterator[Folder]:
    """A finished run's folder, to be read and then written to with no other process between."""
    with _lock(Folder.open(path)):
        yield Folder.open(path)


def write_file(path: Path, content: bytes) -> None:
    """All of `content` or nothing, even if the machine goes down."""
    partial = path.parent / f".{path.name}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise EdgewiseError(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def _lock(folder: Folder) -> Iterator[None]:
    """The operating system holds the lock, so it ends with its process, however that ends."""
    lock = FileLock(folder.path / _LOCK, timeout=0)
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise EdgewiseError(f"{folder.path} is in use by another run. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise EdgewiseError(f"Cannot write to {folder.path}: {error.strerror}.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            (folder.path / _LOCK).unlink()
        lock.release()


def _held(folder: Folder) -> Json | None:
    """The contents of run.json, if there is one."""
    if not (folder.path / _MARKER).is_file():
        return None
    held = folder.read(_MARKER)
    if type(found := held.get("format")) is not int:
        raise EdgewiseError(f"{folder.path} is not a run's folder: its run.json names no format.")
    if found != FORMAT:
        raise EdgewiseError(f"{folder.path} is in format {found}, and this edgewise reads {FORMAT}. Upgrade edgewise.")
    return held


def _contents(folder: Folder) -> list[str]:
    """What the folder holds, but for what a killed process leaves behind."""
    return [path.name for path in folder.path.glob("*") if path.name not in (_LOCK, f".{_MARKER}.partial")]


def _default_path(parent: Path, name: str, wanted: Json, differences: Callable[[Folder, Json], list[str]]) -> Path:
    """Of `name`, `name-2` and so on: this run's folder, or else one that it extends, or else a free one."""
    found = sorted(parent.glob(f"{name}*"))
    runs = {path: run for path in found if (run := _held(Folder(path))) is not None}
    held = {path: run for path, run in runs.items() if not differences(Folder(path), run)}
    names = [name, *(f"{name}-{number}" for number in range(2, len(found) + 2))]
    free = (parent / each for each in names if not _contents(Folder(parent / each)))
    return next(iter([*(path for path in held if held[path] == wanted), *held, *free]))


def _checksum(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    checksum = hashlib.sha256()
    for key, array in sorted(arrays.items()):
        checksum.update(json.dumps([key, array.dtype.name, array.shape]).encode())
        checksum.update(array.reshape(-1).view(np.uint8).data)
    return checksum.digest()
