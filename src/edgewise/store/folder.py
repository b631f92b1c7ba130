"""A run's folder, which one process at a time writes to. docs/reference/format.md describes its files.

The lock is the operating system's `flock`, which ends with its process, however that ends. A file system that has no
`flock` gets a lease instead: a file that its holder keeps touching, and that anyone may take once it lies untouched.

A dead holder's lease is taken over at once on its own machine, and otherwise within 45 seconds. A run that is suspended
for 30 seconds can lose its folder in that way, and then stops.
"""

import errno
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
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
from edgewise.records import IfPresent, Record

FORMAT = 2
MARKER, SUMMARY, PIECES = "run.json", "summary.json", "pieces"
LOCK, LEASE = ".lock", ".lease"
_RECORD, _CHECKSUM = "record.json", "sha256"
_NO_FLOCK = (
    errno.ENOSYS,
    errno.ENOLCK,
    errno.EOPNOTSUPP,
    524,
)  # the last is the kernel's own ENOTSUPP, as on Cray's DVS
_LEASE_SECONDS, _TOUCH_SECONDS = 30.0, 1.0

Tensors = dict[str, NDArray[Any]]


class PieceReference(Record):
    """A summary is never read with a piece that has another checksum."""

    unit: str
    """The piece's name."""
    checksum: str
    refined: "IfPresent[list[PieceReference]]" = None
    """The pieces whose exact scores replace some of this one's."""


class Piece(NamedTuple):
    """The result of some work, which is stored whole or not at all, as one safetensors file."""

    tensors: Tensors
    record: dict[str, Any]
    checksum: str = ""
    name: str = ""
    """It has one once it is stored."""

    @property
    def reference(self) -> PieceReference | None:
        return PieceReference(unit=self.name, checksum=self.checksum) if self.name else None

    def sealed(self) -> "Piece":
        return self if self.checksum else self._replace(checksum=_checksum(self.arrays()).hex())

    def arrays(self) -> Tensors:
        record = json.dumps(self.record, allow_nan=False, separators=(",", ":")).encode()
        arrays = {key: np.asarray(array, order="C") for key, array in self.tensors.items()}
        return arrays | {_RECORD: np.frombuffer(record, np.uint8)}


@dataclass(frozen=True)
class Folder:
    path: Path
    require_lock: Callable[[], None] = field(default=lambda: None, compare=False, repr=False)
    on_finish: Callable[[], None] = field(default=lambda: None, compare=False, repr=False)

    @staticmethod
    def open(path: str | Path) -> "Folder":
        """The folder of a finished run. Its summary says all that a reader needs, so run.json may be lost."""
        folder = Folder(Path(path).expanduser())
        is_marked = folder.read_versioned(MARKER).keys() & {"fixed", "extent"}
        if not (is_marked or "command" in folder.summary() or folder.pieces(f"{PIECES}/*")):
            raise EdgewiseError(f"{path} is not a run's folder: it has no run.json or summary.json of edgewise's.")
        if not folder.is_finished():
            raise EdgewiseError(f"The run in {path} did not finish. Repeat its command to go on with it.")
        return folder

    def is_finished(self) -> bool:
        """Whether a run has finished here. A larger one may have been started since."""
        return (self.path / SUMMARY).is_file()

    def has_work(self) -> bool:
        """A run that was killed before it stored anything has only a run.json, as have the runs within it."""
        return any(not (x.is_dir() or x.name == MARKER or _is_left_behind(x)) for x in self.path.rglob("*"))

    def contents(self) -> list[str]:
        return [entry.name for entry in self.path.glob("*") if not _is_left_behind(entry)]

    def summary(self) -> dict[str, Any]:
        """The JSON of summary.json, unchecked. It is empty if the file is missing or damaged."""
        return self.read_versioned(SUMMARY)

    def read_versioned(self, name: str) -> dict[str, Any]:
        """A JSON file that names its format. One that is missing, damaged or not edgewise's gives nothing."""
        try:
            content = json.loads((self.path / name).read_bytes())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
            return {}
        except OSError as error:
            raise EdgewiseError(f"Cannot read {self.path / name}: {error.strerror}.") from error
        if not isinstance(content, dict) or type(found := content.get("format")) is not int or found < 1:
            return {}
        if found > FORMAT:
            raise EdgewiseError(
                f"{self.path} is in format {found}, and this edgewise reads {FORMAT}. Upgrade edgewise."
            )
        return content

    def write(self, name: str, content: dict[str, Any]) -> None:
        self.require_lock()
        write_file(
            self.path / name, json.dumps(content, allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode()
        )

    def finish(self, summary: dict[str, Any]) -> None:
        self.write(SUMMARY, summary)
        self.on_finish()

    def write_piece(self, name: str, piece: Piece) -> Piece:
        self.require_lock()
        piece = piece.sealed()
        checksum = np.frombuffer(bytes.fromhex(piece.checksum), np.uint8)
        write_file(self.piece_path(name), save(piece.arrays() | {_CHECKSUM: checksum}))
        return piece._replace(name=name)

    def read_piece(self, name: str) -> Piece | None:
        """None, if the piece is missing or damaged, and so has to be done again."""
        path = self.piece_path(name)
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
        return Piece(arrays, record, checksum.hex(), name)

    def require_piece(self, reference: PieceReference) -> Piece:
        piece = self.read_piece(reference.unit)
        if piece is None or piece.checksum != reference.checksum:
            fault = "is missing or damaged" if piece is None else "has changed since summary.json was written"
            raise EdgewiseError(f"{self.piece_path(reference.unit)} {fault}. Repeat the run's command to mend it.")
        return piece

    def piece_path(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def pieces(self, pattern: str) -> list[str]:
        """The names of the pieces that match a glob, whole or not."""
        paths = sorted(self.path.glob(f"{pattern}.safetensors"))
        return [path.relative_to(self.path).with_suffix("").as_posix() for path in paths]

    def delete_pieces(self, names: Iterable[str]) -> None:
        """Names are looked for among the store's own files, since a run.json could list any path."""
        for name in {*names} & {*self.pieces(f"{PIECES}/*")}:
            with suppress(OSError):  # they only take room
                self.piece_path(name).unlink()
        with suppress(OSError):  # unless it is empty
            (self.path / PIECES).rmdir()

    def delete_partial_files(self) -> None:
        """Those that a killed process left half written."""
        for path in self.path.glob(f"{PIECES}/.*.partial"):
            with suppress(OSError):
                path.unlink()


@contextmanager
def locked(path: str | Path) -> Iterator[Folder]:
    """A finished run's folder, to be read and then written to with no other process between."""
    with lock(Folder.open(path).path) as require_lock:
        yield Folder(Folder.open(path).path, require_lock)


def write_file(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Write all of `content` or nothing, even if the machine goes down."""
    partial = path.parent / f".{path.name}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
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


def _is_left_behind(file: Path) -> bool:
    """Whether it is one of the hidden files that a killed process leaves, none of which is work."""
    return (file.name.startswith(".") and file.suffix == ".partial") or file.name.startswith((LOCK, LEASE))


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
