"""`score`, which every command scores by: each subtask is cut into pieces, and their results are added up.

The store keeps each subtask's running total, which holds its first so many examples, so a run that is resumed or
grown goes on from there. Single examples' scores are stored beside it as they come, and the total lists them.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from time import monotonic, perf_counter

import numpy as np

from edgewise.circuits.blocks import ExampleScores
from edgewise.errors import EdgewiseError
from edgewise.findings.circuit import example_notices, low_accuracy_notices
from edgewise.methods.exact import layers_to_run, patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.methods.scoring import BlockScores, score_blocks
from edgewise.models.tensors import Outputs
from edgewise.options.groups import ScoringOptions
from edgewise.pipeline.exact import exact_dtype
from edgewise.pipeline.pairs import ResponseCache, make_pairs, respond_together
from edgewise.pipeline.pieces import cut_subtask, joined
from edgewise.pipeline.plan import Plan
from edgewise.progress import ProgressCallback, progress_share
from edgewise.store.examples import SubtaskExamples
from edgewise.store.folder import Piece
from edgewise.store.scores import Digests, SubtaskRecord, SubtaskResult
from edgewise.store.store import Store
from edgewise.store.summaries import GradedResponse, RunArguments, ScoringSummary, TaskRecord
from edgewise.terminal import duration
from edgewise.workers.model_workers import Job, ModelWorkers, StoredJobs
from edgewise.workers.scorer import ModelInfo, Scorer

_WORK_PER_WRITE = 20  # an unfinished subtask is stored only so often that writing takes a twentieth of the time


def score(subtasks: Sequence[SubtaskExamples], jobs: StoredJobs, description: str = "") -> list[SubtaskResult]:
    """The scores and the responses of each subtask. Only what the store lacks is run.

    A `description` is for what is scored beside the task itself, such as the floor, of which nothing else is said.
    """
    workers, options, folder = jobs.workers, jobs.options, jobs.store.folder
    totals = [_Total(drawn, options, jobs.store) for drawn in subtasks]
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

    def __init__(self, drawn: SubtaskExamples, options: ScoringOptions, store: Store) -> None:
        self.drawn, self._store, self._full_size = drawn, store, (len(drawn.to_score), len(drawn.to_grade))
        # Under mean ablation, every example's scores depend on all the others. Pairs that came made never grow.
        self._inputs = drawn.pairs_digest(None if options.ablation == "mean" or not drawn.examples else 1)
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
    return [score_piece(drawn, whole, scorer, on_progress)]


def time_exact_patching(scorer: Scorer, drawn: SubtaskExamples) -> float:
    """The seconds that exact patching takes for each example, going by a few edges on the first few examples."""
    trial = drawn.subset(drawn.to_score[:8])
    pairs = make_pairs(scorer.with_options(examples="all"), trial)[0]
    if not pairs:
        return 0.0
    graph = scorer.model.network.graph
    edges = scorer.options.edge_numbers(graph)
    tried = np.sort(edges)[len(edges) // 2 :][:24]  # neighbours, which share a batch as they will in the run itself

    def seconds(experiment: Experiment, _: ProgressCallback) -> float:
        started = perf_counter()
        patch_exactly(experiment, tried[:0])
        fixed = perf_counter() - started
        patch_exactly(experiment, tried)
        per_layer = max(perf_counter() - started - 2 * fixed, 0) / layers_to_run(graph, tried).sum()
        return float(fixed + per_layer * layers_to_run(graph, edges).sum())

    return scorer.measure(pairs, seconds) / len(trial.to_score)


def _announce_time(first: SubtaskExamples, n_left: int, workers: ModelWorkers) -> None:
    seconds = n_left * workers.call(time_exact_patching, first.subset(first.to_score[:8]))
    n_edges = len(workers.options.edge_numbers(workers.model.graph))
    shared = ", shared among the workers" if workers.is_remote else ""
    workers.progress.say(f"Patching {n_edges:,} edges exactly will take about {duration(seconds)}{shared}.")


def describe_run(
    plan: Plan,
    model: ModelInfo,
    drawn: Sequence[SubtaskExamples],
    results: Sequence[SubtaskResult],
    notes: Iterable[str],
) -> ScoringSummary:
    """What was scored, and what a reader should know of its examples. `notes` are further notices."""
    task = plan.task
    notices = list(example_notices(results, plan.scoring))
    if not any(result.blocks.n for result in results):
        raise EdgewiseError(" ".join(["There is nothing to score.", *notices]))
    if not plan.scoring.random_weights:
        is_free_text = not (model.record.classifier or task.prompting.forced or task.prompting.reasons)
        notices += low_accuracy_notices(results, can_force=is_free_text)
    weights = ", with random weights" if plan.scoring.random_weights else ""
    return ScoringSummary(
        command=plan.command,
        whole_nodes=plan.scoring.scores_whole_nodes or None,
        title=f"{task.name} on {model.record.name}{weights}",
        arguments=RunArguments(**plan.arguments),
        task=TaskRecord(
            name=task.name,
            listed=any(subtask.size for subtask in task.subtasks),
            sample=plan.model.sample,
            forced=list(task.prompting.choices) if task.prompting.forced else None,
        ),
        model=plan.model_record(model, exact_dtype(plan, model)),
        graph=model.graph,
        n=sum(result.blocks.n for result in results),
        seconds=sum(each.seconds for each in drawn) + sum(result.record.seconds for result in results),
        subtask_names=[result.name for result in results],
        subtask_blocks={each.name: each.n_blocks for each in drawn},
        notices=[*model.notices, *task.notes, *notices, *notes],
    )


def score_piece(
    drawn: SubtaskExamples, whole: SubtaskExamples | None, scorer: Scorer, on_progress: ProgressCallback
) -> SubtaskResult:
    """Under mean ablation, `whole` is the subtask whose mean ablates an edge."""
    grading, scoring = _shares([drawn], on_progress)
    scorer = scorer.with_options(**drawn.changed_options) if drawn.changed_options else scorer

    def score(experiment: Experiment, on_progress: ProgressCallback) -> BlockScores:
        return score_blocks(experiment, scorer.options, on_progress, drawn.needs_sketches)[drawn.name]

    with scorer.keeping_prefixes() if drawn.keeps_prefixes else nullcontext():
        record = _record(scorer, drawn, respond_together(scorer, [drawn], grading)[0])
        if not record.pairs:
            return SubtaskResult(record)
        started = perf_counter()
        mean = scorer.cached("mean", whole.name, lambda: _mean_outputs(scorer, whole)) if whole else None
        result = _result(record, scorer.measure(record.pairs, score, scoring, mean))
    return _finished(result, drawn, perf_counter() - started)


def score_pieces(
    pieces: Sequence[SubtaskExamples], scorer: Scorer, on_progress: ProgressCallback
) -> list[SubtaskResult]:
    """What `score_piece` gives for each, from batches that they fill together. They are of different subtasks."""
    grading, scoring = _shares(pieces, on_progress)
    with scorer.keeping_prefixes():
        answered = zip(pieces, respond_together(scorer, pieces, grading), strict=True)
        records = [_record(scorer, drawn, responses) for drawn, responses in answered]
        pairs = [pair for record in records for pair in record.pairs]
        started = perf_counter()

        def score(experiment: Experiment, on_progress: ProgressCallback) -> dict[str, BlockScores]:
            return score_blocks(experiment, scorer.options, on_progress)

        scored = scorer.measure(pairs, score, scoring) if pairs else {}
    seconds = (perf_counter() - started) / max(len(pairs), 1)
    return [
        _finished(_result(record, scored[record.name]), drawn, seconds * len(record.pairs))
        if record.pairs
        else SubtaskResult(record)
        for drawn, record in zip(pieces, records, strict=True)
    ]


def _shares(
    pieces: Sequence[SubtaskExamples], on_progress: ProgressCallback
) -> tuple[ProgressCallback, ProgressCallback]:
    """The progress of grading and of scoring, by their rough shares of the time."""
    grading, scoring = sum(len(each.to_grade) for each in pieces), 5 * sum(len(each.to_score) for each in pieces)
    share = grading / max(grading + scoring, 1)
    return progress_share(on_progress, share), progress_share(on_progress, 1 - share)


def _record(scorer: Scorer, drawn: SubtaskExamples, responses: ResponseCache) -> SubtaskRecord:
    graded = [
        GradedResponse(
            prompt=drawn.examples[index].clean,
            answer=drawn.examples[index].answer,
            response=response.text,
            tokens=len(response.tokens),
            extracted=response.grade.answer,
            correct=response.grade.correct if drawn.examples[index].has_answer else None,
            prefers_answer=response.prefers_answer,
        )
        for index, response in zip(drawn.to_grade, responses.at(drawn.to_grade), strict=True)
    ]
    started = perf_counter()
    pairs, left_out = make_pairs(scorer, drawn, responses)
    return SubtaskRecord(
        name=drawn.name,
        drawn=len(drawn.to_score),
        left_out=left_out,
        pairs=pairs,
        responses=graded,
        seconds=perf_counter() - started,
    )


def _result(record: SubtaskRecord, scores: BlockScores) -> SubtaskResult:
    return SubtaskResult(record, scores.blocks, scores.numbers, [scores.examples])


def _finished(result: SubtaskResult, drawn: SubtaskExamples, seconds: float) -> SubtaskResult:
    (scored,) = result.examples
    texts = [
        (drawn.examples[i].clean, str(drawn.examples[i].answer)) for i in scored.indices.tolist() if i in drawn.examples
    ]
    with_texts = replace(result, examples=[replace(scored, texts=texts)])
    return with_texts.with_record(seconds=result.record.seconds + seconds)


def _mean_outputs(scorer: Scorer, whole: SubtaskExamples) -> Outputs | None:
    return scorer.measure(make_pairs(scorer, whole)[0], lambda experiment, _: experiment.constant)
