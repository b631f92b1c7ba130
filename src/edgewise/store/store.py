"""The one store. Everything that resumes keeps its work here, as pieces that are named after all that they depend on.

    map            independent jobs: each one's result is a piece, and a job whose piece is stored is not run
    latest, save   a state that advances, such as a subtask's running total or a mask in training

So a piece is never wrong for the command that finds it, and work that a command does not need is simply left there.
When a run finishes, only the pieces that it has replaced are deleted.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from edgewise.errors import EdgewiseError
from edgewise.records import digest
from edgewise.store.folder import FORMAT, MARKER, PIECES, Folder, Piece, lock
from edgewise.store.keys import Extent, Key, Marker, Out, PartOfRun, folder_for, read_marker, refusal
from edgewise.store.legacy import set_aside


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
