"""`run.describe(node)`: what one node does, from the run's stored descriptions or by patching it now."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

from edgewise.circuits.neurons import is_meant_as_neuron
from edgewise.engine.pairs import Pair
from edgewise.errors import EdgewiseError
from edgewise.findings.nodes import node_sentences
from edgewise.options.commands import DescribeOptions
from edgewise.pipeline.reloading import reload_scorer, reload_task
from edgewise.progress import ProgressDisplay
from edgewise.stats.descriptions import NodeDescription, Place
from edgewise.store.scores import RunScores
from edgewise.store.summaries import RunSummary
from edgewise.text import visible

if TYPE_CHECKING:
    import pandas as pd

    from edgewise.pipeline.examples import SubtaskExamples
    from edgewise.workers.scorer import Scorer

_EXAMPLES = 32


@dataclass(frozen=True, repr=False)
class Description:
    """What a node does. Printed, it is two or three sentences, and a notebook shows its tables too."""

    _record: NodeDescription

    @property
    def effect(self) -> float:
        """How far the answer's lead falls when the node is patched whole, in logits. It is above 0 if it helps."""
        return self._record.effect.value or 0.0

    @property
    def effects(self) -> "pd.DataFrame":
        """The exact effects, with their 95% intervals."""
        node = self._record
        rows = {
            "patched whole": node.effect,
            "as a share of the corruption's": node.share,
            f"patched at {node.places[0].name} alone" if node.places else "": node.effect_there,
        }
        figures = {name: each.to_json() for name, each in rows.items() if each}
        figures["patched for the output alone"] = {"value": node.direct}
        return _frame(list(figures.values()), ["value", "low", "high"], list(figures)).astype(float)

    @property
    def promotes(self) -> "pd.DataFrame":
        """Each token, the `change` in its logit, and the share of `examples` in which it is among the top few."""
        return _frame(self._record.promotes.tokens, ["token", "change", "examples"]).set_index("token")

    @property
    def suppresses(self) -> "pd.DataFrame":
        return _frame(self._record.suppresses.tokens, ["token", "change", "examples"]).set_index("token")

    @property
    def answers(self) -> "pd.DataFrame":
        """The share of examples in which the answer, or the wrong answer, is among those tokens."""
        both = self._record.promotes, self._record.suppresses
        rows = [[each.answer for each in both], [each.wrong_answer for each in both]]
        return _frame(rows, ["promoted", "suppressed"], ["answer", "wrong answer"])

    @property
    def places(self) -> "pd.DataFrame":
        """Where it acts: each place's estimated `share` of the effect, with a typical `token`."""
        return _places(self._record.places)

    @property
    def attention(self) -> "pd.DataFrame":
        """For a head, the `share` of its attention that each place gets, from the first of `places`."""
        return _places(self._record.attention)

    @property
    def attention_by_distance(self) -> "pd.DataFrame":
        """The same attention, by how many `tokens back` it goes."""
        return _frame(self._record.distances, ["tokens back", "share"]).set_index("tokens back")

    def __repr__(self) -> str:
        return visible(node_sentences(self._record))

    def _repr_html_(self) -> str:
        names = "effects", "promotes", "suppresses", "answers", "places", "attention", "attention_by_distance"
        tables = {name: table for name in names if len(table := getattr(self, name))}
        shown = "".join(f"<div><code>{name}</code>{table.to_html()}</div>" for name, table in tables.items())
        return f'<p>{escape(repr(self))}</p><div style="display: flex; flex-wrap: wrap; gap: 1.5em">{shown}</div>'


def _places(places: Sequence[Place]) -> "pd.DataFrame":
    return _frame([each[:3] for each in places], ["place", "share", "token"]).set_index("place")


def _frame(rows: Sequence[Any], columns: list[str], index: list[str] | None = None) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(list(rows), index, columns)


def describe(
    run: RunSummary, scores: RunScores, remembered: Mapping[str, Any], options: DescribeOptions
) -> Description:
    node, results, graph = options.node, scores.scored(options.subtask), run.graph
    if node not in graph.sources[graph.n_inputs :] and not (is_meant_as_neuron(node) and not run.model.classifier):
        fault = "Patching the input is the whole corruption" if node in graph.sources else f"{node!r} is no node here"
        first, last = graph.sources[graph.n_inputs], graph.sources[-1]
        raise EdgewiseError(f"{fault}. The nodes that can be described run from {first!r} to {last!r}.")
    subtask = options.subtask if len(scores.scored()) > 1 else None
    stored = (each for group in run.descriptions or () if group.subtask == subtask for each in group.nodes)
    if options.n is None and (found := next((each for each in stored if each.node == node), None)):
        return Description(found)

    scores.require_sound(options.subtask)
    objects = options.objects(remembered)
    scorer = reload_scorer(run, scores, objects, options.hardware)
    from edgewise.pipeline.descriptions import describe_on, pairs_of_means, pairs_to_describe

    pairs = pairs_to_describe(results, options.n or _EXAMPLES)
    drawn, means = _drawn_again(run, scores, objects, scorer, pairs), pairs_of_means(scores, results)
    with ProgressDisplay(options.progress).bar(f"Describing {node}") as on_progress:
        return Description(describe_on([node], pairs, drawn, means, scorer, on_progress)[0])


def _drawn_again(
    run: RunSummary, scores: RunScores, objects: Mapping[str, Any], scorer: "Scorer", pairs: Sequence[Pair]
) -> "list[SubtaskExamples]":
    """The pairs' examples, for their spans. There are none if the task is gone, or has changed since."""
    from edgewise.pipeline.examples import draw_examples

    drawn = []
    try:
        task = reload_task(run, objects)
        for subtask in task.subtasks:
            if own := [pair for pair in pairs if pair.subtask == subtask.name]:
                (result,), indices = scores.scored(subtask.name), [pair.index for pair in own]
                if subtask.size and max(indices) >= subtask.size:
                    return []
                drawn.append(draw_examples(scorer, task, subtask, indices))
                if not drawn[-1].gave(result.record.model_copy(update={"pairs": own, "responses": []})):
                    return []
    except EdgewiseError:
        return []
    return drawn if len(drawn) == len({pair.subtask for pair in pairs}) else []
