"""How the later stages resume: each piece is stored under a name that is a digest of all that it depends on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.options.groups import ScoringOptions
from edgewise.progress import ProgressCallback
from edgewise.records import digest
from edgewise.stats.estimates import Floats
from edgewise.store.folder import UNFINISHED, Folder, Unit
from edgewise.store.summaries import UnitReference
from edgewise.workers.model_workers import Job, ModelWorkers


@dataclass(eq=False)
class StoredJobs:
    """For the floor, `--refine`, `--verify` and `--transfer`, whose units stay in the finished run."""

    workers: ModelWorkers
    folder: Folder | None
    identity: dict[str, Any]
    """The model and the settings that every result depends on."""
    options: ScoringOptions
    _units: dict[str, Unit] = field(default_factory=dict)

    def in_float32(self) -> "StoredJobs":
        """For a stage that 16 bits cannot resolve. Its units belong to the same run, and have names of their own."""
        return replace(self, workers=self.workers.in_float32(), identity=self.identity | {"stage dtype": "float32"})

    def unit_name(self, kind: str, *inputs: object) -> str:
        """`inputs` are all else that the job's result depends on."""
        return f"stages/{kind}-{digest([self.identity, inputs])[:24]}"

    def run(self, description: str, jobs: Mapping[str, Job[Unit]], costs: Mapping[str, float] = {}) -> dict[str, Unit]:
        """Each job's unit, by its name. A job whose unit is stored already is not run."""
        for name in jobs.keys() - self._units.keys():
            if self.folder and self.options.is_reusable and (stored := self.folder.read_unit(name)):
                self._units[name] = stored
        if left := {name: job for name, job in jobs.items() if name not in self._units}:
            with self.workers.progress.bar(description) as on_progress:
                for name, unit in self.workers.run(left, on_progress, {name: costs.get(name, 1) for name in left}):
                    checksum = self.folder.write_unit(name, unit.tensors, unit.record) if self.folder else ""
                    self._units[name] = unit._replace(checksum=checksum)
        return {name: self._units[name] for name in jobs}

    def reference(self, name: str) -> UnitReference:
        return UnitReference(unit=name, checksum=self._units[name].checksum)

    def delete_unused(self) -> None:
        if self.folder:
            self.folder.keep_only("stages", self._units)


@dataclass(frozen=True, eq=False)
class TemporaryPieces:
    """For `evaluate` and `patch`, whose pieces are deleted when they are done. With no folder, none is stored."""

    folder: Folder | None = None
    identity: object = None
    used: list[str] = field(default_factory=list, init=False)

    def get(
        self, inputs: object, compute: Callable[[ProgressCallback], Floats], on_progress: ProgressCallback
    ) -> Floats:
        if self.folder is None:
            return compute(on_progress)
        name = f"{UNFINISHED}/{digest([self.identity, inputs])[:24]}"
        self.used.append(name)
        if unit := self.folder.read_unit(name):
            on_progress(1)
            return unit.tensors["values"]
        values = compute(on_progress)
        with suppress(EdgewiseError):  # a folder that is read-only can still be evaluated
            self.folder.write_unit(name, {"values": values}, {})
        return values


@contextmanager
def temporary_pieces(folder: Folder | None, identity: object) -> Iterator[TemporaryPieces]:
    """This takes no lock. Two processes that write a piece of the same name write the same values."""
    pieces = TemporaryPieces(folder, identity)
    yield pieces
    if folder:
        with suppress(OSError):
            for name in pieces.used:
                folder.unit_path(name).unlink(missing_ok=True)
            (folder.path / UNFINISHED).rmdir()
