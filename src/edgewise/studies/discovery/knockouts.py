"""The knockouts of `stability`, between groups of examples. Rows keep only a sketch, so some are scored again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import Mask
from edgewise.engine.pairs import Pair, with_partner
from edgewise.methods.interventions import knocked_out
from edgewise.models.classifiers.classifier import Classifier
from edgewise.options.commands import DiscoveryOptions
from edgewise.pipeline.knockouts import EdgeSets, Halves, knock_out_pairs, run_on_held_out, shares_of
from edgewise.pipeline.score import score_pairs
from edgewise.progress import ProgressCallback
from edgewise.stats.accuracy import only_forced_shows_skill, share_true
from edgewise.stats.estimates import Floats
from edgewise.stats.groups import Sample, Separation, separation
from edgewise.stats.verdicts import Shares, judge_pairs, pairs_to_test
from edgewise.store.folder import Piece
from edgewise.store.scores import SubtaskRecord
from edgewise.store.store import Work
from edgewise.studies.discovery.rows import group_name
from edgewise.studies.discovery.scoring import SUBTASK, ScoredRow
from edgewise.workers.model_workers import StoredJobs
from edgewise.workers.scorer import Scorer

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
    are_blanked: bool
    forced: bool
    outcomes: Sequence[ScoredRow]

    def separations(self, groups: Indices) -> list[Separation]:
        halves = self.halves(groups)
        numbers = sorted(pairs_to_test([each.shares for each in halves]))
        tests = knock_out_pairs(
            [(halves[a], halves[b]) for a, b in numbers], self.options.margin, self.jobs, self.forced
        )
        judged = zip(numbers, tests, judge_pairs(tests, self.options.margin), strict=True)
        return [
            separation(self.sample, groups, (a + 1, b + 1), test, verdict == "different", self.options.alpha)
            for (a, b), test, verdict in judged
        ]

    def halves(self, groups: Indices) -> list[Halves]:
        members, held_out = [groups == number for number in range(1, groups.max() + 1)], self.sample.held_out
        choosing = [self._some(each & ~held_out, _CHOOSING) for each in members]
        pieces = self.jobs.map(
            "Scoring each group's edges", "shares", [Work(own, partial(_score, own)) for own in choosing]
        )
        return [
            Halves(
                group_name(number),
                Shares(**piece.tensors),
                own,
                self._some(each & held_out, _HELD_OUT),
                self.has_baseline,
                self._needs_forcing(each),
            )
            for number, (piece, own, each) in enumerate(zip(pieces, choosing, members, strict=True), 1)
        ]

    def needs_first(self, groups: Indices, pair: Separation) -> Floats:
        """For each example of two groups: how much further the first group's edges move it than the second's do."""
        assert pair.knockouts
        first, second = (np.flatnonzero(groups == number).tolist() for number in pair.groups)
        pairs = [*self._paired([self.pairs[i] for i in first]), *self._paired([self.pairs[i] for i in second])]
        everyone = Halves(SUBTASK, Shares(np.zeros(0), np.zeros(0)), [], pairs, self.has_baseline)
        edges = (self.jobs.workers.model.graph.edge_numbers(side.edges) for side in pair.knockouts.sides)
        sets: EdgeSets = {everyone: dict(enumerate(edges))}
        runs = run_on_held_out("Placing each example by the edges that it needs", knocked_out, sets, self.jobs)[
            everyone
        ]
        return (runs.outcome(0).distances - runs.outcome(1).distances)[np.argsort([*first, *second])]

    def _needs_forcing(self, members: Mask) -> bool:
        rows = [self.outcomes[i] for i in np.flatnonzero(members).tolist()]
        return only_forced_shows_skill(share_true(r.correct for r in rows), share_true(r.prefers_answer for r in rows))

    def _some(self, members: Mask, most: int) -> list[Pair]:
        """The units' numbers are in no order, so their first few are a random sample."""
        chosen = sorted(np.flatnonzero(members).tolist(), key=lambda i: (self.sample.clusters[i], self.pairs[i].clean))
        units = np.unique(self.sample.clusters[chosen[:most]], return_inverse=True)[1].tolist()
        return self._paired([replace(self.pairs[chosen[i]], index=i, unit=unit) for i, unit in enumerate(units)])

    def _paired(self, pairs: list[Pair]) -> list[Pair]:
        return self.jobs.workers.call(_with_partners, pairs) if self.are_blanked else pairs


def _with_partners(scorer: Scorer, pairs: list[Pair]) -> list[Pair]:
    """The examples of a group, each set against the one nearest in length that has another answer, if there is one.

    An edge from a blank prompt carries no rival answer, so knocking out a few tells not even unrelated tasks apart.
    Partners are mutual where they can be, so that they link the examples only in twos.
    """
    if isinstance(scorer.model, Classifier):
        return pairs
    lengths, partners = np.array([pair.prompt_length for pair in pairs]), dict[int, int]()
    answers, is_taken = np.unique([repr(pair.answer) for pair in pairs], return_inverse=True)[1], np.zeros(len(pairs))
    for i in np.argsort(lengths, kind="stable").tolist():
        if i not in partners and len(others := np.flatnonzero(answers != answers[i])):
            partners[i] = j = int(others[np.lexsort([np.abs(lengths[others] - lengths[i]), is_taken[others]])[0]])
            partners.setdefault(j, i)
            is_taken[[i, j]] = 1
    return [with_partner(pair, pairs[partners[i]]) if partners else pair for i, pair in enumerate(pairs)]


def _score(pairs: list[Pair], scorer: Scorer, on_progress: ProgressCallback) -> Piece:
    blocks = score_pairs(scorer, SubtaskRecord(name=SUBTASK, pairs=pairs), _BLOCKS, on_progress).blocks
    return Piece(vars(shares_of(blocks.scores, scorer.options)), {})
