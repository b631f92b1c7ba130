"""What a run says of its neurons: the largest, and how far two subtasks use the same ones (stats/neurons.py)."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.circuits.neurons import NeuronNames
from edgewise.circuits.soft import mean_circuit
from edgewise.methods.neurons import every_neuron, neurons_knocked_out
from edgewise.pipeline.held_out import Halves, count_together, halve, scores_with_origins, shares_of
from edgewise.pipeline.knockouts import run_on_held_out
from edgewise.pipeline.plan import Plan
from edgewise.stats.estimates import Floats
from edgewise.stats.neurons import (
    SAME_MLPS,
    Distances,
    NeuronPair,
    NeuronScore,
    NeuronSummary,
    Usage,
    compare_usage,
    how_many,
    with_knockouts,
)
from edgewise.stats.similarity import top_k
from edgewise.stats.verdicts import pairs_to_test
from edgewise.store.scores import RunScores
from edgewise.workers.pool import StoredJobs
from edgewise.workers.scorer import Scorer

_LISTED = 20


def check_neurons(scorer: Scorer) -> None:
    """Before any work is done."""
    every_neuron(scorer.model.network)


def summarise_neurons(run: RunScores, plan: Plan, jobs: StoredJobs) -> NeuronSummary:
    names, blocks = run.neuron_names, {result.name: result.blocks.of_neurons() for result in run.scored()}
    assert names

    def largest(scores: Floats) -> list[NeuronScore]:
        return [NeuronScore(neuron=names.name(i), score=scores[i]) for i in top_k(scores, _LISTED).tolist()]

    pairs = _compare(run, names, plan) if plan.analysis and len(blocks) > 1 else []
    return NeuronSummary(
        count=len(names),
        top=largest(mean_circuit(list(blocks.values()), run.weights())),
        by_subtask={name: largest(own.mean()) for name, own in blocks.items()},
        compared=how_many(names),
        pairs=_tested(pairs, run, how_many(names), plan, jobs) if plan.knockouts else pairs,
    )


def _compare(run: RunScores, names: NeuronNames, plan: Plan) -> list[NeuronPair]:
    subtasks = scores_with_origins(run)
    blocks = [each.blocks.of_neurons() for each in subtasks]
    shares = [shares_of(each, plan.scoring) for each in blocks]
    usage = [Usage.of(*each, names, plan.scoring.seed) for each in zip(blocks, shares, strict=True)]
    numbers = sorted(pairs_to_test(shares))
    return [compare_usage((subtasks[a].name, subtasks[b].name), usage[a], usage[b]) for a, b in numbers]


def _tested(pairs: Sequence[NeuronPair], run: RunScores, k: int, plan: Plan, jobs: StoredJobs) -> list[NeuronPair]:
    """Each subtask's top `k` neurons are chosen on the blocks that choose its edges, and tested on the rest."""
    results = (replace(each, blocks=each.blocks.of_neurons()) for each in run.scored() if len(each.blocks.counts) > 1)
    halves: Mapping[str, Halves] = {result.name: halve(result, plan.scoring) for result in results}
    chosen = [pair.names for pair in pairs if pair.same_mlps >= SAME_MLPS and {*pair.names} <= halves.keys()]
    top = {name: np.flatnonzero(each.circuit(k)) for name, each in halves.items()}
    sets = defaultdict[Halves, dict[Hashable, Indices]](dict)
    for names in chosen:
        for name in names:
            sets[halves[name]] |= {halves[each]: top[each] for each in names}
    runs = run_on_held_out("Knocking out each subtask's top neurons", neurons_knocked_out, sets, jobs)

    def tested(pair: NeuronPair) -> NeuronPair:
        a, b = map(halves.__getitem__, pair.names)
        kept = [runs[a].unseen_by(b), runs[b].unseen_by(a)]
        examples = [each.examples() for each in kept]
        if joint := count_together([each.pairs for each in kept], [each.clusters for each in examples]):
            examples = [replace(each, clusters=own, is_joint=True) for each, own in zip(examples, joint, strict=True)]
        sides = (
            Distances(len({p.index for p in own.pairs}), held_out, own.outcome(x).distances, own.outcome(y).distances)
            for own, held_out, x, y in zip(kept, examples, (a, b), (b, a), strict=True)
        )
        return with_knockouts(pair, *sides)

    return [tested(pair) if pair.names in chosen else pair for pair in pairs]
