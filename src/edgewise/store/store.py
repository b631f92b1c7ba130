"""The one store. Everything that resumes keeps its work here, as pieces that are named after all that they depend on.

    map            independent jobs: each one's result is a piece, and a job whose piece is stored is not run
    latest, save   a state that advances, such as a subtask's running total or a mask in training

So a piece is never wrong for the command that finds it, and work that a command does not need is simply left there.
When a run finishes, only the pieces that it has replaced are deleted.

There is one rule for "the same run". A command declares a `Key`: the settings that are fixed, and the sizes and lists
that may grow. A folder takes a command with the same fixed settings. Once a run has finished there, the command must
also go at least as far as that run did.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from edgewise.errors import EdgewiseError
from edgewise.options.fields import NewIn
from edgewise.records import Record, digest
from edgewise.store.folder import FORMAT, MARKER, PIECES, Folder, Piece, is_locked, lock, require_unlocked
from edgewise.store.legacy import set_aside, upgrade_marker

Extent = dict[str, tuple[int, str | None]]
"""How far a run goes: for each thing that may grow, its size, and for a list also a digest of it."""

_LONGEST_SHOWN = 40  # characters of a setting's value, which leaves out digests


@dataclass(frozen=True)
class PartOfRun:
    """The folder of one part of a larger run, such as a checkpoint of a series. That run decides how far it must go."""

    path: Path


Out = str | Path | NewIn | PartOfRun


class Marker(Record):
    """What run.json holds."""

    format: int = FORMAT
    fixed: dict[str, Any]
    started: Extent = {}  # noqa: RUF012  (pydantic copies it)
    """How far the latest command meant to go."""
    finished: Extent = {}  # noqa: RUF012
    """How far the run of summary.json goes."""
    pieces: list[str] = []  # noqa: RUF012
    """Those that the run of summary.json used."""


@dataclass(frozen=True, eq=False)
class Key:
    fixed: Mapping[str, object]
    growing: Mapping[str, int | Sequence[object]] = field(default_factory=dict)
    """A number may rise, a list may be appended to, and further names may be added. Refusals quote the names."""

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The fixed ones, as JSON gives them back."""
        return json.loads(json.dumps(self.fixed))

    @cached_property
    def extent(self) -> Extent:
        return {name: (x, None) if isinstance(x, int) else (len(x), digest(x)) for name, x in self.growing.items()}

    def shortfall(self, stored: Extent) -> str | None:
        """The first way in which this command does not cover a stored run."""
        for name, (size, _) in stored.items():
            if name not in self.extent:
                return f"{name}, which this command lacks"
            if self.extent[name][0] < size:
                return f"{name}, which there is {size:,} and can only grow"
            if self._has_other_items(name, stored):
                return name
        return None

    def differences(self, marker: Marker) -> list[str]:
        """An unfinished run may have been mistyped, so it binds no size. It only keeps out another task."""
        if settings := list(self._other_settings(marker)):
            return settings
        if marker.finished:
            return list(filter(None, [self.shortfall(marker.finished)]))
        if marker.started and marker.started.keys().isdisjoint(self.extent):
            return [str(self.shortfall(marker.started))]
        return [name for name in marker.started if self._has_other_items(name, marker.started)][:1]

    def _other_settings(self, marker: Marker) -> Iterator[str]:
        """An earlier format named some settings otherwise, so there only those that both have are compared."""
        ours, theirs = self.settings, marker.fixed
        names = [
            name
            for name in ours | theirs
            if marker.format == FORMAT or name in {"command", "recipe", *(ours.keys() & theirs.keys())}
        ]
        for name in (name for name in names if ours.get(name) != theirs.get(name)):
            is_shown = theirs.get(name) is not None and len(str(theirs[name])) <= _LONGEST_SHOWN
            yield f"{name}, which there is {theirs[name]}" if is_shown else name
            if name == "command":
                return

    def _has_other_items(self, name: str, stored: Extent) -> bool:
        ours, (size, of_items) = self.growing.get(name, 0), stored[name]
        return not isinstance(ours, int) and len(ours) >= size and digest(ours[:size]) != of_items


def read_marker(folder: Folder) -> Marker | None:
    """None if run.json is missing or damaged."""
    try:
        marker = Marker.model_validate(upgrade_marker(folder.read_versioned(MARKER)))
    except ValidationError:
        return None
    return marker if folder.is_finished() else Marker(format=marker.format, fixed=marker.fixed, started=marker.started)


def refusal(folder: Folder, key: Key, is_part: bool = False) -> str | None:
    """Why the command may not write to this folder, if it may not."""
    marker, path = read_marker(folder), folder.path
    if marker is None:
        has_pieces = any(map(folder.read_piece, folder.pieces(f"{PIECES}/*")))
        if has_pieces and folder.summary().get("format") == FORMAT:
            return (
                f"{path} has lost its run.json, which says what run it holds. Choose a new folder. Or, if this is "
                "that run's command, delete its summary.json, and the command will go on from the stored work."
            )
        is_free = (has_pieces and not folder.is_finished()) or not (path.is_file() or folder.contents())
        return None if is_free else f"{path} is not empty, and has no run.json of edgewise's. Choose a new folder."
    if is_part:
        marker = Marker(format=marker.format, fixed=marker.fixed, started=marker.finished or marker.started)
    if folder.has_work() and (differences := key.differences(marker)):
        return (
            f"{path} holds a different run (it differs in: {'; '.join(differences)}). To go on with that run, repeat "
            "its settings. Otherwise choose another folder."
        )
    return None


def folder_for(out: Out, title: str, key: Key) -> Path:
    """For `NewIn`, among `name`, `name-2` and so on: this run's folder, or one that it grows from, or a new one."""
    if not isinstance(out, NewIn):
        return _path_of(out)
    words = "".join(c if c.isascii() and c.isalnum() else " " for c in title.lower()).split()
    name = "-".join([*words, digest(key.settings)[:6]])[-100:]
    existing = sorted(out.parent.glob(f"{name}*"))
    markers = {path: read_marker(Folder(path)) for path in existing if not refusal(Folder(path), key)}
    current = {path: marker for path, marker in markers.items() if marker and marker.format == FORMAT}
    same = (path for path, marker in current.items() if key.extent in (marker.started, marker.finished))
    smaller = (path for path, marker in current.items() if not key.shortfall(marker.finished or marker.started))
    empty = (path for path in markers if not Folder(path).has_work())
    numbered = [out.parent / name, *(out.parent / f"{name}-{number}" for number in range(2, len(existing) + 2))]
    free = (path for path in chain(smaller, empty) if not is_locked(path))
    return next(chain(same, free, (path for path in numbered if path not in existing)))


def part_of(whole: Folder | None, name: str) -> PartOfRun | None:
    return PartOfRun(whole.path / name) if whole else None


def require_free(out: Out | None) -> None:
    """Refuse a folder that is in use now, before a model is loaded beside the one that is working on it."""
    if out is not None and not isinstance(out, NewIn):
        require_unlocked(_path_of(out))


def _path_of(out: str | Path | PartOfRun) -> Path:
    return out.path if isinstance(out, PartOfRun) else Path(out).expanduser()


class Work(NamedTuple):
    inputs: object
    """All that the job's result depends on, beside the store's identity."""
    job: Callable[..., Piece]
    cost: float = 1


Runner = Callable[[Mapping[str, Work]], Iterable[tuple[str, Piece]]]
"""Is given the jobs that are left, by name, and yields their results as they finish."""


def run_here(left: Mapping[str, Work]) -> Iterator[tuple[str, Piece]]:
    return ((name, work.job()) for name, work in left.items())


@dataclass(eq=False)
class Store:
    """With no folder, nothing is written."""

    folder: Folder | None
    identity: object
    """The model and the settings that every piece depends on."""
    is_reusable: bool = True
    """Under a metric that is a function, stored pieces are not taken, since it may have changed under its name."""
    is_optional: bool = False
    """Whether the command goes on in a folder that cannot be written to."""
    say: Callable[[str], None] = lambda _: None
    used: set[str] = field(default_factory=set, init=False)
    _passed: set[str] = field(default_factory=set, init=False)
    _mapped: dict[str, Piece] = field(default_factory=dict, init=False)

    def map(self, kind: str, work: Sequence[Work], run: Runner = run_here) -> list[Piece]:
        """Each job's piece, in their order."""
        names = [self._name(kind, each.inputs) for each in work]
        for name in {*names} - self._mapped.keys():
            if stored := self._read(name):
                self._mapped[name] = stored
        if left := {name: each for name, each in zip(names, work, strict=True) if name not in self._mapped}:
            for name, piece in run(left):
                self._mapped[name] = (self._write if self.is_reusable else self._write_beside)(name, piece)
        self.used.update(self._mapped[name].name for name in names if self._mapped[name].name)
        return [self._mapped[name] for name in names]

    def latest(self, kind: str, inputs: object, reach: Callable[[Piece], Any]) -> Piece | None:
        """The saved state that has got furthest. `reach` says how far one has, or gives None if it is of no use."""
        names = self.folder.pieces(f"{self._name(kind, inputs)}-*") if self.folder else []
        furthest: tuple[Any, Piece] | None = None
        for piece in filter(None, map(self._read, names)):
            if piece.name.endswith(piece.checksum[:8]) and (reached := reach(piece)) is not None:
                self._passed.add(piece.name)
                if furthest is None or reached > furthest[0]:
                    furthest = reached, piece
        return furthest[1] if furthest else None

    def save(self, kind: str, inputs: object, state: Piece, replacing: str = "") -> Piece:
        """`replacing` names the state that this command saved before it."""
        saved = self._write_beside(self._name(kind, inputs), state)
        self.used.add(saved.name)
        if self.folder and replacing not in ("", saved.name):
            self.used.discard(replacing)
            self.folder.delete_pieces([replacing])
        return saved

    def _name(self, kind: str, inputs: object) -> str:
        return f"{PIECES}/{kind}-{digest([self.identity, inputs])[:24]}"

    def _read(self, name: str) -> Piece | None:
        if not (self.folder and self.is_reusable and self.folder.piece_path(name).exists()):
            return None
        if (piece := self.folder.read_piece(name)) is None:
            self.say(f"{self.folder.piece_path(name)} is damaged, so its work is redone.")
            self._passed.add(name)
        return piece

    def _write_beside(self, name: str, piece: Piece) -> Piece:
        """Where equal inputs can give other contents, those go into the name too, so a finished run keeps its own."""
        if self.folder is None:
            return piece
        sealed = piece.sealed()
        return self._write(f"{name}-{sealed.checksum[:8]}", sealed)

    def _write(self, name: str, piece: Piece) -> Piece:
        with suppress(*[EdgewiseError] * self.is_optional):
            if self.folder:
                return self.folder.write_piece(name, piece)
        return piece


@contextmanager
def open_store(
    out: Out | None, title: str, key: Key, say: Callable[[str], None] = lambda _: None, is_reusable: bool = True
) -> Iterator[Store]:
    """Lock a folder that takes this key. The run has finished once it calls `finish` on that folder."""
    if out is None:
        yield Store(None, key.settings)
        return
    path = folder_for(out, title, key)
    _require_usable(path, key, out)  # before locking too, since the lock's file has no place in a stranger's folder
    with _removed_if_empty(path), lock(path) as require_lock:
        _require_usable(path, key, out)

        def finished() -> None:
            _mark(folder, key, key.extent, sorted(store.used))
            replaced = () if key.shortfall(before.finished) else before.pieces
            folder.delete_pieces({*replaced, *store._passed} - store.used)
            folder.delete_partial_files()

        folder = Folder(path, require_lock, finished)
        before = read_marker(folder) or Marker(fixed={})
        if before.format != FORMAT and folder.has_work():
            say(set_aside(folder, before.format))
        store = Store(folder, key.settings, is_reusable, say=say)
        try:
            _mark(folder, key, before.finished, before.pieces)
            yield store
        finally:
            if folder.contents() == [MARKER]:  # the work failed before it had written anything
                (path / MARKER).unlink()


@contextmanager
def temporary_store(path: Path | None, identity: object) -> Iterator[Store]:
    """For a command that only reads a run. It takes no lock, and its pieces are deleted when it is done."""
    store = Store(Folder(path) if path else None, identity, is_optional=True)
    yield store
    if store.folder:
        store.folder.delete_pieces(store.used)


def _require_usable(path: Path, key: Key, out: Out) -> None:
    if message := refusal(Folder(path), key, isinstance(out, PartOfRun)):
        raise EdgewiseError(message)


def _mark(folder: Folder, key: Key, finished: Extent, pieces: list[str]) -> None:
    folder.write(MARKER, Marker(fixed=key.settings, started=key.extent, finished=finished, pieces=pieces).to_json())


@contextmanager
def _removed_if_empty(path: Path) -> Iterator[None]:
    new_folders = list(takewhile(lambda folder: not folder.exists(), [path, *path.parents]))
    try:
        yield
    finally:
        with suppress(OSError):
            for folder in new_folders:
                folder.rmdir()
