"""The tables of a run with `--neurons`."""

from collections.abc import Iterator, Sequence

from edgewise.report.circuit import subtask_picker
from edgewise.report.figures import Table, format_interval, format_number
from edgewise.stats.estimates import Estimate
from edgewise.stats.neurons import SAME_MLPS, NeuronPair, NeuronSummary
from edgewise.store.summaries import RunSummary


def neuron_tables(run: RunSummary) -> Iterator[Table]:
    if run.neurons:
        yield top_neurons_table(run, run.neurons, len(run.neurons.top))
        yield pairs_table(run.neurons)


def top_neurons_table(run: RunSummary, neurons: NeuronSummary, most: int) -> Table:
    circuits = [neurons.top, *neurons.by_subtask.values()]

    def rows_at(circuit: int) -> list[list[str]]:
        return [[each.neuron, format_number(each.score, ".4g")] for each in circuits[circuit][:most]]

    caption = (
        f"The largest of {neurons.count:,}. m10.n5 is input 5 of the last projection of the MLP m10, or in a mixture, "
        "its expert 5. A neuron is scored as an edge is, by ablating it at every token."
    )
    return Table("Top neurons", caption, ["neuron", "score"], rows_at(0), subtask_picker(run), rows_at)


def pairs_table(neurons: NeuronSummary) -> Table:
    caption = (
        "Same MLPs is how much of their scores two subtasks have in the same MLPs. Overlap is the share of their top "
        f"{neurons.compared} neurons that they have in common, and the ceiling is that between two halves of one "
        f"subtask's examples. Where same MLPs is {SAME_MLPS} or more, each one's top neurons are knocked out on other "
        "examples of both. A damage of 1 moves the prediction as far as corrupting the prompt does. D is 0 if either "
        "set does the same damage."
    )
    damages = ["A's on A", "A's on B", "B's on B", "B's on A"]
    columns = ["A", "B", "same MLPs", "overlap", "ceiling", *damages, "D"]
    return Table("Neurons that subtasks share", caption, columns, list(map(_pair_row, neurons.pairs)))


def _pair_row(pair: NeuronPair) -> Sequence[str]:
    damages: list[float | None] = [None] * 4
    if pair.damage:
        a, b = pair.damage
        damages = [a.own.value, b.other.value, b.own.value, a.other.value]
    figures = map(format_number, [pair.same_mlps, pair.overlap, pair.ceiling, *damages])
    return [*pair.names, *figures, format_interval(pair.dissociation or Estimate())]
