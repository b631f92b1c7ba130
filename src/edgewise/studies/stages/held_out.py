"""Running the model with sets of edges knocked out or left alone, on examples that did not choose them."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import top_edges
from edgewise.engine.batches import chunks
from edgewise.engine.pairs import UNKNOWN_CLASS, Pair, pairs_digest
from edgewise.methods.experiment import Experiment
from edgewise.methods.knockouts import Intervention, intervene
from edgewise.progress import ProgressCallback
from edgewise.runs.folder import Unit
from edgewise.runs.pieces import tokens_per_piece
from edgewise.runs.scorer import Scorer
from edgewise.runs.stored_jobs import StoredJobs
from edgewise.stats.dissociation import HeldOut, Outcome
from edgewise.stats.own_edges import Shares
from edgewise.stats.subtasks import Floats
from edgewise.tasks.independence import connected_groups


@dataclass(frozen=True, eq=False)
class Halves:
    """A subtask's pairs, and the scores of those that choose edges."""

    name: str
    shares: Shares
    choosing: Sequence[Pair]
    held_out: Sequence[Pair]
    has_baseline: bool
    """Whether the corrupted prompt is the same for all by design, so that it does not link two examples."""

    @cached_property
    def chosen_on(self) -> set[Hashable]:
        return {prompt for pair in self.choosing for prompt in self.prompts_of(pair)}

    def prompts_of(self, pair: Pair) -> list[Hashable]:
        clean, corrupted = pair.prompt_tokens
        return [clean, *([] if self.has_baseline else [corrupted]), *(pair.prompts or ())]

    def circuit(self, size: int) -> Indices:
        return np.flatnonzero(top_edges(self.shares.mean, size))


EdgeSets = Mapping[Halves, Mapping[Hashable, Indices]]
"""For each subtask, the sets of edges to try on its held-out pairs, each under some key."""


class HeldOutRuns(NamedTuple):
    """What some runs gave on a subtask's held-out pairs."""

    subtask: Halves
    pairs: Sequence[Pair]
    values: Mapping[Hashable, Floats]
    """By a set's key, or "clean" or "corrupted": the distances and the grades, as [2, pair]."""

    def unseen_by(self, other: Halves) -> "HeldOutRuns":
        """Without the pairs that have a prompt on which either subtask's edges were chosen."""
        seen, prompts = self.subtask.chosen_on | other.chosen_on, map(self.subtask.prompts_of, self.pairs)
        kept = [i for i, own in enumerate(prompts) if seen.isdisjoint(own)]
        values = {key: each[:, kept] for key, each in self.values.items()}
        return HeldOutRuns(self.subtask, [self.pairs[i] for i in kept], values)

    def examples(self) -> HeldOut:
        """Rows of a list that share a prompt count once. A function's draws are independent even if they repeat."""
        keys = ([p.cluster, *(() if p.unit is None else self.subtask.prompts_of(p))] for p in self.pairs)
        return HeldOut(self.values["corrupted"][0], np.array(connected_groups(keys), np.int64))

    def outcome(self, key: Hashable) -> Outcome:
        return Outcome(*self.values[key])


def run_on_held_out(
    description: str, intervention: Intervention, sets: EdgeSets, jobs: StoredJobs, forced: bool = False
) -> dict[Halves, HeldOutRuns]:
    """A piece of work is all of a subtask's sets, on some of its pairs."""
    pieces, costs, names = {}, {}, defaultdict[Halves, list[str]](list)
    for subtask, by_key in sets.items():
        edges = list(by_key.values())
        mean_of = [*subtask.choosing, *subtask.held_out] if jobs.options.ablation == "mean" else []
        about = [[sha256(each.tobytes()).hexdigest() for each in edges], forced, pairs_digest(mean_of)]
        cost = partial(_cost, len(edges) + 2)
        for some in chunks(subtask.held_out, cost, tokens_per_piece(jobs.workers.model, 0)):
            name = jobs.unit_name(intervention.__name__.replace("_", "-"), about, pairs_digest(some))
            pieces[name] = partial(_run_piece, subtask.name, some, mean_of, intervention, edges, forced)
            costs[name] = sum(map(cost, some))
            names[subtask].append(name)
    units, runs = jobs.run(description, pieces, costs), {}
    for subtask, by_key in sets.items():
        parts = [np.zeros((len(by_key) + 2, 2, 0)), *(units[name].tensors["values"] for name in names[subtask])]
        values = dict(zip(("clean", "corrupted", *by_key), np.concatenate(parts, -1), strict=True))
        runs[subtask] = HeldOutRuns(subtask, subtask.held_out, values)
    return runs


def _cost(n_runs: int, pair: Pair) -> float:
    return pair.start + n_runs * (len(pair.clean) - pair.start)


def _run_piece(
    subtask: str,
    pairs: Sequence[Pair],
    mean_of: Sequence[Pair],
    intervention: Intervention,
    sets: Sequence[Indices],
    forced: bool,
    scorer: Scorer,
    on_progress: ProgressCallback,
) -> Unit:
    def run(experiment: Experiment, on_progress: ProgressCallback) -> Floats:
        return intervene(experiment, intervention, sets, forced, on_progress).numpy()

    mean = scorer.measure(subtask, mean_of, lambda experiment, _: experiment.constant) if mean_of else None
    values = scorer.measure(subtask, pairs, run, on_progress, mean)
    # Such a pair goes on with the model's own text, or has a label that is none of the classes, so nothing is right.
    has_no_answer = scorer.options.metric == "joint-kl" or scorer.options.is_own_response
    values[:, 1, [has_no_answer or UNKNOWN_CLASS in pair.answer for pair in pairs]] = np.nan
    return Unit({"values": values}, {})
