"""Running hard circuits, with every other edge ablated, and measuring how much of the model's behaviour they keep.

faithfulness = (circuit − empty) / (full − empty), where each term is the metric's mean over examples
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import Mask, mask_on
from edgewise.engine.batches import chunks
from edgewise.engine.pairs import Pair
from edgewise.methods.interventions import against_wrong, are_knockouts, metric_and_grades, run_circuits
from edgewise.models.tokenizer import Tokens
from edgewise.pipeline.examples import SubtaskExamples
from edgewise.pipeline.held_out import Linking, count_once
from edgewise.pipeline.pairs import make_pairs
from edgewise.pipeline.pieces import tokens_per_piece
from edgewise.pipeline.plan import Plan
from edgewise.pipeline.redraw import FreshExamples
from edgewise.progress import ProgressCallback, progress_share
from edgewise.records import digest
from edgewise.stats.estimates import Floats, Measured, widest_disagreement
from edgewise.store.evaluations import CircuitFaithfulness, Evaluation, SizeTried, Spread, SubtaskFaithfulness, Transfer
from edgewise.store.folder import Piece
from edgewise.store.scores import RunScores
from edgewise.store.store import Store, Work, temporary_store
from edgewise.workers.pool import StoredJobs
from edgewise.workers.scorer import Scorer, describe_model

_LEAST_CIRCUITS_IN_PIECE = 16  # each piece makes the clean and the ablated run again, which cost about two circuits


@dataclass(frozen=True)
class CircuitMetrics:
    by_circuit: Mapping[bytes, Floats]
    """By the bytes of the circuit's mask: what `metric_and_grades` gives, as [4, example]."""
    full: Floats
    empty: Floats
    weights: Floats
    clusters: Indices
    """For each example, a number that it shares with those that it is not independent of."""
    subtasks: Sequence[str]
    """Each example's."""
    metric_name: str
    has_wrong: Mask
    """For each example, whether a token tells its answer from a wrong one."""
    is_graded: bool = True
    """Under joint-kl a pair goes on with a sample of the model's, and a label may be none of a classifier's classes."""

    def faithfulness(self, circuit: Mask, rivals: Sequence[Mask] | None = None) -> CircuitFaithfulness:
        """The standard error is that of a ratio of two means over independent examples, to first order."""
        values, ratio, error = self.by_circuit[circuit.tobytes()], None, None
        gain, full_gain = values[0] - self.empty[0], self.full[0] - self.empty[0]
        if (span := self.weights @ full_gain) != 0:
            ratio, n = float(self.weights @ gain / span) + 0.0, self.clusters.max() + 1  # adding 0.0 turns −0 into 0
            residuals = np.bincount(self.clusters, self.weights * (gain - ratio * full_gain))
            error = np.linalg.norm(residuals) / abs(span) * np.sqrt(n / (n - 1)) if n > 1 else None
        return CircuitFaithfulness(
            edges=int(circuit.sum()),
            metric=float(self.weights @ values[0]),
            faithfulness=ratio,
            error=error,
            random=None if rivals is None else [self.faithfulness(rival).faithfulness for rival in rivals],
            accuracy=self._accuracy(values),
            forced_accuracy=self._forced_accuracy(values),
        )

    def briefly(self, circuit: Mask) -> SizeTried:
        result = self.faithfulness(circuit)
        return SizeTried(edges=result.edges, faithfulness=result.faithfulness, error=result.error)

    def in_detail(self, circuit: Mask, rivals: Sequence[Mask] | None = None) -> CircuitFaithfulness:
        """With what a mean hides: the faithfulness of single examples, and of each subtask."""
        values, spread = self.by_circuit[circuit.tobytes()], None
        gain, full_gain = values[0] - self.empty[0], self.full[0] - self.empty[0]
        if (has_ratio := full_gain != 0).any():
            ratios, weights = gain[has_ratio] / full_gain[has_ratio] + 0.0, self.weights[has_ratio]
            percentiles = np.percentile(ratios, (5, 25, 50, 75, 95), weights=weights, method="inverted_cdf")
            spread = Spread(**dict(zip(Spread.model_fields, percentiles, strict=True)))
        subtasks = {name: part._as_subtask(circuit, rivals) for name, part in self._parts.items()}
        details = {
            "agreement": float(np.average(values[2], weights=self.weights)),
            "spread": spread,
            "by_subtask": {name: each.faithfulness for name, each in subtasks.items()},
            "subtasks": subtasks,
        }
        return self.faithfulness(circuit, rivals).model_copy(update=details)

    def disagreeing(self, circuit: Mask) -> tuple[str, str] | None:
        """The two subtasks on which the circuit's faithfulness differs most, of those on which it surely does."""
        measured = {}
        for name, part in self._parts.items():
            result = part.faithfulness(circuit)
            if result.faithfulness is not None and result.error is not None:
                measured[name] = Measured(result.faithfulness, result.error, int(part.clusters.max()) + 1)
        return widest_disagreement(measured)

    def evaluation(self, fresh: bool, notices: Sequence[str]) -> Evaluation:
        return Evaluation(
            metric_name=self.metric_name,
            n=len(self.weights),
            fresh=fresh,
            full=float(self.weights @ self.full[0]),
            empty=float(self.weights @ self.empty[0]),
            full_accuracy=self._accuracy(self.full),
            empty_accuracy=self._accuracy(self.empty),
            full_forced_accuracy=self._forced_accuracy(self.full),
            empty_forced_accuracy=self._forced_accuracy(self.empty),
            notices=list(notices) or None,
        )

    @cached_property
    def _parts(self) -> dict[str, "CircuitMetrics"]:
        """Each subtask by itself."""
        names = np.array(self.subtasks, object)
        return {name: self._only(name, names == name) for name in dict.fromkeys(self.subtasks)}

    def _only(self, name: str, examples: Mask) -> "CircuitMetrics":
        n = int(examples.sum())
        return replace(
            self,
            by_circuit={circuit: values[:, examples] for circuit, values in self.by_circuit.items()},
            full=self.full[:, examples],
            empty=self.empty[:, examples],
            weights=np.full(n, 1 / n),
            clusters=np.unique(self.clusters[examples], return_inverse=True)[1],
            subtasks=[name] * n,
            has_wrong=self.has_wrong[examples],
        )

    def _as_subtask(self, circuit: Mask, rivals: Sequence[Mask] | None) -> SubtaskFaithfulness:
        result = self.faithfulness(circuit, rivals)
        return SubtaskFaithfulness(
            n=len(self.weights),
            faithfulness=result.faithfulness,
            error=result.error,
            random=result.random,
            accuracy=result.accuracy,
            full_accuracy=self._accuracy(self.full),
            forced_accuracy=result.forced_accuracy,
            full_forced_accuracy=self._forced_accuracy(self.full),
        )

    def _accuracy(self, values: Floats) -> float | None:
        return float(np.average(values[1], weights=self.weights)) if self.is_graded else None

    def _forced_accuracy(self, values: Floats) -> float | None:
        if not (self.is_graded and self.has_wrong.any()):
            return None
        return float(np.average(values[3, self.has_wrong], weights=self.weights[self.has_wrong]))


def measure_circuits(
    scorer: Scorer,
    subtasks: Mapping[str, Sequence[Pair]],
    subtask_weights: Sequence[float] | Floats,
    circuits: Sequence[Mask],
    on_progress: ProgressCallback,
    store: Store | None = None,
    forced: Sequence[str] | None = None,
) -> CircuitMetrics:
    """If replies are forced, `forced` has any choices."""
    choices = None if forced is None else scorer.engine.choice_tokens(forced)
    everything = np.ones_like(circuits[0])
    distinct = {circuit.tobytes(): circuit for circuit in (everything, ~everything, *circuits)}
    columns, weights, measured, names, has_wrong = [], [], list[Pair](), [], []
    for (name, pairs), weight in zip(subtasks.items(), subtask_weights, strict=True):
        step = progress_share(on_progress, 1 / len(subtasks))
        values = _run_in_pieces(scorer, pairs, list(distinct.values())[1:], store, choices, step)
        examples = dict(sorted({pair.index: pair for pair in pairs}.items()))  # joint-kl has several pairs for each
        columns.append(values.reshape(len(distinct), len(examples), -1, 4).mean(2))
        weights += [weight / len(examples)] * len(examples)
        measured += examples.values()
        names += [name] * len(examples)
        has_wrong += [against_wrong(pair) is not None for pair in examples.values()]
    metrics, clusters = np.hstack(columns).transpose(0, 2, 1).copy(), count_once(measured, Linking.NEITHER)
    by_circuit, metric_name = dict(zip(distinct, metrics, strict=True)), scorer.options.metric_name
    is_graded = metric_name != "joint-kl" and all(pair.is_graded for pair in chain(*subtasks.values()))
    return CircuitMetrics(
        by_circuit,
        metrics[0],
        metrics[1],
        np.array(weights),
        clusters,
        names,
        metric_name,
        np.array(has_wrong),
        is_graded,
    )


def store_for(scorer: Scorer, path: Path | None) -> AbstractContextManager[Store]:
    """Where `measure_circuits` keeps its work in a run's folder, until the command is done."""
    model, options = scorer.model, scorer.options
    identity = [model.checksum, model.dtype, options.metric_name, options.ablation]
    return temporary_store(path if options.is_reusable else None, identity)


def _run_in_pieces(
    scorer: Scorer,
    pairs: Sequence[Pair],
    circuits: Sequence[Mask],
    store: Store | None,
    choices: Sequence[Tokens] | None,
    on_progress: ProgressCallback,
) -> Floats:
    """As [run, pair, 4]: the whole model, and then each circuit.

    A piece is some circuits on every pair, since mean ablation needs all pairs.
    """
    measure_on, as_knockouts = partial(metric_and_grades, forced=choices), are_knockouts(circuits)

    def run(some: Sequence[Mask], on_progress: ProgressCallback) -> Floats:
        run_on = partial(run_circuits, circuits=some, measure_on=measure_on, as_knockouts=as_knockouts, with_clean=True)
        return scorer.measure(pairs, lambda each, step: run_on(each, on_progress=step), on_progress).numpy()

    if not (store and store.folder):
        return run(circuits, on_progress)

    def piece(some: Sequence[Mask]) -> Piece:
        return Piece({"values": run(some, progress_share(on_progress, len(some) / len(circuits)))}, {})

    tokens, about = sum(len(pair.clean) - pair.start for pair in pairs), digest([pairs, choices])
    size = tokens_per_piece(describe_model(False, scorer), _LEAST_CIRCUITS_IN_PIECE * tokens)
    work = [Work([about, np.packbits(some)], partial(piece, some)) for some in chunks(circuits, lambda _: tokens, size)]
    first, *others = (each.tensors["values"] for each in store.map("circuits", work))
    return np.vstack([first, *(values[1:] for values in others)])


class Transferred(NamedTuple):
    """A matrix is [the circuit, the subtask that it ran on]."""

    edges: list[int]
    faithfulness: list[list[float | None]]
    error: list[list[float | None]]


def transfer(circuits: Sequence[Indices], subtasks: Sequence[SubtaskExamples | None], jobs: StoredJobs) -> Transferred:
    """Run each circuit on each subtask. One that has no pairs gets no figures."""
    work = [
        Work([circuits, drawn and drawn.pairs_digest()], partial(_transfer_column, drawn, circuits))
        for drawn in subtasks
    ]
    columns = jobs.map("Running each circuit on each subtask", "transfer", work)
    faithfulness, error = (
        [[column.record[key][row] for column in columns] for row in range(len(circuits))]
        for key in ("faithfulness", "error")
    )
    return Transferred(list(map(len, circuits)), faithfulness, error)


def _transfer_column(
    drawn: SubtaskExamples | None, circuits: Sequence[Indices], scorer: Scorer, on_progress: ProgressCallback
) -> Piece:
    if drawn is None or not (pairs := make_pairs(scorer, drawn)[0]):
        return Piece({}, {"faithfulness": [None] * len(circuits), "error": [None] * len(circuits)})
    masks = list(map(scorer.model.network.graph.mask_of, circuits))
    results = list(map(measure_circuits(scorer, {drawn.name: pairs}, [1.0], masks, on_progress).faithfulness, masks))
    return Piece({}, {"faithfulness": [r.faithfulness for r in results], "error": [r.error for r in results]})


def measure_transfer(run: RunScores, plan: Plan, fresh: FreshExamples, jobs: StoredJobs) -> Transfer:
    """`--transfer`: each subtask's hard circuit, run on fresh examples of every subtask."""
    assert plan.analysis
    names, top = [result.name for result in run.scored()], plan.analysis.top
    circuits = [np.flatnonzero(mask_on(run.graph, run.circuit(name).top(top))) for name in names]
    found = transfer(circuits, list(map(fresh.subtasks.get, names)), jobs)
    return Transfer(top=top, notices=fresh.notices, **found._asdict())
