"""`shared`, and the verdicts that `compare` gives by it, on known pairs of subtasks. Also under other powers."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from unittest.mock import patch

import numpy as np
import torch

import edgewise
from benchmarks.ground_truth import planted
from benchmarks.ground_truth.tasks import MODELS, behind_preamble, examples, scored
from benchmarks.measuring import Row
from edgewise.circuits.soft import Blocks
from edgewise.engine.protocol import FLOOR_PAIRS
from edgewise.methods.scoring import profile_of
from edgewise.options.groups import ComparisonOptions
from edgewise.pipeline import pairs as floor
from edgewise.stats.comparison import verdict_by_shared
from edgewise.stats.estimates import Estimate
from edgewise.stats.similarity import shared_circuits
from edgewise.stats.subtasks import SubtaskScores, merge_blocks

TASKS = ("addition", "ioi", "agreement")
N = 24
POOL = 72
SPLITS = 100
POWERS = (1 / 64, 1 / 4, 1 / 2, 1)
"""The first is as good as the logarithm, and the second is edgewise's."""

single_floor = patch.object(floor, "FLOOR_BLOCKS", FLOOR_PAIRS)
"""Every example here has a block to itself, so that it can be dealt again and given another power."""


def _by_example(model: str, subtasks: Mapping[str, Sequence[edgewise.Example]]) -> edgewise.Run:
    with single_floor:
        return scored(model, subtasks, blocks=POOL)


def _with_power(blocks: Blocks, power: float) -> Blocks:
    return replace(blocks, profiles=profile_of(torch.tensor(blocks.scores), power).numpy())


def _shared(a: Blocks, b: Blocks, of_floor: Blocks) -> Estimate:
    """In ten blocks each, as a run has by default."""
    subtasks = [SubtaskScores("", merge_blocks(each, 10)) for each in (a, b)]
    return shared_circuits(subtasks, merge_blocks(of_floor, 10)).pair(0, 1)


def _splits(pool: Blocks, of_floor: Blocks, sizes: Sequence[int], times: int) -> dict[str, float]:
    """The percentage of random splits that get each verdict."""
    rng, counts = np.random.default_rng(0), Counter[str]()
    for _ in range(times):
        a, b, _ = np.split(rng.permutation(len(pool.counts)), np.cumsum(sizes))
        counts[verdict_by_shared(_shared(pool.only(a), pool.only(b), of_floor), ComparisonOptions().margin)] += 1
    return {verdict: 100 * counts[verdict] / times for verdict in ("alike", "different")}


def random_splits() -> Iterator[Row]:
    print(f"| model, task | % alike, of 20 splits, at the powers {POWERS} |")
    for model in MODELS:
        pools = []
        for name in TASKS:
            run = _by_example(model, {name: examples(name, POOL)})
            pool, of_floor = run._scores.subtasks[0].blocks, run._scores.floor.scores.blocks
            pools.append(pool.tensors())
            others = [_splits(_with_power(pool, p), _with_power(of_floor, p), (N, N), 20)["alike"] for p in POWERS]
            print(f"| {model}, {name} | {others} |", flush=True)
            found = _splits(pool, of_floor, (N, N), SPLITS)
            yield Row(f"{model}, {name}: random splits called alike", found["alike"], "%", least=90)
            yield Row("  called different", found["different"], "%", 5)
        # The hardest case: a population of three tasks, and samples of very unequal size.
        mixed = Blocks.from_tensors({key: np.concatenate([each[key] for each in pools]) for key in pools[0]})
        found = _splits(mixed, of_floor, (N, 8 * N), SPLITS)
        yield Row(f"{model}, a mix of the three: {N} against {8 * N}, different", found["different"], "%", 5)


def known_relations() -> Iterator[Row]:
    print(f"| model | pair | raw ρ | shared | verdict | at the powers {POWERS} |")
    for model in MODELS:
        run = edgewise.analyze(_by_example(model, {name: examples(name, N) for name in TASKS}))
        missed = sum(verdict != "different" for verdict in _shown(model, run))
        yield Row(f"{model}: unrelated tasks that are not called different", missed, "", 0)
        for name in TASKS:
            both = {name: examples(name, N), "behind a preamble": behind_preamble(examples(name, N))}
            _shown(model, edgewise.analyze(_by_example(model, both)))
    (model, tokenizer), options = planted.model(), {"method": "fisher", "n": N, "blocks": N, "progress": False}
    with single_floor:
        run = edgewise.stability(planted.task(), model, tokenizer=tokenizer, knockouts=False, **options)
    wrong = sum(map(str.__ne__, _shown("planted", run), ("alike", "different", "different")))
    yield Row("the planted model: wrong verdicts", wrong, "", 0)


def _shown(model: str, run: edgewise.Run) -> list[str]:
    """Print each pair's figures, and give its verdict."""
    cells, summary, pairs = (
        [each.scores for each in run._scores.scored()],
        run.summary,
        list(combinations(range(len(run.subtasks)), 2)),
    )
    verdicts = []
    for a, b in pairs:
        samples = cells[a].blocks, cells[b].blocks, run._scores.floor.scores.blocks
        others = [_shared(*(_with_power(each, power) for each in samples)).value for power in POWERS]
        value, low, high = (summary[key][a][b] for key in ("shared", "shared_low", "shared_high"))
        verdicts.append(verdict_by_shared(Estimate(value=value, low=low, high=high), ComparisonOptions().margin))
        print(
            f"| {model} | {cells[a].name}, {cells[b].name} | {summary['similarity'][a][b]:.2f} "
            f"| {value:.2f} ({low:.2f} to {high:.2f}) | {verdicts[-1]} "
            f"| {', '.join('–' if each is None else f'{each:.2f}' for each in others)} |",
            flush=True,
        )
    return verdicts
