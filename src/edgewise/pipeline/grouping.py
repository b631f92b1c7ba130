"""From scored rows to groups, and to what is said of each. The rules are in stats/groups.py.

1. The rows' sketches propose groups.
2. The knockouts of `stability` test them. Rows keep only a sketch, so some of each group are scored again.
3. Each group's circuit is made on examples that found the groups, and is run on the held-out examples of every group.
4. Each group is described, and is set against the other ways of telling the rows apart.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from edgewise.circuits.graph import Graph, Indices
from edgewise.circuits.hard import Mask, prune, top_edges
from edgewise.circuits.soft import ExampleScores
from edgewise.engine.pairs import UNKNOWN_CLASS, Pair, with_partner
from edgewise.findings.discover import RowCounts
from edgewise.methods.interventions import knocked_out
from edgewise.models.classifiers.readers import thumbnail
from edgewise.options.commands import DiscoveryOptions
from edgewise.pipeline.distinct_rows import DistinctRows, group_name
from edgewise.pipeline.examples import SubtaskExamples
from edgewise.pipeline.faithfulness import measure_circuits, transfer
from edgewise.pipeline.held_out import NO_SHARES, Halves, shares_of
from edgewise.pipeline.knockouts import EdgeSets, knock_out_pairs, run_on_held_out
from edgewise.pipeline.plan import ALL_ROWS, Plan
from edgewise.pipeline.score import score
from edgewise.progress import ProgressCallback
from edgewise.stats.accuracy import only_forced_shows_skill, share_true
from edgewise.stats.estimates import Floats
from edgewise.stats.groups import (
    Explanation,
    Sample,
    Separation,
    Vectors,
    cut_in_two,
    explanation,
    find_groups,
    hold_out,
    largest_first,
    map_of,
    marking_nodes,
    placed_by_knockouts,
    separation,
    text_parts,
    typical_examples,
)
from edgewise.stats.verdicts import Shares, judge_pairs, pairs_to_test
from edgewise.store.folder import Piece
from edgewise.store.scores import SubtaskResult
from edgewise.store.store import Work
from edgewise.store.summaries import ExampleMap, Group, GroupTransfer, MapPoint
from edgewise.workers.pool import StoredJobs
from edgewise.workers.scorer import Scorer

_CHOOSING, _HELD_OUT, _TRANSFERRED, _BLOCKS = 16, 32, 16, 5
_ENOUGH = 0.8
"""The faithfulness at which a circuit is large enough."""
_SIZES = (0.003, 0.01, 0.03, 0.1, 0.3)
"""Those that are tried, as shares of all edges."""
_MOST_POINTS, _MOST_COLOURS, _MOST_COLOURINGS, _SHOWN_CHARACTERS = 3000, 20, 8, 240


class ScoredRow(NamedTuple):
    """A distinct row that gave a pair."""

    place: int
    """Its number among the distinct rows."""
    pair: Pair
    answer: str
    """The row's, or else the model's own."""
    correct: bool | None
    prefers_answer: bool | None


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """Arrays go by the examples that were scored. Groups are numbered from 1, and 0 marks an example in none."""

    distinct: DistinctRows
    examples: Sequence[ScoredRow]
    left_out: Mapping[str, int]
    """How many of the distinct rows gave no pair, for each reason."""
    sample: Sample
    totals: Vectors
    options: DiscoveryOptions
    jobs: StoredJobs
    _known_shares: dict[tuple[Pair, ...], Shares] = field(default_factory=dict)

    def find_groups(self, seed: int) -> tuple[Indices, list[Separation]]:
        """Each example's group, and the tests of the groups. With one group, the test of its best cut in two."""
        found = find_groups(self.sample, seed, self._separations, self.options.groups)
        if found.max() == 1:
            halves = cut_in_two(self.sample, found == 1, seed)
            return found, self._separations(halves) if halves.max() == 2 and not self.options.groups else []
        placed = placed_by_knockouts(self.sample, found, self._separations(found), self._needs_first)
        groups, numbers = largest_first(placed), np.zeros(found.max() + 1, np.int64)
        numbers[placed] = groups
        return groups, self._separations(numbers[found])

    def transfer(self, groups: Indices) -> GroupTransfer:
        halves, top = self._halves(groups), self.options.top
        work = [Work([each.choosing, top], partial(_circuit, each, top)) for each in halves]
        found = self.jobs.map("Finding each group's circuit", "circuit", work)
        held_out = [SubtaskExamples.of_pairs(each.name, each.held_out[:_TRANSFERRED]) for each in halves]
        return GroupTransfer(**transfer([piece.tensors["edges"] for piece in found], held_out, self.jobs)._asdict())

    def among(self, members: Mask) -> list[ScoredRow]:
        return [self.examples[i] for i in np.flatnonzero(members).tolist()]

    def _separations(self, groups: Indices) -> list[Separation]:
        halves, margin, forced = self._halves(groups), self.options.margin, self.distinct.prompts.prompting.forced
        numbers = sorted(pairs_to_test([each.shares for each in halves]))
        tests = knock_out_pairs([(halves[a], halves[b]) for a, b in numbers], margin, self.jobs, forced)
        return [
            separation(self.sample, groups, (a + 1, b + 1), test, verdict == "different", self.options.alpha)
            for (a, b), test, verdict in zip(numbers, tests, judge_pairs(tests, margin), strict=True)
        ]

    def _halves(self, groups: Indices) -> list[Halves]:
        members, held_out = [groups == number for number in range(1, groups.max() + 1)], self.sample.held_out
        choosing = [self._some(each & ~held_out, _CHOOSING) for each in members]
        return [
            Halves(
                group_name(number),
                shares,
                own,
                self._some(each & held_out, _HELD_OUT),
                not self.distinct.holds_out_corrupted,
                only_forced_shows_skill(*_accuracies(self.among(each))),
            )
            for number, (shares, own, each) in enumerate(zip(self._shares(choosing), choosing, members, strict=True), 1)
        ]

    def _shares(self, choosing: Sequence[Sequence[Pair]]) -> list[Shares]:
        """A group is tested many times over, and is scored once."""
        if new := [own for own in map(tuple, choosing) if own not in self._known_shares]:
            subtasks = [SubtaskExamples.of_pairs(ALL_ROWS, own, _BLOCKS) for own in new]
            for own, result in zip(new, score(subtasks, self.jobs, "Scoring each group's edges"), strict=True):
                self._known_shares[own] = shares_of(result.blocks, self.jobs.options)
        return [self._known_shares[tuple(own)] for own in choosing]

    def _needs_first(self, groups: Indices, pair: Separation) -> Floats:
        """For each example of two groups: how much further the first group's edges move it than the second's do."""
        assert pair.knockouts
        first, second = (np.flatnonzero(groups == number).tolist() for number in pair.groups)
        pairs = [each for own in (first, second) for each in self._paired([self.examples[i].pair for i in own])]
        everyone = Halves(ALL_ROWS, NO_SHARES, [], pairs, not self.distinct.holds_out_corrupted)
        edges = (self.jobs.workers.model.graph.edge_numbers(side.edges) for side in pair.knockouts.sides)
        sets: EdgeSets = {everyone: dict(enumerate(edges))}
        description = "Placing each example by the edges that it needs"
        runs = run_on_held_out(description, knocked_out, sets, self.jobs)[everyone]
        return (runs.outcome(0).distances - runs.outcome(1).distances)[np.argsort([*first, *second])]

    def _some(self, members: Mask, most: int) -> list[Pair]:
        """The clusters' numbers are in no order, so their first few are a random sample."""
        pairs, clusters = [each.pair for each in self.examples], self.sample.clusters
        chosen = sorted(np.flatnonzero(members).tolist(), key=lambda i: (clusters[i], pairs[i].clean))
        numbers = np.unique(clusters[chosen[:most]], return_inverse=True)[1].tolist()
        return self._paired([replace(pairs[chosen[i]], index=i, cluster=number) for i, number in enumerate(numbers)])

    def _paired(self, pairs: list[Pair]) -> list[Pair]:
        is_paired = self.distinct.are_paired or self.jobs.workers.model.record.classifier
        return pairs if is_paired else _with_partners(pairs)


def scored_rows(
    plan: Plan, distinct: DistinctRows, result: SubtaskResult, floor: SubtaskResult, jobs: StoredJobs
) -> ScoredRows:
    assert plan.discovery
    is_linked = distinct.has_cut_chain and plan.is_table  # a task's draws are independent even if they repeat
    examples = []
    for pair in result.record.pairs:
        response = result.record.responses[pair.index]
        correct = None if UNKNOWN_CLASS in pair.answer else response.correct
        linked = replace(pair, prompts=distinct.links[pair.index] if is_linked else ())
        answer = response.answer if distinct.rows[pair.index].has_answer else response.response
        examples.append(ScoredRow(pair.index, linked, answer, correct, response.prefers_answer))
    scores, of_floor = (ExampleScores.joined(list(each.kept_examples(jobs.store.folder))) for each in (result, floor))
    assert scores.sketches is not None and of_floor.sketches is not None
    clusters = distinct.clusters[scores.indices]
    held_out = hold_out(clusters, plan.scoring.seed)
    sample = Sample(scores.sketches.astype(np.float32), clusters, held_out, of_floor.sketches.astype(np.float32))
    return ScoredRows(distinct, examples, result.record.left_out, sample, scores.totals, plan.discovery, jobs)


def _accuracies(examples: Sequence[ScoredRow]) -> tuple[float | None, float | None]:
    return share_true(each.correct for each in examples), share_true(each.prefers_answer for each in examples)


def _with_partners(pairs: list[Pair]) -> list[Pair]:
    """The examples of a group, each set against the one nearest in length that has another answer, if there is one.

    An edge from a blank prompt carries no rival answer, so knocking out a few tells not even unrelated tasks apart.
    Partners are mutual where they can be, so that they link the examples only in twos.
    """
    lengths, partners = np.array([pair.prompt_length for pair in pairs]), dict[int, int]()
    answers, is_taken = np.unique([repr(pair.answer) for pair in pairs], return_inverse=True)[1], np.zeros(len(pairs))
    for i in np.argsort(lengths, kind="stable").tolist():
        if i not in partners and len(others := np.flatnonzero(answers != answers[i])):
            partners[i] = j = int(others[np.lexsort([np.abs(lengths[others] - lengths[i]), is_taken[others]])[0]])
            partners.setdefault(j, i)
            is_taken[[i, j]] = 1
    return [with_partner(pair, pairs[partners[i]]) if partners else pair for i, pair in enumerate(pairs)]


def _circuit(group: Halves, top: int | None, scorer: Scorer, on_progress: ProgressCallback) -> Piece:
    """The `top` edges, pruned, or else the smallest circuit that is faithful enough on the pairs that chose them."""
    graph = scorer.model.network.graph
    counts = [top] if top else [max(round(share * graph.n_edges), 1) for share in _SIZES]
    *smaller, largest = (prune(graph, top_edges(group.shares.mean, count)) for count in counts)
    if smaller:
        metrics = measure_circuits(scorer, {group.name: group.choosing}, [1.0], smaller, on_progress)
        smaller = [mask for mask in smaller if (metrics.faithfulness(mask).faithfulness or 0) >= _ENOUGH]
    return Piece({"edges": np.flatnonzero([*smaller, largest][0])}, {})


@dataclass(frozen=True, eq=False)
class Grouping:
    """What is said of the groups that were found."""

    scored: ScoredRows
    groups: Indices
    separations: list[Separation]

    @property
    def count(self) -> int:
        return int(self.groups.max())

    @cached_property
    def of_rows(self) -> list[int | None]:
        places = (each.place for each in self.scored.examples)
        by_place: dict[int | None, int] = dict(zip(places, self.groups.tolist(), strict=True))
        return list(map(by_place.get, self.scored.distinct.places))

    def details(self, graph: Graph) -> Iterator[Group]:
        sample, n_rows = self.scored.sample, Counter(self.of_rows)
        for number in range(1, self.count + 1):
            examples = self.scored.among(members := self.groups == number)
            typical = [self.scored.examples[i] for i in typical_examples(sample, members).tolist()]
            accuracy, forced_accuracy = _accuracies(examples)
            yield Group(
                number=number,
                name=group_name(number),
                rows=n_rows[number],
                n=len(examples),
                held_out=int((members & sample.held_out).sum()),
                accuracy=accuracy,
                graded=sum(each.correct is not None for each in examples),
                forced_accuracy=forced_accuracy,
                typical=list(map(self._prompt, typical)),
                images=list(filter(None, map(_image, typical))) or None,
                nodes=marking_nodes(sample, self.scored.totals, graph.sources, members),
            )

    def explanations(self, seed: int) -> list[Explanation]:
        if self.count == 1:
            return []
        pairs, workers = [each.pair for each in self.scored.examples], self.scored.jobs.workers
        prompts = [pair.prompt_tokens[0] for pair in pairs]
        answers = workers.call(_starts_of_answers, pairs, [each.answer for each in self.scored.examples])
        own: dict[str, Sequence[Hashable]] = {"the class": answers}
        if not pairs[0].inputs:
            own = {
                "the prompt's length": list(map(len, prompts)),
                "the answer's first token": answers,
                "clustering the text": list(map(str, text_parts(prompts, self.count, seed))),
            }
        columns = {name: _numbers_if_all_are(texts) for name, texts in self._columns.items()}
        return [
            explanation(name, values, self.groups, self.scored.sample.held_out, is_column=known is columns)
            for known in (own, columns)
            for name, values in known.items()
        ]

    def map(self, seed: int) -> ExampleMap:
        """A large sample would make the page slow, so some of its examples stand for it, to four digits."""
        examples, sample = self.scored.examples, self.scored.sample
        shown = np.sort(np.random.default_rng(seed).permutation(len(self.groups))[:_MOST_POINTS])
        method, positions = map_of(sample.sketches[shown], self.count, seed)
        columns = [name for name, texts in self._columns.items() if len(set(texts)) <= _MOST_COLOURS][:_MOST_COLOURINGS]
        points = [
            MapPoint(
                row=self.scored.distinct.firsts[examples[i].place] + 1,
                group=int(self.groups[i]),
                x=float(f"{x:z.4g}"),
                y=float(f"{y:z.4g}"),
                prompt=self._prompt(examples[i]),
                answer=_end_of(examples[i].answer),
                correct=examples[i].correct,
                held_out=bool(sample.held_out[i]),
                values=[_end_of(self._columns[name][i]) for name in columns],
                image=_image(examples[i]),
            )
            for i, (x, y) in zip(shown.tolist(), positions, strict=True)
        ]
        return ExampleMap(method=method, columns=columns, points=points)

    def row_counts(self) -> RowCounts:
        distinct, examples = self.scored.distinct, self.scored.examples
        answers = ({each.answer.strip() for each in self.scored.among(self.groups == n + 1)} for n in range(self.count))
        return RowCounts(
            given=len(distinct.prompts.rows),
            used=len(distinct.used),
            distinct=len(distinct.rows),
            uncorrupted=[row.location for row in distinct.used if row.example.corrupted is None],
            are_inputs=bool(distinct.prompts.inputs),
            unanswered=sum(not row.has_answer for row in distinct.used),
            unknown_labels=[e.answer for e in examples if e.correct is None and distinct.rows[e.place].has_answer],
            left_out=self.scored.left_out,
            are_chained=distinct.are_chained,
            has_cut_chain=distinct.has_cut_chain,
            groups_with_one_answer=[number for number, own in enumerate(answers, 1) if len(own) == 1],
        )

    @cached_property
    def _columns(self) -> dict[str, list[str]]:
        """The table's other columns, by the user's names for them. Those with one value say nothing."""
        rows, columns = [self.scored.distinct.rows[each.place] for each in self.scored.examples], {}
        for header, name in self.scored.distinct.prompts.columns.items():
            texts = [str(row.cells.get(header, "")).strip() for row in rows]
            if len(set(texts)) > 1:
                columns[header if name in columns else name] = texts
        return columns

    def _prompt(self, example: ScoredRow) -> str:
        return _end_of(self.scored.distinct.rows[example.place].example.clean)


def _starts_of_answers(scorer: Scorer, pairs: Sequence[Pair], written: Sequence[str]) -> list[str]:
    return list(map(scorer.engine.start_of_answer, pairs, written))


def _image(example: ScoredRow) -> str | None:
    return thumbnail(example.pair.inputs[0]) if example.pair.inputs else None


def _end_of(text: str) -> str:
    """A prompt's question comes last."""
    return text if len(text) <= _SHOWN_CHARACTERS else "…" + text[-_SHOWN_CHARACTERS:]


def _numbers_if_all_are(texts: Sequence[str]) -> Sequence[Hashable]:
    try:
        numbers = list(map(float, texts))
    except ValueError:
        return texts
    return numbers if all(math.isfinite(number) and abs(number) < 1e100 for number in numbers) else texts
