"""Where a run resumes: each subtask's running total is kept in the folder, and a later command goes on from it.

A subtask has one stored unit, which holds the result of its first so many examples and is replaced as more are added.
The unit is named after the size that it is meant to reach, and after the subtask's weight and labels. So a finished
run stays whole while a larger one is made from it.

Single examples' scores are appended: each time that the unit is replaced, those of its new examples first get a unit
of their own, which it lists.
"""

from collections.abc import Iterable, Iterator, Sequence
from time import monotonic
from typing import Any

from edgewise.options.groups import ScoringOptions
from edgewise.records import digest
from edgewise.store.examples import SubtaskExamples
from edgewise.store.folder import Folder
from edgewise.store.scores import Digests, SubtaskRecord, SubtaskResult
from edgewise.store.store import StoredJobs
from edgewise.store.summaries import UnitReference
from edgewise.tasks.task import Subtask, Task
from edgewise.terminal import ProgressDisplay

_WORK_PER_WRITE = 20  # an unfinished subtask is stored only so often that writing takes a twentieth of the time


def run_digest(identity: dict[str, Any], mean_over: str | None) -> str:
    """A digest of all that scores depend on but their own examples. Under mean ablation, that includes the others."""
    return digest([identity, mean_over])


class ResumableSubtask:
    """A subtask's examples, and the result of those that are done. Without a folder, nothing is stored."""

    def __init__(
        self,
        subtask: Subtask,
        drawn: SubtaskExamples,
        options: ScoringOptions,
        identity: dict[str, Any],
        folder: Folder | None,
    ) -> None:
        self.drawn, self._options, self._folder = drawn, options, folder
        self._run_digest = run_digest(identity, drawn.pairs_digest() if options.ablation == "mean" else None)
        self._about = {"name": subtask.name, "weight": subtask.weight, "labels": subtask.labels}
        self._full_size = len(drawn.to_score), len(drawn.to_grade)
        self._prefix = f"subtasks/{digest(subtask.name)[:16]}"
        about = digest([self._about, *options.node_key] if options.node_key else self._about)
        self._unit = "{}-{}-{}-{}".format(self._prefix, *self._full_size, about[:6])
        self._total = self._stored_total = SubtaskResult(SubtaskRecord(name=subtask.name))
        self._checksum, self._next_write = "", 0.0
        self._waiting, self._next_piece = dict[int, SubtaskResult](), 0
        self.larger_units: list[str] = []
        """The units of a larger run that did not finish. They are kept for a later command that asks for as much."""

    @property
    def n_done(self) -> int:
        return self._total.record.drawn

    def units(self) -> list[str]:
        """The names of all of this subtask's units in the folder."""
        return self._folder.units(f"{self._prefix}-*") if self._folder else []

    def resume(self, progress: ProgressDisplay) -> None:
        """Start from the furthest stored unit that is valid for these examples."""
        assert self._folder
        for name in self.units():
            if (unit := self._folder.read_unit(name)) is None:
                progress.say(f"{self._folder.unit_path(name)} is damaged, so its work is redone.")
                continue
            stored = SubtaskResult.from_unit(unit)
            if any(done > wanted for done, wanted in zip(stored.record.size, self._full_size, strict=True)):
                self.larger_units.append(name)
                continue
            valid, is_own_unit = self._valid_part(stored), name == self._unit
            if valid and (valid.record.size, is_own_unit) > (self._total.record.size, False):
                self._total = valid
                if is_own_unit and self.result().record == stored.record:  # so it need not be written again
                    self._stored_total, self._checksum = valid, unit.checksum

    def remaining(self, pieces: Iterable[tuple[range, float]]) -> Iterator[tuple[SubtaskExamples, float]]:
        """What still has to be scored or graded of each piece, with its share of the piece's cost."""
        scored, graded = self._total.record.size
        for span, cost in pieces:
            to_score = self.drawn.to_score[max(span.start, scored) : span.stop]
            left = self.drawn.subset(to_score, self.drawn.to_grade[max(span.start, graded) : span.stop])
            if left.examples:
                yield left, cost * len(left.examples) / len(span)

    def add(self, number: int, piece: SubtaskResult) -> None:
        """Pieces may finish in any order. They are added in the order of their numbers, so rounding is the same."""
        self._waiting[number] = piece
        while self._next_piece in self._waiting:
            self._total += self._waiting.pop(self._next_piece)
            self._next_piece += 1
        if self._total.record.size == self._full_size or monotonic() > self._next_write:
            self.store()

    def store(self) -> None:
        if self._folder and self._total is not self._stored_total:
            started = monotonic()
            if self._total.examples:
                self._total = self._total.with_examples_stored(self._folder, self._name_for_examples())
            result = self.result()
            self._checksum = self._folder.write_unit(self._unit, result.tensors(), result.record.to_json())
            self._stored_total = self._total
            self._next_write = monotonic() + _WORK_PER_WRITE * (monotonic() - started)

    def result(self) -> SubtaskResult:
        spaced_choices = True if self._forces_choices() else None
        digests = self._digests(*self._total.record.size)
        marks = {"spaced_choices": spaced_choices, "compared_answers": self.drawn.compares_answers or None}
        return self._total.with_record(**self._about, digests=digests, **marks)

    def reference(self) -> UnitReference:
        return UnitReference(unit=self._unit, checksum=self._checksum)

    def _name_for_examples(self) -> str:
        """It depends on all that their scores do, so no unit that another run of this folder lists is replaced."""
        first, end = self._total.examples[0].indices[0], self.n_done
        inputs = [self._run_digest, self.drawn.pairs_digest(end), self.drawn.units_digest(end)]
        return f"examples/{digest([*inputs, *self._options.node_key])[:16]}-{first}-{end}"

    def _digests(self, scored: int, graded: int) -> Digests:
        pairs, units = self.drawn.pairs_digest(scored), self.drawn.units_digest(scored)
        return Digests(run=self._run_digest, pairs=pairs, units=units, asked=self.drawn.questions_digest(graded))

    def _forces_choices(self) -> bool:
        return self.drawn.prompting.forced and bool(self.drawn.prompting.choices)

    def _valid_part(self, stored: SubtaskResult) -> SubtaskResult | None:
        """The scores can be valid although some of the responses are not."""
        record = stored.record
        theirs, ours = record.digests, self._digests(*record.size)
        if theirs is None or (theirs.run, theirs.pairs, theirs.units) != (ours.run, ours.pairs, ours.units):
            return None
        if self._options.scores_whole_nodes and stored.blocks.n and stored.blocks.nodes is None:
            return None
        if self._forces_choices() and not record.spaced_choices:  # version 0.1.0 got these replies wrong
            replies_chose_examples = self._options.examples != "all"
            return None if replies_chose_examples else stored.with_record(responses=[])
        if self.drawn.compares_answers and not record.compared_answers:
            replies_chose_examples = self.drawn.prompting.forced and self._options.examples != "all"
            return None if replies_chose_examples else stored.with_record(responses=[])
        if theirs.asked != ours.asked:
            # An example that was only graded before may have been drawn again now, for a partner of its own length.
            return stored.with_record(responses=record.responses[: record.drawn])
        return stored


def resume_subtasks(
    task: Task,
    drawn: Sequence[SubtaskExamples],
    options: ScoringOptions,
    identity: dict[str, Any],
    folder: Folder | None,
    progress: ProgressDisplay,
) -> list[ResumableSubtask]:
    subtasks = [ResumableSubtask(*both, options, identity, folder) for both in zip(task.subtasks, drawn, strict=True)]
    if folder and options.is_reusable:
        for subtask in subtasks:
            subtask.resume(progress)
        if done := sum(subtask.n_done for subtask in subtasks):
            total = sum(len(examples.to_score) for examples in drawn)
            progress.say(f"{folder.path} already holds {done:,} of the {total:,} examples.")
    return subtasks


def delete_replaced_units(subtasks: Sequence[ResumableSubtask], jobs: StoredJobs, folder: Folder) -> None:
    """Once a run has finished. The work of a larger run that did not finish is kept, with its later stages."""
    ours = {name for subtask in subtasks for name in subtask.units()}
    of_larger_run = {name for name in folder.units("subtasks/*") if name not in ours}
    of_larger_run.update(*(subtask.larger_units for subtask in subtasks))
    folder.keep_only("subtasks", of_larger_run | {subtask.reference().unit for subtask in subtasks})
    if not of_larger_run:
        jobs.delete_unused()
        listed = (subtask.result().record.example_units or () for subtask in subtasks)
        folder.keep_only("examples", {reference.unit for references in listed for reference in references})
