"""The knockouts of `stability`, between groups of examples. Rows keep only a sketch, so some are scored again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import Mask
from edgewise.engine.pairs import Pair, pairs_digest
from edgewise.methods.knockouts import knocked_out
from edgewise.progress import ProgressCallback
from edgewise.runs.folder import Unit
from edgewise.runs.scorer import Scorer
from edgewise.runs.scores import SubtaskRecord
from edgewise.runs.stored_jobs import StoredJobs
from edgewise.stats.clusters import Sample, Separation, separation
from edgewise.stats.own_edges import Shares, pairs_to_test
from edgewise.stats.verdicts import judge_pairs
from edgewise.studies.discovery.options import DiscoveryOptions
from edgewise.studies.discovery.rows import group_name
from edgewise.studies.discovery.scoring import SUBTASK
from edgewise.studies.stages.held_out import Halves, run_on_held_out
from edgewise.studies.stages.knockouts import knock_out_pairs, shares_of
from edgewise.studies.stages.pieces import score_pairs

_CHOOSING, _HELD_OUT, _BLOCKS = 16, 32, 5


@dataclass(frozen=True, eq=False)
class GroupKnockouts:
    """Arrays go by the examples that were scored. Groups are numbered from 1, and 0 marks an example in none."""

    pairs: Sequence[Pair]
    sample: Sample
    options: DiscoveryOptions
    jobs: StoredJobs
    has_baseline: bool
    """Whether corrupted prompts may be in both halves, as they are if they are all blank."""
    forced: bool

    def separations(self, groups: Indices) -> list[Separation]:
        halves = self.halves(groups)
        numbers = pairs_to_test([each.shares for each in halves])
        tests = knock_out_pairs([(halves[a], halves[b]) for a, b in numbers], self.jobs, self.forced)
        judged = zip(numbers, tests, judge_pairs(tests, self.options.margin), strict=True)
        return [
            separation(self.sample, groups, (a + 1, b + 1), test, verdict == "different", self.options.alpha)
            for (a, b), test, verdict in judged
        ]

    def halves(self, groups: Indices) -> list[Halves]:
        members, held_out = [groups == number for number in range(1, groups.max() + 1)], self.sample.held_out
        choosing = [self._some(each & ~held_out, _CHOOSING) for each in members]
        names = [self.jobs.unit_name("shares", pairs_digest(own)) for own in choosing]
        jobs = {name: partial(_score, own) for name, own in zip(names, choosing, strict=True)}
        units = self.jobs.run("Scoring each group's edges", jobs)
        return [
            Halves(
                group_name(number),
                Shares(**units[name].tensors),
                own,
                self._some(each & held_out, _HELD_OUT),
                self.has_baseline,
            )
            for number, (name, own, each) in enumerate(zip(names, choosing, members, strict=True), 1)
        ]

    def needs_first(self, members: Mask, pair: Separation) -> np.ndarray:
        """For each of `members`: how much further the first group's edges move it than the second's do."""
        assert pair.knockouts
        graph, pairs = self.jobs.workers.model.graph, [self.pairs[i] for i in np.flatnonzero(members)]
        everyone = Halves(SUBTASK, Shares(np.zeros(0), np.zeros(0)), [], pairs, self.has_baseline)
        sets = {everyone: {i: graph.edge_numbers(side.edges) for i, side in enumerate(pair.knockouts.sides)}}
        runs = run_on_held_out("Placing each example by the edges that it needs", knocked_out, sets, self.jobs)
        return runs[everyone].outcome(0).distances - runs[everyone].outcome(1).distances

    def _some(self, members: Mask, most: int) -> list[Pair]:
        """The units' numbers are in no order, so their first few are a random sample."""
        chosen = sorted(np.flatnonzero(members).tolist(), key=lambda i: (self.sample.units[i], self.pairs[i].clean))
        units = np.unique(self.sample.units[chosen[:most]], return_inverse=True)[1].tolist()
        return [replace(self.pairs[chosen[index]], index=index, unit=unit) for index, unit in enumerate(units)]


def _score(pairs: list[Pair], scorer: Scorer, on_progress: ProgressCallback) -> Unit:
    blocks = score_pairs(scorer, SubtaskRecord(name=SUBTASK, pairs=pairs), _BLOCKS, on_progress).blocks
    return Unit(vars(shares_of(blocks.scores, scorer.options)), {})
