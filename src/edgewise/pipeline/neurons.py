"""What a run says of its neurons: the largest, and how far two subtasks use the same ones (stats/neurons.py).

Top neurons are chosen on the blocks that choose edges, and knocked out on a few of the other examples. That is done for
one pair of subtasks, or else for the whole task, so that it takes only a small share of the run's time.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import compress, islice

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import top_edges
from edgewise.circuits.neurons import NeuronNames
from edgewise.circuits.soft import mean_circuit
from edgewise.engine.batches import in_turns
from edgewise.engine.pairs import Pair
from edgewise.methods.neurons import neurons_knocked_out
from edgewise.models.decoder.neurons import every_neuron
from edgewise.pipeline.held_out import (
    Halves,
    count_once,
    count_together,
    halve,
    scores_with_origins,
    shares_of,
)
from edgewise.pipeline.knockouts import HeldOutRuns, run_on_held_out
from edgewise.pipeline.plan import Plan
from edgewise.stats.estimates import Estimate, Floats
from edgewise.stats.neurons import (
    SAME_MLPS,
    NeuronKnockout,
    NeuronPair,
    NeuronScore,
    NeuronSummary,
    Usage,
    compare_usage,
    how_many,
)
from edgewise.stats.similarity import top_k
from edgewise.stats.verdicts import HeldOut, pairs_to_test, total
from edgewise.store.scores import RunScores
from edgewise.workers.pool import StoredJobs
from edgewise.workers.scorer import Scorer

_LISTED = 20
_SHARE_TESTED, _FEWEST_FOR_TASK, _FEWEST_FOR_PAIR = 1 / 16, 4, 8
"""Each damage is measured on this share of the scored examples, or on so many. A pair's verdict needs more."""


def check_neurons(scorer: Scorer) -> int:
    """Before any work is done. It gives their number."""
    return len(every_neuron(scorer.model.network))


def summarise_neurons(run: RunScores, plan: Plan, jobs: StoredJobs) -> NeuronSummary:
    names, blocks = run.neuron_names, {result.name: result.blocks.of_neurons() for result in run.scored()}
    assert names

    def largest(scores: Floats) -> list[NeuronScore]:
        return [NeuronScore(neuron=names.name(i), score=scores[i]) for i in top_k(scores, _LISTED).tolist()]

    pairs = _compare(run, names, plan) if plan.analysis and len(blocks) > 1 else []
    knockouts, dissociation = list[NeuronKnockout](), None
    if plan.knockouts or not plan.analysis:
        knockouts, dissociation = _knock_out(run, pairs, how_many(names), plan, jobs)
    return NeuronSummary(
        count=len(names),
        top=largest(mean_circuit(list(blocks.values()), run.weights())),
        by_subtask={name: largest(own.mean()) for name, own in blocks.items()},
        compared=how_many(names),
        pairs=pairs,
        knockouts=knockouts,
        dissociation=dissociation,
    )


def _compare(run: RunScores, names: NeuronNames, plan: Plan) -> list[NeuronPair]:
    subtasks = scores_with_origins(run)
    blocks = [each.blocks.of_neurons() for each in subtasks]
    shares = [shares_of(each, plan.scoring) for each in blocks]
    usage = [Usage.of(*each, names, plan.scoring.seed) for each in zip(blocks, shares, strict=True)]
    numbers = sorted(pairs_to_test(shares))
    return [compare_usage((subtasks[a].name, subtasks[b].name), usage[a], usage[b]) for a, b in numbers]


def _knock_out(
    run: RunScores, pairs: Sequence[NeuronPair], k: int, plan: Plan, jobs: StoredJobs
) -> tuple[list[NeuronKnockout], Estimate | None]:
    results = [replace(each, blocks=each.blocks.of_neurons()) for each in run.scored()]
    halves = {result.name: halve(result, plan.scoring) for result in results if len(result.blocks.counts) > 1}
    affordable = int(_SHARE_TESTED * sum(result.blocks.n for result in results))
    if same := [pair.names for pair in pairs if pair.same_mlps >= SAME_MLPS and {*pair.names} <= halves.keys()]:
        top = {name: np.flatnonzero(each.circuit(k)) for name, each in halves.items()}
        # The held-out examples have no part in this choice, so the pair's test needs no correction for it.
        a, b = min(same, key=lambda names: np.isin(top[names[0]], top[names[1]]).sum())
        both, n = [halves[a], halves[b]], max(affordable, _FEWEST_FOR_PAIR)
        return _of_pair(_run(dict(zip(both, _unseen(both, n), strict=True)), {a: top[a], b: top[b]}, jobs))
    if not halves:
        return [], None
    weights = dict(zip((result.name for result in results), run.weights(), strict=True))
    shares = np.sum([weights[name] * each.shares.mean for name, each in halves.items()], 0)
    n = max(affordable, _FEWEST_FOR_TASK)
    evenly = list(islice(in_turns(_unseen([*halves.values()], n)), n))
    tested = {each: [pair for pair in evenly if pair.subtask == name] for name, each in halves.items()}
    return _of_task(_run(tested, {None: np.flatnonzero(top_edges(shares, k))}, jobs)), None


def _unseen(subtasks: Sequence[Halves], most: int) -> list[list[Pair]]:
    """For each subtask, independent pairs that have no prompt on which any of these subtasks chose."""
    found = [dict[int, Pair]() for _ in subtasks]
    for subtask, by_cluster in zip(subtasks, found, strict=True):
        for pair in compress(subtask.held_out, subtask.are_unseen(subtask.held_out, *subtasks)):
            by_cluster.setdefault(pair.cluster, pair)
    return [[*by_cluster.values()][:most] for by_cluster in found]


def _run(
    tested: Mapping[Halves, Sequence[Pair]], sets: Mapping[Hashable, Indices], jobs: StoredJobs
) -> list[HeldOutRuns]:
    def only(subtask: Halves, pairs: Sequence[Pair]) -> Halves:
        """The rest still count in the mean that ablates a neuron."""
        own = set(pairs)
        rest = [pair for pair in subtask.held_out if pair not in own]
        return replace(subtask, choosing=[*subtask.choosing, *rest], held_out=pairs)

    work = {only(subtask, pairs): sets for subtask, pairs in tested.items()}
    return [*run_on_held_out("Knocking out the top neurons", neurons_knocked_out, work, jobs).values()]


def _of_task(runs: Sequence[HeldOutRuns]) -> list[NeuronKnockout]:
    pairs = [pair for each in runs for pair in each.pairs]
    corrupted, distances = (np.hstack([each.outcome(key).distances for each in runs]) for key in ("corrupted", None))
    examples = HeldOut(corrupted, count_once(pairs, min(each.subtask.linking for each in runs)))
    return [NeuronKnockout(of=None, on=None, n=len(pairs), damage=total(examples.share_of_corruption(distances)))]


def _of_pair(runs: Sequence[HeldOutRuns]) -> tuple[list[NeuronKnockout], Estimate]:
    examples, names = [each.examples() for each in runs], [each.subtask.name for each in runs]
    if joint := count_together([each.pairs for each in runs], [each.clusters for each in examples]):
        examples = [replace(each, clusters=own, is_joint=True) for each, own in zip(examples, joint, strict=True)]
    knockouts, halves_of_d = [], []
    for run, held_out, (on, other) in zip(runs, examples, (names, names[::-1]), strict=True):
        distances = {of: run.outcome(of).distances for of in (on, other)}
        for of, own in distances.items():
            damage = total(held_out.share_of_corruption(own))
            knockouts.append(NeuronKnockout(of=of, on=on, n=len(run.pairs), damage=damage))
        halves_of_d.append(held_out.share_of_corruption((distances[on] - distances[other]) / 2))
    return knockouts, total(*halves_of_d)
