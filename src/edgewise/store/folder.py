"""A run's folder, which one process at a time writes to. docs/runs.md describes its files.

The lock is the operating system's `flock`, which ends with its process, however that ends. A file system that has no
`flock` gets a lease instead: a file that its holder keeps touching, and that anyone may take once it lies untouched.
"""

import errno
import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from edgewise.errors import EdgewiseError
from edgewise.records import digest

FORMAT = 1
MARKER, COPY = "run.json", ".run.copy.json"
"""The marker says what run a folder holds. Its copy has a checksum, and stands in for it if it is damaged."""
UNFINISHED = "unfinished"
"""Holds pieces that are named after all that they depend on, and so do not bind their folder to one run."""
_RECORD, _CHECKSUM = "record.json", "sha256"

Tensors = dict[str, NDArray[Any]]
Settings = dict[str, Any]
"""Settings by name. Commands are compared key by key, whatever keys they have."""


class Unit(NamedTuple):
    """Work that is stored whole or not at all."""

    tensors: Tensors
    record: dict[str, Any]
    checksum: str = ""


@dataclass(frozen=True)
class Folder:
    path: Path
    require_lock: Callable[[], None] = field(default=lambda: None, compare=False, repr=False)

    @staticmethod
    def open(path: str | Path) -> "Folder":
        """The folder of a finished run. Its summary says all that a reader needs, so run.json may be lost."""
        folder = Folder(Path(path).expanduser())
        if not (read_marker(folder.path) or "command" in folder.summary() or folder.has_units()):
            raise EdgewiseError(f"{path} is not a run's folder: it has no run.json or summary.json of edgewise's.")
        if not folder.is_finished():
            raise EdgewiseError(f"The run in {path} did not finish. Repeat its command to go on with it.")
        return folder

    def is_finished(self) -> bool:
        """Whether a run has finished here. A larger one may have been started since."""
        return (self.path / "summary.json").is_file()

    def has_units(self) -> bool:
        return bool(self.units("subtasks/*") or self.units("states/*"))

    def summary(self) -> dict[str, Any]:
        """The JSON of summary.json, unchecked. It is empty if the file is missing or damaged."""
        return _read_versioned(self.path / "summary.json")

    def read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise EdgewiseError(
                f"{self.path / name} is missing or damaged ({error}). Repeat the run's command."
            ) from error

    def write(self, name: str, content: dict[str, Any]) -> None:
        self.require_lock()
        write_file(self.path / name, _encoded(content))

    def write_unit(self, name: str, tensors: Mapping[str, NDArray[Any]], record: dict[str, Any]) -> str:
        """Store arrays and a record as the one file `name`.safetensors, and give its checksum."""
        self.require_lock()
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
        unwanted = [self.unit_path(name) for name in self.units(f"{directory}/*") if name not in units]
        for path in [*unwanted, *self.path.glob(f"{directory}/.*.partial")]:
            with suppress(OSError):  # they only take room
                path.unlink()


@contextmanager
def locked(path: str | Path) -> Iterator[Folder]:
    """A finished run's folder, to be read and then written to with no other process between."""
    with lock(Folder.open(path).path) as require_lock:
        yield Folder(Folder.open(path).path, require_lock)


def write_file(path: Path, content: bytes) -> None:
    """Write all of `content` or nothing, even if the machine goes down."""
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


def _checksum(arrays: Tensors) -> bytes:
    checksum = hashlib.sha256()
    for key, array in sorted(arrays.items()):
        checksum.update(json.dumps([key, array.dtype.name, array.shape]).encode())
        checksum.update(array.reshape(-1).view(np.uint8).data)
    return checksum.digest()


def read_marker(folder: Path) -> Settings | None:
    """None if neither file is sound. Its `extent` is None where the two disagree, since either may be the later."""
    original, copy = _read_versioned(folder / MARKER), _read_versioned(folder / COPY)
    if not copy or copy.pop("sha256", None) != digest(copy):
        return original if isinstance(original.get("extent"), dict) else None
    return copy if copy == original else copy | {"extent": None}


def write_marker(folder: Path, marker: Settings) -> None:
    for path, content in (folder / MARKER, marker), (folder / COPY, marker | {"sha256": digest(marker)}):
        if not path.is_file() or path.read_bytes() != _encoded(content):
            write_file(path, _encoded(content))


def _encoded(content: dict[str, Any]) -> bytes:
    return json.dumps(content, allow_nan=False, ensure_ascii=False).encode()


def _read_versioned(path: Path) -> dict[str, Any]:
    """A JSON file that names its format. One that is missing, damaged or not edgewise's gives nothing."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return {}
    except OSError as error:
        raise EdgewiseError(f"Cannot read {path}: {error.strerror}.") from error
    if not isinstance(content, dict) or type(found := content.get("format")) is not int or found < 1:
        return {}
    if found != FORMAT:
        raise EdgewiseError(f"{path.parent} is in format {found}, and this edgewise reads {FORMAT}. Upgrade edgewise.")
    return content


LOCK, LEASE = ".lock", ".lease"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_LEASE_SECONDS, _TOUCH_SECONDS = 30.0, 1.0


@contextmanager
def lock(folder: Path) -> Iterator[Callable[[], None]]:
    """Gives a check to make before each write, since a process that is suspended for long can lose its lease."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = _acquired(folder)
    except Timeout:
        raise EdgewiseError(f"{folder} is in use by another run. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise EdgewiseError(f"Cannot write to {folder}: {error.strerror}.") from error

    def require_held() -> None:
        if isinstance(held, SoftFileLease) and held.compromise:
            raise EdgewiseError(
                f"This run lost its lock on {folder}, which another run may have taken. Repeat the command to go on."
            )

    try:
        yield require_held
    finally:
        with suppress(OSError):
            (folder / LOCK).unlink()
        held.release()


def require_unlocked(folder: Path) -> None:
    if (folder / LOCK).exists() or (folder / LEASE).exists():
        with lock(folder):
            pass


def is_locked(folder: Path) -> bool:
    try:
        require_unlocked(folder)
    except EdgewiseError:
        return True
    return False


def _acquired(folder: Path) -> BaseFileLock:
    # filelock's own fallback never takes over a marker that is empty, or that was left on another machine.
    flock = FileLock(folder / LOCK, timeout=0, fallback_to_soft=False)
    try:
        flock.acquire()
        return flock
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    lease = SoftFileLease(folder / LEASE, lease_duration=_LEASE_SECONDS, heartbeat_interval=_TOUCH_SECONDS)
    first = _touched(folder / LEASE)
    # A holder that is alive shows it within a second, so only a dead one is waited for.
    try:
        lease.acquire(timeout=1.5 * _LEASE_SECONDS, cancel_check=lambda: _touched(folder / LEASE) not in (first, None))
    except Timeout:
        if _touched(folder / LEASE) != first:
            raise
        lease.break_lock()  # its holder died before it had written its name, and filelock lets no such file expire
        lease.acquire(timeout=0)
    return lease


def _touched(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None
