"""Three disjoint sets of examples for `prune`: to train a mask on, to choose its circuit's size, and to report on.

Where the task has examples that the run did not score, the last two are drawn from those. Otherwise the run's own
blocks are split, which hold their own partners and shots, and the mask starts from the training blocks' scores alone.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from math import ceil
from random import Random
from typing import Any, NamedTuple

import numpy as np

from edgewise.engine.pairs import Pair
from edgewise.errors import EdgewiseError
from edgewise.pipeline.examples import draw_examples
from edgewise.pipeline.held_out import drawn_problems, fresh_pairs, unseen_draws
from edgewise.pipeline.pairs import make_pairs
from edgewise.pipeline.reloading import reload_task
from edgewise.stats.estimates import Floats
from edgewise.store.origins import common_corrupted_prompt
from edgewise.store.scores import RunScores, SubtaskRecord, SubtaskResult
from edgewise.studies.results import Run
from edgewise.tasks.task import Subtask, Task
from edgewise.text import counted, listed
from edgewise.workers.scorer import Scorer

_OWN = "The run's own examples were split three ways, and the mask starts from the training ones' scores alone."


@dataclass(frozen=True)
class ExampleSet:
    pairs: Mapping[str, Sequence[Pair]]
    weights: Floats
    """The probability of each subtask that has pairs."""

    @property
    def n(self) -> int:
        return sum(len({pair.index for pair in pairs}) for pairs in self.pairs.values())


@dataclass(frozen=True)
class Split:
    training: ExampleSet
    choosing: ExampleSet
    reporting: ExampleSet
    scores: Floats
    """The run's scores, of no examples but those for training."""
    notices: list[str]


class _SubtaskSplit(NamedTuple):
    sets: list[list[Pair]]
    scores: Floats


def split_examples(scorer: Scorer, run: Run, objects: Mapping[str, Any], subtask: str | None, held_out: int) -> Split:
    scores, weights = run._scores, run._scores.weights(subtask)
    scores.require_sound(subtask)
    each, notices = max(ceil(held_out / len(weights)), 2), [_OWN]
    try:
        parts = _with_fresh(scorer, reload_task(run._record, objects), scores, subtask, each)
    except EdgewiseError as error:
        parts, notices = None, [f"{_OWN} No others could be drawn: {error}"]
    notices = [] if parts else notices
    parts = parts or {result.name: _by_blocks(result, scores, each) for result in scores.scored(subtask)}

    sets = [{name: part.sets[role] for name, part in parts.items()} for role in range(3)]
    notices += _leave_out_shared(sets, scores)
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


def _with_fresh(
    scorer: Scorer, task: Task, run: RunScores, subtask: str | None, each: int
) -> dict[str, _SubtaskSplit] | None:
    """None if a list has too few rows left: less than are wanted, and less than half as many as were scored."""
    results, subtasks = run.scored(subtask), {subtask.name: subtask for subtask in task.subtasks}
    least = {result.name: min(2 * each, result.record.drawn / 2) for result in results}
    sizes = ((subtasks[r.name].size, r.record.drawn + least[r.name]) for r in results if r.name in subtasks)
    if any(size and size < needed for size, needed in sizes):
        return None
    (pairs, fresh), parts = fresh_pairs(scorer, task, run, subtask, 2 * each), {}
    for result in results:
        own, held_out = subtasks[result.name], pairs.get(result.name, [])
        if not own.size:
            sets = _split_draws(scorer, task, own, result.record, held_out, each)
        elif (drawn := fresh.subtasks.get(result.name)) and len(drawn.to_score) >= least[result.name]:
            # A row's partner and shots are in its own block.
            halves = [[pair for pair in held_out if pair.block % 2 == half] for half in (0, 1)]
            if not all(halves):
                return None
            sets = [result.record.pairs, *halves]
        else:
            return None
        parts[result.name] = _SubtaskSplit(sets, result.blocks.mean())
    return parts


def _split_draws(
    scorer: Scorer, task: Task, subtask: Subtask, record: SubtaskRecord, held_out: Sequence[Pair], each: int
) -> list[list[Pair]]:
    """All the draws of one problem go into one set."""
    problems = drawn_problems(scorer, task, subtask, sorted({pair.index for pair in held_out}))
    half_of = {problem: index % 2 for index, problem in reversed(problems.items())}  # that of its first draw
    halves = [[pair for pair in held_out if half_of[problems[pair.index]] == half] for half in (0, 1)]
    first = max(problems, default=record.drawn) + 1  # beyond all that `evaluate --fresh` would draw
    wanted = 2 * each - record.drawn
    unseen = unseen_draws(scorer, task, subtask, first, wanted, set(half_of))[:wanted] if wanted > 0 else []
    more = make_pairs(scorer, draw_examples(scorer, task, subtask, unseen))[0] if unseen else []
    return [record.pairs + more, *halves]


def _by_blocks(result: SubtaskResult, run: RunScores, each: int) -> _SubtaskSplit:
    """About a quarter of the blocks go to each held-out set, which takes at most `each` of their examples."""
    blocks = result.pairs_by_block()
    quarter = round(len(blocks) / 4) if len(blocks) >= 3 else 0
    first = len(blocks) - 2 * quarter
    sets = [list(chain(*blocks[:first]))]
    for some in blocks[first : first + quarter], blocks[first + quarter :]:
        indices = sorted({pair.index for pair in chain(*some)})
        kept = set(Random(0).sample(indices, min(each, len(indices))))
        sets.append([pair for pair in chain(*some) if pair.index in kept])
    counts = result.blocks.counts[:first]
    return _SubtaskSplit(sets, counts @ result.blocks.scores[:first].astype(float) / counts.sum())


def _leave_out_shared(sets: Sequence[dict[str, list[Pair]]], run: RunScores) -> Iterator[str]:
    """Take from each set what an earlier one has: a row's prompts, in any subtask, or a drawn pair's clean one."""
    has_baseline, seen, n_shared = bool(common_corrupted_prompt(run)), set[Hashable](), 0

    def is_row(pair: Pair) -> bool:
        return bool(pair.prompts)

    def keys(pair: Pair) -> list[Hashable]:
        tokens = pair.prompt_tokens
        return [*tokens[: 1 if has_baseline else 2], *pair.prompts] if is_row(pair) else [tokens[0]]

    for by_subtask in sets:
        for name, pairs in by_subtask.items():
            unseen = [pair for pair in pairs if seen.isdisjoint(keys(pair))]
            n_shared += len({pair.index for pair in pairs}) - len({pair.index for pair in unseen})
            by_subtask[name] = unseen
        seen.update(key for pair in chain(*by_subtask.values()) for key in keys(pair))
    if n_shared:
        yield f"Left out {counted(n_shared, 'held-out example', 'held-out examples')} that another set has too."


def _example_set(pairs: Mapping[str, list[Pair]], weights: Floats) -> ExampleSet:
    has_pairs = np.array([bool(each) for each in pairs.values()])
    return ExampleSet(
        {name: each for name, each in pairs.items() if each}, weights[has_pairs] / weights[has_pairs].sum()
    )
