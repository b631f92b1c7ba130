"""The tables of a run with `--neurons`."""

from collections.abc import Iterator

from edgewise.report.circuit import subtask_picker
from edgewise.report.figures import Table, format_interval, format_number
from edgewise.stats.neurons import NeuronSummary
from edgewise.store.summaries import RunSummary


def neuron_tables(run: RunSummary) -> Iterator[Table]:
    if run.neurons:
        yield top_neurons_table(run, run.neurons, len(run.neurons.top))
        yield pairs_table(run.neurons)
        yield knockouts_table(run.neurons)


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
        "subtask's examples."
    )
    rows = [[*x.names, *map(format_number, [x.same_mlps, x.overlap, x.ceiling])] for x in neurons.pairs]
    return Table("Neurons that subtasks share", caption, ["A", "B", "same MLPs", "overlap", "ceiling"], rows)


def knockouts_table(neurons: NeuronSummary) -> Table:
    caption = (
        f"The top {neurons.compared} neurons of half of the examples, ablated together on others. A damage of 1 moves "
        "the prediction as far as corrupting the prompt does."
    )
    if neurons.dissociation:
        caption += (
            " Of the subtasks that use the same MLPs, these two share the fewest neurons. Their dissociation is "
            f"{format_interval(neurons.dissociation)}, and would be 0 if either set did the same damage."
        )
    rows = [
        [x.of or "the task", x.on or "the task", format_number(x.n, ",d"), format_interval(x.damage)]
        for x in neurons.knockouts
    ]
    return Table("Top neurons knocked out", caption, ["neurons of", "knocked out on", "n", "damage"], rows)
