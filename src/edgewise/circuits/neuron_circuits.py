"""Circuits that name neurons. As a mask, such a circuit has every edge and then every neuron, true where it is kept."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from edgewise.circuits.graph import Graph
from edgewise.circuits.hard import Mask, Selection
from edgewise.circuits.neurons import NeuronNames, is_meant_as_neuron


@dataclass(frozen=True, eq=False)
class WithNeurons(Selection):
    neurons: tuple[str, ...] = ()

    @staticmethod
    def named(graph: Graph, names: Iterable[object]) -> Selection:
        """In the graph of an MLP or a CNN, neurons are nodes."""
        listed = list(names)
        neurons = [x for x in listed if isinstance(x, str) and is_meant_as_neuron(x.lower()) and not graph.layers]
        own = set(neurons)
        others = Selection.named(graph, [x for x in listed if not (isinstance(x, str) and x in own)])
        return WithNeurons(**vars(others), neurons=tuple(dict.fromkeys(map(str.lower, neurons)))) if own else others

    @property
    def has_only_neurons(self) -> bool:
        return not (self.nodes.any() or self.edges.any())

    def kept(self, names: NeuronNames, knockout: bool) -> Mask:
        """In a circuit, an MLP keeps only the neurons that are named, unless it is named too.

        Neurons by themselves cannot bring anything from other tokens, so they are run with all that is not an MLP.
        """
        named = np.bincount(names.numbers(self.neurons), minlength=len(names)) > 0
        if knockout:
            return ~np.append(self.outputs(), named)
        nodes, kept = self.nodes.copy(), np.ones(len(names), bool)
        if self.has_only_neurons:
            nodes = np.array([not name.startswith("m") for name in self.graph.nodes])
        for mlp, span in names.spans.items():
            if named[span].any() and not nodes[node := self.graph.nodes.index(mlp)]:
                nodes[node], kept[span] = True, named[span]
        return np.append(replace(self, nodes=nodes).circuit(), kept)

    def with_random_neurons(self, names: NeuronNames, rng: np.random.Generator) -> "WithNeurons":
        """As many in each MLP."""
        named = np.bincount(names.numbers(self.neurons), minlength=len(names))
        shuffled = np.concatenate([rng.permutation(named[span]) for span in names.spans.values()])
        return replace(self, neurons=tuple(map(names.name, np.flatnonzero(shuffled).tolist())))
