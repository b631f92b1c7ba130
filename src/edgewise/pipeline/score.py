"""`score`, by which every task is scored: each subtask is cut into pieces, and their results are added up.

The store keeps each subtask's running total, which holds its first so many examples, so a run that is resumed or
grown goes on from there. Single examples' scores are stored beside it as they come, and the total lists them.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from time import monotonic

from edgewise.circuits.graph import is_large
from edgewise.circuits.soft import ExampleScores
from edgewise.errors import EdgewiseError
from edgewise.options.groups import ScoringOptions
from edgewise.pipeline.examples import SubtaskExamples
from edgewise.pipeline.pieces import cut_subtask, joined, score_piece, score_pieces, time_exact_patching
from edgewise.progress import ProgressCallback, duration
from edgewise.store.folder import Piece
from edgewise.store.scores import Digests, SubtaskRecord, SubtaskResult
from edgewise.store.store import Store
from edgewise.store.summaries import GradedResponse
from edgewise.workers.pool import Job, ModelWorkers, StoredJobs
from edgewise.workers.scorer import ModelInfo, Scorer

_WORK_PER_WRITE = 20  # an unfinished subtask is stored only so often that writing takes a twentieth of the time
_RUNS_WORTH_A_TRIAL = 200  # for each example that is timed. With fewer, the estimate would slow the run by over a tenth


def score(subtasks: Sequence[SubtaskExamples], jobs: StoredJobs, description: str = "") -> list[SubtaskResult]:
    """The scores and the responses of each subtask. Only what the store lacks is run.

    A `description` is for what is scored beside the task itself, such as the floor, of which nothing else is said.
    """
    workers, options, folder = jobs.workers, jobs.options, jobs.store.folder
    totals = [_Total(drawn, options, jobs.store, is_large(workers.model.graph.n_edges)) for drawn in subtasks]
    n_all, n_done = sum(len(drawn.to_score) for drawn in subtasks), sum(total.result.record.drawn for total in totals)
    if folder and n_done and not description:
        workers.progress.say(f"{folder.path} already holds {n_done:,} of the {n_all:,} examples.")
    if n_all > n_done and options.is_exact and not description:
        _announce_time(subtasks[0], n_all - n_done, workers)

    batched = {tuple(group): _job(group, options) for group in _pieces_left(totals, options, workers.model)}
    costs = {group: sum(piece.cost for piece in group) for group in batched}
    try:
        with workers.progress.bar(description or f"Scoring {n_all - n_done:,} examples") as on_progress:
            for group, results in workers.run(batched, on_progress, costs):
                for piece, result in zip(group, results, strict=True):
                    piece.total.add(piece.number, result)
    except BaseException:
        with suppress(EdgewiseError):  # the first error is the one to show
            for total in totals:
                total.saved()
        raise
    return [total.saved() for total in totals]


class _Total:
    """The result of a subtask's first so many examples."""

    def __init__(self, drawn: SubtaskExamples, options: ScoringOptions, store: Store, is_compact: bool) -> None:
        self.drawn, self._store, self._full_size = drawn, store, (len(drawn.to_score), len(drawn.to_grade))
        # Under mean ablation, every example's scores depend on all the others. Pairs that came made never grow.
        self._inputs = drawn.pairs_digest(None if options.ablation == "mean" or not drawn.examples else 1)
        self._inputs += ", compact" * is_compact  # compact and dense totals cannot be added
        self._waiting, self._next_piece, self._next_write, self._last_saved = dict[int, SubtaskResult](), 0, 0.0, ""
        stored = store.latest("subtask", self._inputs, self._reach)
        self.result = SubtaskResult.from_piece(stored) if stored else SubtaskResult(SubtaskRecord(name=drawn.name))
        if stored:
            self.result = self.result.with_record(responses=self._valid_responses(self.result.record))

    def _reach(self, piece: Piece) -> tuple[int, int] | None:
        """A total cannot be taken back, so one that has gone further than this command is of no use."""
        record = SubtaskRecord.model_validate(piece.record)
        fits = all(done <= wanted for done, wanted in zip(record.size, self._full_size, strict=True))
        is_ours = fits and record.digests and record.digests.pairs == self.drawn.pairs_digest(record.drawn)
        if is_ours and self.drawn.needs_sketches:
            kept = SubtaskResult(record).kept_examples(self._store.folder)
            is_ours = sum(1 for _ in kept) == len(record.example_units or ())
        return (record.drawn, len(self._valid_responses(record))) if is_ours else None

    def _valid_responses(self, record: SubtaskRecord) -> list[GradedResponse]:
        """An example that was only graded before may have been drawn again now, for a partner of its own length.

        Rows that are appended may also bring the first wrong answers, and every example is then set against one.
        """
        is_same = record.digests and record.digests.asked == self.drawn.questions_digest(len(record.responses))
        if is_same:
            return record.responses
        lacks_comparison = self.drawn.compares_answers and record.forced_accuracy is None
        return [] if lacks_comparison else record.responses[: record.drawn]

    def left_of(self, span: range) -> SubtaskExamples:
        scored, graded = self.result.record.size
        to_score = self.drawn.to_score[max(span.start, scored) : span.stop]
        return self.drawn.subset(to_score, self.drawn.to_grade[max(span.start, graded) : span.stop])

    def add(self, number: int, piece: SubtaskResult) -> None:
        """Pieces may finish in any order. They are added in the order of their numbers, so rounding is the same."""
        self._waiting[number] = piece
        while self._next_piece in self._waiting:
            self.result += self._waiting.pop(self._next_piece)
            self._next_piece += 1
        if self.result.record.size == self._full_size or monotonic() > self._next_write:
            self.saved()

    def saved(self) -> SubtaskResult:
        drawn, (scored, graded), started = self.drawn, self.result.record.size, monotonic()
        digests = Digests(pairs=drawn.pairs_digest(scored), asked=drawn.questions_digest(graded))
        result = self.result.with_record(weight=drawn.weight, labels=dict(drawn.labels), digests=digests)
        if self._store.folder and (scored or graded) and (not result.reference or result.record != self.result.record):
            result = self._with_examples_stored(result)
            piece = self._store.save("subtask", self._inputs, result.to_piece(), replacing=self._last_saved)
            result, self._last_saved = replace(result, reference=piece.reference), piece.name
            self._next_write = monotonic() + _WORK_PER_WRITE * (monotonic() - started)
        self._store.used.update(each.unit for each in (result.reference, *(result.record.example_units or ())) if each)
        self.result = result
        return result

    def _with_examples_stored(self, result: SubtaskResult) -> SubtaskResult:
        """Moves the new examples' scores out of memory, which then stays flat however many there are."""
        if not result.examples:
            return result
        examples = ExampleScores.joined(result.examples)
        piece = Piece(examples.tensors(), {"subtask": result.name, "texts": examples.texts})
        references = [*(result.record.example_units or ()), self._store.save("examples", self._inputs, piece).reference]
        return replace(result.with_record(example_units=references), examples=())


@dataclass(frozen=True, eq=False)
class _PieceLeft:
    total: _Total
    number: int
    """Its place among the pieces of its subtask that are still to do."""
    drawn: SubtaskExamples
    cost: float


def _pieces_left(totals: Sequence[_Total], options: ScoringOptions, model: ModelInfo) -> Iterator[list[_PieceLeft]]:
    """The pieces of each job. They are joined as if none were done, so that a resumed run has the same batches.

    Pairs that came made are few, and each such subtask is one job.
    """
    for total in totals:
        if not total.drawn.examples and not total.result.record.drawn:
            yield [_PieceLeft(total, 0, total.drawn, 1)]
    cuts = [(total, *cut) for total in totals for cut in cut_subtask(total.drawn, options, model)]
    numbers = {total: count() for total in totals}
    for group in joined(cuts, lambda cut: cut[2], options, model):
        pieces = [
            _PieceLeft(total, next(numbers[total]), left, cost * len(left.examples) / len(span))
            for total, span, cost in group
            if (left := total.left_of(span)).examples
        ]
        if pieces:
            yield pieces


def _job(group: Sequence[_PieceLeft], options: ScoringOptions) -> Job[list[SubtaskResult]]:
    if len(group) > 1:
        return partial(score_pieces, [piece.drawn for piece in group])
    drawn, whole = group[0].drawn, group[0].total.drawn
    needs_whole = options.ablation == "mean" and drawn.to_score != whole.to_score
    return partial(_score_alone, drawn, whole if needs_whole else None)


def _score_alone(
    drawn: SubtaskExamples, whole: SubtaskExamples | None, scorer: Scorer, on_progress: ProgressCallback
) -> list[SubtaskResult]:
    """Pairs that came made may be the floor's, which are the same for every task, and cost more than a small one."""
    compute = partial(score_piece, drawn, whole, scorer, on_progress)
    if drawn.examples or not scorer.options.is_reusable:
        return [compute()]
    options = scorer.options.replace(**drawn.changed_options, n=None, accuracy_n=None)
    key = drawn.pairs_digest(), drawn.needs_sketches, options, scorer.batch_tokens
    return [scorer.cached_between_calls(drawn.name, key, compute)]


def _announce_time(first: SubtaskExamples, n_left: int, workers: ModelWorkers) -> None:
    n_edges, trial = len(workers.options.edge_numbers(workers.model.graph)), first.subset(first.to_score[:8])
    if n_edges * n_left < _RUNS_WORTH_A_TRIAL * len(trial.to_score):
        return
    seconds = n_left * workers.call(time_exact_patching, trial)
    shared = ", shared among the workers" if workers.is_remote else ""
    sentence = f"Patching {n_edges:,} edges exactly will take about {duration(seconds)}{shared}."
    workers.progress.update("estimate", sentence)
