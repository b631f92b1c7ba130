"""Whether a scoring command may go on in a folder that already holds scores.

If the folder's run has finished, the command must ask for every pair that it holds. If not, the earlier command may
have been mistyped, so this one may ask for fewer examples or subtasks, but not for different ones. A run of version
0.1.0 that counted a row twice is set aside, and scored again.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from edgewise.engine.pairs import Pair
from edgewise.records import Record
from edgewise.store.examples import SubtaskExamples
from edgewise.store.folder import Folder, write_file
from edgewise.store.output import Out, PartOfRecipe, open_output
from edgewise.store.resume import run_digest
from edgewise.store.scores import SubtaskRecord, stored_records
from edgewise.tasks.task import Task, has_dependent_rows
from edgewise.terminal import ProgressDisplay

Wanted = Mapping[str, SubtaskExamples]


class Extent(Record):
    """How far a run goes in one subtask, as run.json has it."""

    n: int
    accuracy_n: int
    pairs: str


@contextmanager
def open_run_folder(
    out: Out | None,
    title: str,
    identity: dict[str, Any],
    task: Task,
    subtasks: Sequence[SubtaskExamples],
    progress: ProgressDisplay,
) -> Iterator[Folder | None]:
    wanted = {drawn.name: drawn for drawn in subtasks}
    extents = {
        name: Extent(n=len(drawn.to_score), accuracy_n=len(drawn.to_grade), pairs=drawn.pairs_digest()).to_json()
        for name, drawn in wanted.items()
    }

    def would_lose(folder: Folder, stored_extents: dict[str, Any] | None, _: dict[str, Any]) -> list[str]:
        # Other pairs are in the extents' digests. Those that follow the model's reasoning are known only once stored.
        if task.prompting.reasons and any(record.has_rewritten_pairs for record in stored_records(folder).values()):
            return ["corrupted prompts, which an earlier version padded or cut"]
        conflict = _first_conflict(folder, stored_extents or {}, wanted, isinstance(out, PartOfRecipe))
        return [conflict] if conflict and not _counted_rows_twice(folder, task, wanted) else []

    def compare_files(folder: Folder) -> list[str] | None:
        """Each unit has a digest of the model and the settings that made it."""
        means = [None, *(drawn.pairs_digest() for drawn in subtasks)]
        digests = [record.digests for record in stored_records(folder).values() if record.digests]
        is_ours = any(each.run == run_digest(identity, mean) for each in digests for mean in (*means, each.pairs))
        return [] if is_ours else ["command, model or settings"] if digests else None

    with open_output(out, title, identity, extents, would_lose, compare_files=compare_files) as folder:
        if folder and _counted_rows_twice(folder, task, wanted):
            progress.say(_set_aside(folder))
        yield folder


def _first_conflict(folder: Folder, extents: Mapping[str, Any], wanted: Wanted, in_recipe: bool) -> str | None:
    """A run within a reproduction counts as unfinished, since the reproduction's own folder decides its size."""
    by_marker = (_shortfall(name, Extent.model_validate(extent), wanted) for name, extent in extents.items())
    conflict = next(filter(None, by_marker), None)
    if extents and not conflict:  # which saves reading every unit
        return None
    finished = [] if in_recipe else [entry["unit"] for entry in folder.summary().get("stored_subtasks", [])]
    has_damaged_summary = folder.is_finished() and not finished and not in_recipe
    if conflict and has_damaged_summary:
        return conflict
    return next(filter(None, _unit_conflicts(stored_records(folder), finished, wanted, conflict)), None)


def _unit_conflicts(
    records: Mapping[str, SubtaskRecord], finished: Sequence[str], wanted: Wanted, by_marker: str | None
) -> Iterator[str | None]:
    """What run.json says stands in for a finished unit that is damaged."""
    for record in map(records.get, finished):
        if record and record.digests:
            reached = Extent(n=record.drawn, accuracy_n=len(record.responses), pairs=record.digests.pairs)
            yield _shortfall(record.name, reached, wanted)
        else:
            yield by_marker
    unfinished = [record for unit, record in records.items() if unit not in finished]
    for record in unfinished:
        if record.name in wanted and not _start_alike(record, wanted[record.name]):
            yield f"task, which there has other pairs or blocks in {record.name!r}"
    if unfinished and not finished and not any(record.name in wanted for record in unfinished):
        yield f"task, which there has the subtask {unfinished[0].name!r}"


def _shortfall(name: str, stored: Extent, wanted: Wanted) -> str | None:
    """How the command falls short of what is stored of a subtask, if it does."""
    if (drawn := wanted.get(name)) is None:
        return f"task, which there has the subtask {name!r}"
    for option, size, stored_size in ("n", drawn.to_score, stored.n), ("accuracy_n", drawn.to_grade, stored.accuracy_n):
        if len(size) < stored_size:
            return f"{option}, which there is {stored_size:,} for {name!r} and can only grow"
    if drawn.pairs_digest(stored.n) != stored.pairs:
        return f"task, which there has other pairs or blocks in {name!r}"
    return None


def _start_alike(record: SubtaskRecord, drawn: SubtaskExamples) -> bool:
    """Whether an unfinished unit and a command have the same examples, as far as both go."""
    if record.digests and record.drawn <= len(drawn.to_score):
        return record.digests.pairs == drawn.pairs_digest(record.drawn)
    # The unit's digest covers examples that this command has not drawn, so the prompts themselves are compared.
    if not drawn.pairs:
        answered = zip(drawn.to_score, record.responses, strict=False)
        return all(drawn.examples[index].clean == response.prompt for index, response in answered)
    both = [(stored, drawn.pairs[stored.index]) for stored in record.pairs if stored.index in drawn.pairs]
    return all(isinstance(ours, Pair) and stored.prompt_tokens == ours.prompt_tokens for stored, ours in both)


def _counted_rows_twice(folder: Folder, task: Task, wanted: Wanted) -> bool:
    """Whether the folder holds this task as 0.1.0 drew it, and that gave other pairs than are drawn today.

    That version kept repeated rows, and let rows that share a prompt fall into different blocks and random cells.
    """
    if not has_dependent_rows(task) or folder.summary().get("task", {}).get("name", task.name) != task.name:
        return False
    records = stored_records(folder).values()
    is_newer = any(pair.prompts is not None for record in records for pair in record.pairs)
    if is_newer or any(record.name not in wanted for record in records):
        return False
    return any(r.digests and r.digests.pairs != wanted[r.name].pairs_digest(r.drawn) for r in records)


def _set_aside(folder: Folder) -> str:
    """Move the run into a folder within its own, where it still opens. Returns a sentence that says so."""
    kept, summary = folder.path / "version-0.1.0", folder.path / "summary.json"
    kept.mkdir(exist_ok=True)
    if summary.is_file():
        write_file(kept / summary.name, summary.read_bytes())
        summary.unlink()
    (folder.path / "subtasks").rename(kept / "subtasks")
    return (
        "The rows repeat or share prompts, which the stored run counted as independent. They are scored again, and "
        f"that run is kept in {kept}."
    )
