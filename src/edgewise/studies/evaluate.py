"""`evaluate`: the faithfulness of a run's hard circuits, at one size or over MIB's curve of sizes.

Over circuits of ⌊k · edges⌋ edges, MIB's CPR is the area under faithfulness, with edges ranked by how much they help.
Its CMD is the area under |1 − faithfulness|, with edges ranked by the size of their scores.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from edgewise.circuits.files import read_circuit, unchosen_scores
from edgewise.circuits.graph import Graph
from edgewise.circuits.hard import HardCircuit, Mask, Selection, random_like
from edgewise.circuits.neuron_circuits import WithNeurons
from edgewise.circuits.neurons import NeuronNames
from edgewise.circuits.soft import SoftCircuit
from edgewise.errors import EdgewiseError
from edgewise.findings.circuit import circuit_notices, disagreement_finding, signed_ranking_notice
from edgewise.options.commands import EvaluateOptions
from edgewise.options.fields import command
from edgewise.options.groups import Metric
from edgewise.pipeline.reloading import options_under, own_options, reload_scorer, reload_task
from edgewise.pipeline.summary import with_curve
from edgewise.progress import ProgressDisplay
from edgewise.stats.subtasks import probabilities
from edgewise.store.evaluations import CircuitFaithfulness, Curve, CurvePoint, Evaluation
from edgewise.store.folder import locked
from edgewise.store.summaries import RunSummary
from edgewise.studies.results import Run, as_run, frame, publish, read_summary, with_later_command
from edgewise.text import counted, visible

if TYPE_CHECKING:
    import pandas as pd

    from edgewise.engine.pairs import Pair
    from edgewise.pipeline.faithfulness import CircuitMetrics
    from edgewise.workers.scorer import Scorer


PER_MILLE = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
"""The sizes of the curve's circuits, in thousandths of all edges."""


T = TypeVar("T")


class _Key(Generic[T]):
    """An attribute that reads the key of its own name. It is None where a result lacks that key."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, result: Mapping[str, Any] | None, owner: type) -> T:
        found: Any = self if result is None else result.get(self._name)
        return found


class Evaluated(dict[str, Any]):
    """How faithful one circuit is, or the whole curve. By key, it is what `edgewise evaluate` prints.

    A figure that does not apply is None, as `cpr` is for one circuit and `faithfulness` for a curve.
    """

    metric_name = _Key[str]()
    n = _Key[int]()
    fresh = _Key[bool]()
    full = _Key[float]()
    empty = _Key[float]()
    full_accuracy = _Key[float | None]()
    full_forced_accuracy = _Key[float | None]()

    edges = _Key[int | None]()
    neurons = _Key[int | None]()
    metric = _Key[float | None]()
    faithfulness = _Key[float | None]()
    error = _Key[float | None]()
    random = _Key[list[float | None] | None]()
    accuracy = _Key[float | None]()
    forced_accuracy = _Key[float | None]()
    agreement = _Key[float | None]()

    cpr = _Key[float | None]()
    cmd = _Key[float | None]()

    @property
    def notices(self) -> list[str]:
        return list(self.get("notices", ()))

    @property
    def subtasks(self) -> "pd.DataFrame":
        """For one circuit, a row for each subtask: n, faithfulness, its standard error, and accuracies."""
        rows = self.get("subtasks", {})
        return frame(list(rows.values()), index=list(rows)).rename_axis("name")

    @property
    def curve(self) -> "pd.DataFrame":
        """For the whole curve, a row for each size of circuit under each ranking."""
        ranked = [(point, rank) for point in self.get("curve", ()) for rank in ("absolute", "signed")]
        return frame([{"fraction": point["fraction"], "rank": rank, **point[rank]} for point, rank in ranked])

    def __repr__(self) -> str:
        return visible("\n".join([*(self._of_curve() if "curve" in self else self._of_circuit()), *self.notices]))

    def _of_curve(self) -> Iterator[str]:
        yield f"CPR is {_figure(self.cpr)} and CMD {_figure(self.cmd)}, {self._where()}."
        yield from _lines(self.curve.pivot(index="fraction", columns="rank", values="faithfulness"))
        yield from self.get("differs_from_mib", ())

    def _of_circuit(self) -> Iterator[str]:
        sizes = {"edge": self["edges"], "neuron": self.neurons}
        edges = " and ".join(counted(n, what) for what, n in sizes.items() if n) or "0 edges"
        subject = f"Without {edges}, the model" if self.get("knockout") else f"A circuit of {edges}"
        error = "" if self.error is None else f" ± {self.error:.2f}"
        yield f"{subject} has a faithfulness of {_figure(self.faithfulness)}{error}, {self._where()}."
        if self.random:
            kind = "ones" if self.neurons else "edges"
            yield f"Random {kind} in their place give {', '.join(map(_figure, self.random))}."
        for name, key in ("accuracy", "accuracy"), ("forced accuracy", "forced_accuracy"):
            if key in self:
                yield f"Its {name} is {self[key]:.0%}, and the whole model's is {self[f'full_{key}']:.0%}."
        if "disagreement" in self:
            yield self["disagreement"]
        if len(subtasks := self.subtasks) > 1:
            yield from _lines(subtasks[["n", "faithfulness", "error"]])

    def _where(self) -> str:
        return f"under {self.metric_name} on {counted(self.n, 'unseen example' if self.fresh else 'scored example')}"


class Pruned(Evaluated):
    """A learned `circuit`, and the `mask` whose `top(k)` is one of any size. By key, what `edgewise prune` prints."""

    target = _Key[float | None]()
    nodes = _Key[list[str]]()
    file = _Key[str | None]()

    circuit: HardCircuit
    mask: SoftCircuit

    def __init__(self, printed: Mapping[str, Any], circuit: HardCircuit, mask: SoftCircuit) -> None:
        super().__init__(printed)
        self.circuit, self.mask = circuit, mask

    @property
    def sizes(self) -> "pd.DataFrame":
        """A row for each size that was tried, on the examples that chose among them."""
        return frame(self["sizes"], columns=["edges", "faithfulness", "error"])

    def _of_circuit(self) -> Iterator[str]:
        yield from super()._of_circuit()
        yield f"The run's top edges, as many and with no learning, give {_figure(self['unlearned']['faithfulness'])}."
        if self.file:
            yield f"The circuit is in {self.file}."


def _figure(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.2f}"


def _lines(table: "pd.DataFrame") -> list[str]:
    return table.to_string(float_format="{:.2f}".format).splitlines()


@command(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Evaluated:
    """Run the `top` edges of a run's circuit, pruned, or a given `circuit`; with neither, the whole curve.

    `circuit` is a `HardCircuit`, the names of edges, nodes or neurons, or a file of such names or of MIB's JSON. It is
    not pruned. If MIB's JSON has scores and no edge chosen, `top` chooses among them. `neurons` takes that many of the
    run's top neurons. A circuit of neurons alone is run with all of attention.
    With `knockout`, the circuit is ablated and the rest of the model is kept.
    By key, the result is what the command prints. `random` circuits of the same size are run beside each.
    `metric` is what the circuits are judged by, by default the run's own. The run's scores rank the edges under any.
    With `save`, the curve goes into the run's summary.json and report.html.
    For a run from disk that was given its `model`, `tokenizer` or `task` as an object, give that again.
    """
    run, is_curve, save, fresh = as_run(options.run), options.is_curve, options.save, options.fresh
    subtask, rank, knockout = options.subtask, options.rank, options.knockout
    objects, rng = options.objects(run._python_objects), np.random.default_rng(run._record.arguments.seed)
    if save and not (is_curve and run.path):
        raise EdgewiseError("Only the whole curve, of a run that has a folder, can be saved.")
    is_own_metric = _is_own_metric(run, options.metric, save)
    scoring = own_options(run._record, objects) if is_own_metric else options_under(run._record, objects["metric"])
    given = run.circuit(subtask).top_neurons(options.neurons, rank=rank) if options.neurons else options.circuit
    graph, chosen = run._record.graph, _choose_circuits(run, options.top, given, rank, subtask)
    if knockout:
        chosen[0].outputs()  # which refuses `logits` alone

    read_task = cache(partial(reload_task, run._record, objects))
    if fresh:
        read_task()  # a task that is gone is refused before the model is loaded
    scorer = reload_scorer(run._record, run._scores, objects, options.hardware, scoring)

    from edgewise.pipeline.redraw import pairs_to_evaluate  # it imports PyTorch

    circuits = [_kept(each, knockout, scorer) for each in chosen]
    rivals = [  # a curve's signed circuits have none
        [_kept(_random_like(each, rng, scorer), knockout, scorer) for _ in range(options.random)]
        for each in chosen[: len(PER_MILLE)]
    ]
    pairs, notices = pairs_to_evaluate(scorer, read_task, run._scores, subtask, fresh)
    metrics = _run_circuits(run, scorer, pairs, [*circuits, *chain(*rivals)], ProgressDisplay(options.progress))
    if not is_own_metric and run._record.arguments.has_direction and (is_curve or rank == "signed"):
        notices.append(signed_ranking_notice(run._record.arguments.metric, scoring.metric_name))
    notices += scorer.model.notices
    if not is_curve:
        evaluation = metrics.evaluation(fresh, [*circuit_notices(chosen[0], knockout), *notices])
        return Evaluated(_one_circuit(metrics, chosen[0], circuits[0], rivals[0], evaluation, knockout))
    results = [metrics.faithfulness(*each) for each in zip_longest(circuits, rivals)]
    curve = _curve(
        metrics.evaluation(fresh, notices), results, graph, subtask, list(scorer.engine.differences_from_mib())
    )
    if save:
        save_curve(run, curve, options)
    return Evaluated(curve.to_json())


def save_curve(run: Run, curve: Curve, options: EvaluateOptions) -> None:
    assert run.path is not None
    with locked(run.path) as folder:
        stored, ours = read_summary(folder), run._record
        if not isinstance(stored, RunSummary) or (stored.arguments, stored.model, stored.n) != (
            ours.arguments,
            ours.model,
            ours.n,
        ):
            raise EdgewiseError(f"{run.path} no longer holds the scores that were evaluated.")
        publish(with_later_command(with_curve(stored, curve), stored.commands, options), folder)


def _is_own_metric(run: Run, metric: Metric | None, save: bool) -> bool:
    """A folder knows a function only by its name, under which a curve of another function would pass for the run's."""
    if metric is None:
        return True
    name, remembered = options_under(run._record, metric).metric_name, run._python_objects.get("metric")
    if name != run._record.arguments.metric:
        return False
    is_another_function = callable(remembered) and metric != remembered
    if is_another_function and save:
        raise EdgewiseError(f"The run's own metric is another {name}. To save this one's curve, give it another name.")
    return not is_another_function


def _choose_circuits(run: Run, top: int | None, given: object, rank: str, subtask: str | None) -> list[Selection]:
    """One circuit; or for the curve, one of each size by absolute score, and then one of each size by signed score."""
    if top is not None and given is not None and (scores := unchosen_scores(given)) is not None:
        return [read_circuit(run._record.graph, scores.top(top, rank=rank))]
    if top is not None and given is not None:
        raise EdgewiseError("Give `top` or `circuit`, not both.")
    graph, soft = run._record.graph, run.circuit(subtask)
    if given is not None:
        return [read_circuit(graph, given, WithNeurons)]
    if top is not None:
        return [read_circuit(graph, soft.top(top, rank=rank))]
    rankings = "absolute", "signed" if soft._has_direction else "absolute"
    return [read_circuit(graph, soft.top(size, rank=by)) for by in rankings for size in _sizes(graph)]


def _kept(chosen: Selection, knockout: bool, scorer: "Scorer") -> Mask:
    """To knock out a node is to ablate every edge out of it, and not only those that stay within the circuit."""
    if isinstance(chosen, WithNeurons):
        return chosen.kept(_neuron_names(scorer), knockout)
    return ~chosen.outputs() if knockout else chosen.circuit()


def _random_like(chosen: Selection, rng: np.random.Generator, scorer: "Scorer") -> Selection:
    like = replace(
        chosen, edges=random_like(chosen.graph, int(chosen.edges.sum()), rng), nodes=chosen.random_nodes(rng)
    )
    return like.with_random_neurons(_neuron_names(scorer), rng) if isinstance(like, WithNeurons) else like


def _neuron_names(scorer: "Scorer") -> NeuronNames:
    from edgewise.models.decoder.neurons import neurons_of  # it imports PyTorch

    return neurons_of(scorer.model.network).names


def _sizes(graph: Graph) -> list[int]:
    return [graph.n_edges * share // 1000 for share in PER_MILLE]


def _run_circuits(
    run: Run, scorer: "Scorer", pairs: dict[str, list["Pair"]], circuits: Sequence[Mask], progress: ProgressDisplay
) -> "CircuitMetrics":
    from edgewise.pipeline.faithfulness import measure_circuits, store_for

    weights = probabilities([result.scores for result in run._scores.scored() if result.name in pairs])
    with progress.bar("Running circuits") as on_progress, store_for(scorer, run.path) as store:
        return measure_circuits(scorer, pairs, weights, circuits, on_progress, store, run._record.task.forced)


def _one_circuit(
    metrics: "CircuitMetrics",
    chosen: Selection,
    kept: Mask,
    rivals: Sequence[Mask],
    evaluation: Evaluation,
    knockout: bool,
) -> dict[str, Any]:
    """Where subtasks disagree, their figures come first, since the mean then hides the answer."""
    result = metrics.in_detail(kept, rivals)
    printed = result.to_json() | evaluation.to_json()
    edges = kept[: chosen.graph.n_edges]
    printed |= {"edges": int((~edges).sum()), "knockout": True} if knockout else {"edges": int(edges.sum())}
    if isinstance(chosen, WithNeurons):
        printed["neurons"] = len(chosen.neurons)
    if not (pair := metrics.disagreeing(kept)):
        return printed
    sentence = disagreement_finding(result, *pair, knockout)
    return {"by_subtask": printed["by_subtask"], "disagreement": sentence, "subtasks": printed["subtasks"]} | printed


def _curve(
    evaluation: Evaluation,
    results: Sequence[CircuitFaithfulness],
    graph: Graph,
    subtask: str | None,
    caveats: list[str],
) -> Curve:
    fractions, absolute, signed = (
        [share / 1000 for share in PER_MILLE],
        results[: len(PER_MILLE)],
        results[len(PER_MILLE) :],
    )
    points = [
        CurvePoint(fraction=fraction, asked=size, absolute=by_size, signed=by_help)
        for fraction, size, by_size, by_help in zip(fractions, _sizes(graph), absolute, signed, strict=True)
    ]
    # A faithfulness of None becomes NaN here, and an area of NaN becomes None again in the record.
    by_absolute, by_signed = (np.array([result.faithfulness for result in each], float) for each in (absolute, signed))
    cpr, cmd = float(np.trapezoid(by_signed, fractions)), float(np.trapezoid(np.abs(1 - by_absolute), fractions))
    return Curve(**dict(evaluation), cpr=cpr, cmd=cmd, differs_from_mib=caveats, subtask=subtask, curve=points)
