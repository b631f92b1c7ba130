"""What the top neurons carry, and whether subtasks that use the same MLPs also use the same neurons."""

from collections.abc import Iterator

from edgewise.options.groups import AnalysisOptions
from edgewise.stats.neurons import NeuronPair, NeuronSummary, judge_neurons, least_shared
from edgewise.text import and_list, counted

_WHICH = {"different": ", but different neurons:", "alike": ", and the same neurons:"}
_LITTLE_DAMAGE = 0.1


def neuron_findings(neurons: NeuronSummary, analysis: AnalysisOptions | None) -> Iterator[str]:
    for knockout in neurons.knockouts:
        if knockout.of is None and knockout.damage.value is not None:
            yield (
                f"Knocking out the top {neurons.compared} of {neurons.count:,} neurons moves the prediction "
                f"{knockout.damage.value:.0%} as far as corrupting the prompt does, on "
                f"{counted(knockout.n, 'held-out example')}."
            )
    if analysis and (pair := least_shared(neurons)):
        yield " ".join(_of_pair(neurons, pair, analysis.margin))


def _of_pair(neurons: NeuronSummary, pair: NeuronPair, margin: float) -> Iterator[str]:
    (a, b), verdict = pair.names, judge_neurons(neurons, pair, margin)
    overlap, ceiling = pair.overlap or 0, pair.ceiling or 0
    yield f"The subtasks {a} and {b} use the same MLPs{_WHICH.get(verdict, ', and')} they share {overlap:.0%} of their"
    yield f"top {counted(neurons.compared, 'neuron')}, where two samples of one subtask share {ceiling:.0%}."
    if verdict != "untested":
        on_a, on_b, of_b_on_b, of_b_on_a = (neurons.damage(*each).value for each in ((a, a), (a, b), (b, b), (b, a)))
        yield f"Knocking out those of {a} does a damage of {on_a:.2f} to it and {on_b:.2f} to {b}, and those of {b} do"
        yield f"{of_b_on_b:.2f} to it and {of_b_on_a:.2f} to {a}."
    if verdict == "too noisy":
        idle = [name for name in pair.names if (neurons.damage(name, name).high or 0) < _LITTLE_DAMAGE]
        unsettled = "That does not settle whether they differ."
        yield f"So {and_list(idle)} can do without those neurons." if idle else unsettled
