"""The one rule for "the same run", and choosing the folder that a command writes to by it.

A command declares a `Key`: the settings that are fixed, and the sizes and lists that may grow. A folder takes a command
with the same fixed settings. Once a run has finished there, the command must also go at least as far as that run did.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from edgewise.options.fields import NewIn
from edgewise.records import Record, digest
from edgewise.store.folder import FORMAT, MARKER, PIECES, Folder, is_locked, require_unlocked
from edgewise.store.legacy import upgrade_marker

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
