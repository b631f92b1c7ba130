"""Which pairs share a prompt, and so may not lie on both sides: in what chose a circuit and in what judges it.

The rule is `prompts_of`. Everything below applies it to pairs that are in hand, and redraw.py draws new ones.

    count_once            which pairs count as one in a standard error
    count_together        the same across two subtasks, such as two wordings of the same facts
    scores_with_origins   which stored blocks hold the same examples, for the statistics of one run or of several
    halve                 the knockouts' two halves: to choose edges on, and to test them on
    keep_apart            any sets in turn, such as those that choose sparse features and those that test them
    three_sets            those of `prune`: to train a mask on, to choose its circuit's size, and to report on

A row's partner and shots are in its own block, so the sides are made of whole blocks.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import chain
from random import Random
from statistics import fmean
from typing import NamedTuple

import numpy as np

from edgewise.circuits.compact import CompactBlocks
from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import Mask, top_edges
from edgewise.circuits.soft import Blocks, Origin
from edgewise.engine.pairs import Pair
from edgewise.errors import EdgewiseError
from edgewise.options.groups import DIVERGENCES, ScoringOptions
from edgewise.stats.accuracy import only_forced_shows_skill
from edgewise.stats.estimates import Floats
from edgewise.stats.subtasks import SubtaskScores, join_overlapping
from edgewise.stats.verdicts import Shares
from edgewise.store.scores import RunScores, SubtaskResult
from edgewise.tasks.pairing import connected_groups
from edgewise.text import counted, listed

_LEAST_UNSEEN = 1 / 3
NO_SHARES = Shares(np.zeros(0), np.zeros(0))


class Linking(IntEnum):
    """Which of its prompts' tokens link a pair to others. A row's own text always does."""

    NEITHER = 0
    """A partner that a row only borrowed does not link it."""
    CLEAN = 1
    BOTH = 2

    @staticmethod
    def given(has_baseline: bool) -> "Linking":
        """A baseline is a corrupted prompt that all pairs have by design, so it links no two of them."""
        return Linking.CLEAN if has_baseline else Linking.BOTH


def prompts_of(pair: Pair, linking: Linking) -> list[Hashable]:
    """Two pairs share a prompt if they have any of these in common.

    Tokens find a borrowed partner, and a draw that repeats. Text finds a row under other shots or another template.
    """
    return [*pair.prompt_tokens[:linking], *pair.prompts]


def count_once(pairs: Iterable[Pair], linking: Linking) -> Indices:
    """For each pair, a number that it shares with those that it is not independent of.

    Rows that share a prompt count once, even in different subtasks. Draws are independent even if they repeat.
    """
    keys = ([(pair.subtask, pair.cluster), *(prompts_of(pair, linking) if pair.is_row else ())] for pair in pairs)
    return np.array(connected_groups(keys), np.int64)


def count_together(pairs: Sequence[Sequence[Pair]], clusters: Sequence[Indices]) -> list[Indices] | None:
    """Two subtasks' `clusters` under common numbers, if some of their rows have the same text or fact."""
    ours, theirs = ({prompt for pair in own for prompt in pair.prompts} for own in pairs)
    if not (shared := ours & theirs):
        return None
    keys = (
        [(side, cluster), *shared.intersection(pair.prompts)]
        for side in (0, 1)
        for pair, cluster in zip(pairs[side], clusters[side].tolist(), strict=True)
    )
    return np.split(np.array(connected_groups(keys), np.int64), [len(pairs[0])])


def common_corrupted_prompt(run: RunScores) -> tuple[int, ...] | None:
    """A corrupted prompt that all rows of a list have. It is part of the design, and links no two of them."""
    if not run.summary.task.listed or run.arguments.patching == "clean-to-clean":
        return None
    pairs = (pair for result in run.subtasks for pair in result.record.pairs)
    unpadded = [pair.prompt_tokens[1] for pair in pairs if not pair.was_rewritten]
    return unpadded[0] if len(set(unpadded)) == 1 and len(unpadded) > run.arguments.samples else None


def scores_with_origins(run: RunScores, by_position: bool = False) -> list[SubtaskScores]:
    """Each scored subtask, with blocks that know their examples. Blocks that share one are joined.

    `by_position` also knows a row by its place in a list of this name, for a run that lacks its rows' text.
    """
    seed, linking = run.arguments.seed, Linking.given(bool(common_corrupted_prompt(run)))

    def origin(pair: Pair) -> Origin:
        prompts, position = prompts_of(pair, linking), (run.summary.task.name, pair.subtask, pair.index)
        if pair.is_row:
            return Origin(frozenset([*prompts, position] if by_position else prompts))
        # A draw is the same under another prompting, where its tokens change, and under another name for the task.
        draws = (seed, position), (seed, pair.subtask, pair.index, pair.prompt_tokens[0])
        return Origin(frozenset(prompts), frozenset(draws))

    subtasks = []
    for result in run.scored():
        origins = [Origin.of_all(map(origin, pairs)) for pairs in result.pairs_by_block()]
        subtasks.append(replace(result.scores, blocks=join_overlapping(replace(result.blocks, origins=origins))))
    return subtasks


@dataclass(frozen=True, eq=False)
class Halves:
    """A subtask's pairs, and the scores of those that choose edges."""

    name: str
    shares: Shares
    choosing: Sequence[Pair]
    held_out: Sequence[Pair]
    has_baseline: bool
    forced: bool = False
    """Whether it is graded by the answer against the wrong one, since only that shows the model doing it."""

    @property
    def linking(self) -> Linking:
        return Linking.given(self.has_baseline)

    @cached_property
    def chosen_on(self) -> set[Hashable]:
        return {prompt for pair in self.choosing for prompt in prompts_of(pair, self.linking)}

    def are_unseen(self, pairs: Iterable[Pair], *others: "Halves") -> list[bool]:
        """For each of this subtask's pairs, whether none of these subtasks' edges were chosen on a prompt of it."""
        seen = self.chosen_on.union(*(other.chosen_on for other in others))
        return [seen.isdisjoint(prompts_of(pair, self.linking)) for pair in pairs]

    def circuit(self, size: int) -> Mask:
        return top_edges(self.shares.mean, size)


def halve(
    result: SubtaskResult, options: ScoringOptions, score_again: Callable[[Sequence[Pair]], Blocks] | None = None
) -> Halves:
    """Every other block chooses edges, and the rest are held out.

    Where a function draws from few prompts, fewer blocks choose, so that they leave some of the prompts unseen.
    A large graph's run cannot take such blocks out of its means, and has to `score_again` those that choose.
    """
    pairs, even = result.record.pairs, result.block_numbers[::2].tolist()
    held_out = [pair for pair in pairs if pair.block not in even]
    has_baseline = len({pair.prompt_tokens[1] for pair in pairs}) <= 1
    forced = only_forced_shows_skill(result.record.accuracy, result.record.forced_accuracy)
    for count in range(len(even), 0, -1):
        choosing = [pair for pair in pairs if pair.block in even[:count]]
        halves = Halves(result.name, NO_SHARES, choosing, held_out, has_baseline, forced)
        if fmean(halves.are_unseen(held_out)) >= _LEAST_UNSEEN:
            break
    blocks = result.blocks.only(slice(0, 2 * count, 2))
    if isinstance(blocks, CompactBlocks) and not blocks.knows_mean:
        assert score_again
        blocks = score_again(choosing)
    return replace(halves, shares=shares_of(blocks, options))


def shares_of(blocks: Blocks, options: ScoringOptions) -> Shares:
    are_divergences = options.has_floor or (options.is_exact and options.metric in DIVERGENCES)
    if isinstance(blocks, CompactBlocks):
        return Shares.of_compact(blocks, are_divergences)
    return Shares.of(blocks.scores, are_divergences)


@dataclass(frozen=True)
class ExampleSet:
    pairs: Mapping[str, Sequence[Pair]]
    weights: Floats
    """The probability of each subtask that has pairs."""

    @property
    def n(self) -> int:
        return _count(self.pairs)


@dataclass(frozen=True)
class Split:
    training: ExampleSet
    choosing: ExampleSet
    reporting: ExampleSet
    scores: Floats
    """The run's scores, of no examples but those for training."""
    notices: list[str]


class SubtaskSplit(NamedTuple):
    """One subtask's pairs for training, choosing and reporting, and the scores of those for training."""

    sets: list[list[Pair]]
    scores: Floats


def three_sets(run: RunScores, subtask: str | None, parts: Mapping[str, SubtaskSplit], notices: Sequence[str]) -> Split:
    """The subtasks' sets together, with no prompt in two of them."""
    sets = [{name: part.sets[role] for name, part in parts.items()} for role in range(3)]
    n_before, sets = sum(map(_count, sets)), list(keep_apart(sets, bool(common_corrupted_prompt(run))))
    notices, weights = list(notices), run.weights(subtask)
    if n_shared := n_before - sum(map(_count, sets)):
        notices.append(f"Left out {counted(n_shared, 'held-out example')} that another set has too.")
    if not all(any(pairs.values()) for pairs in sets):
        raise EdgewiseError(
            "Pruning needs three sets of examples that share no prompt, and this run has too few. Score more rows, "
            "give each prompts of its own, and leave `blocks` at 3 or more. If the subtasks repeat each other's "
            "prompts, prune one `subtask`."
        )
    if unjudged := [name for name in parts if not (sets[1][name] and sets[2][name])]:
        notices.append(f"The circuit is judged without {listed(unjudged)}, for lack of examples to hold out.")
    training, choosing, reporting = (_example_set(pairs, weights) for pairs in sets)
    return Split(training, choosing, reporting, weights @ [part.scores for part in parts.values()], notices)


def split_blocks(result: SubtaskResult, each: int) -> SubtaskSplit:
    """About a quarter of the blocks go to each held-out set, which takes at most `each` of their examples.

    On a large graph the even blocks train, since their mean is kept.
    """
    blocks, is_even = result.pairs_by_block(), result.block_numbers % 2 == result.block_numbers[0] % 2
    if isinstance(result.blocks, CompactBlocks):
        blocks = [blocks[i] for i in np.argsort(~is_even, kind="stable")]
        first, quarter, scores = int(is_even.sum()), int((~is_even).sum()) // 2, result.blocks.only(is_even).mean()
    else:
        quarter = round(len(blocks) / 4) if len(blocks) >= 3 else 0
        counts = result.blocks.counts[: (first := len(blocks) - 2 * quarter)]
        scores = counts @ result.blocks.scores[:first].astype(float) / counts.sum()
    sets = [list(chain(*blocks[:first]))]
    for some in blocks[first : first + quarter], blocks[first + quarter :]:
        indices = sorted({pair.index for pair in chain(*some)})
        kept = set(Random(0).sample(indices, min(each, len(indices))))
        sets.append([pair for pair in chain(*some) if pair.index in kept])
    return SubtaskSplit(sets, scores)


def keep_apart(sets: Iterable[Mapping[str, Sequence[Pair]]], has_baseline: bool) -> Iterator[dict[str, list[Pair]]]:
    """Each set's pairs by subtask, without those that share a prompt with an earlier set, in any subtask.

    Only its clean prompt links a draw. Its partner is drawn afresh from all problems, and so may be any other set's.
    """
    seen = set[Hashable]()

    def keys(pair: Pair) -> list[Hashable]:
        return prompts_of(pair, Linking.given(has_baseline or not pair.is_row))

    for by_subtask in sets:
        unseen = {name: [pair for pair in pairs if seen.isdisjoint(keys(pair))] for name, pairs in by_subtask.items()}
        seen.update(key for pair in chain(*unseen.values()) for key in keys(pair))
        yield unseen


def _count(by_subtask: Mapping[str, Sequence[Pair]]) -> int:
    """The examples. Each may have several pairs."""
    return sum(len({pair.index for pair in pairs}) for pairs in by_subtask.values())


def _example_set(pairs: Mapping[str, list[Pair]], weights: Floats) -> ExampleSet:
    has_pairs = np.array([bool(each) for each in pairs.values()])
    return ExampleSet(
        {name: each for name, each in pairs.items() if each}, weights[has_pairs] / weights[has_pairs].sum()
    )
