"""The one sentence on whether subtasks that use the same MLPs also use the same neurons."""

from collections.abc import Iterator

from edgewise.options.groups import DEFAULT
from edgewise.stats.neurons import NeuronSummary, clearest


def neuron_findings(neurons: NeuronSummary) -> Iterator[str]:
    if not (found := clearest(neurons.pairs, DEFAULT.margin)):
        return
    pair, differ = found
    assert pair.damage
    (a, b), (on_a, on_b), k = pair.names, pair.damage, neurons.compared
    shared = ""
    if pair.overlap is not None and pair.ceiling is not None:
        shared = (
            f": they share {pair.overlap:.0%} of their top {k}, where two samples of one subtask share "
            f"{pair.ceiling:.0%}"
        )
    yield (
        f"The subtasks {a} and {b} use the same MLPs, {'but different' if differ else 'and the same'} neurons{shared}. "
        f"Knocking out those of {a} does a damage of {on_a.own.value:.2f} to it and {on_b.other.value:.2f} to {b}, "
        f"and those of {b} do {on_b.own.value:.2f} to it and {on_a.other.value:.2f} to {a}."
    )
