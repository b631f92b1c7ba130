"""Whether `discover` finds the groups that are there, and no others."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import adjusted_rand_score

from benchmarks.ground_truth import planted as planted_model
from benchmarks.ground_truth.tasks import MODELS, examples
from benchmarks.measuring import Row
from edgewise import Example, discover
from edgewise.options.commands import DiscoverOptions
from edgewise.pipeline.distinct_rows import prepare_rows
from edgewise.pipeline.grouping import ScoredRows, scored_rows
from edgewise.pipeline.plan import plan_discovery
from edgewise.pipeline.score import score
from edgewise.progress import ProgressDisplay
from edgewise.stats.groups import Sample, find_groups, hold_out, k_means, parts_with_gaps, text_parts
from edgewise.store.folder import Folder
from edgewise.store.store import Store
from edgewise.tasks.builtin.completions import look_alikes as look_alikes_task
from edgewise.workers.pool import ModelWorkers, StoredJobs, sharing_workers

TASKS = ("ioi", "addition", "agreement")
WAYS = {"pairs": ("clean", "corrupted", "answer"), "prompts alone": ("clean",)}
POOL, EACH, DRAWS = 64, 32, 4
TUNED_ON = 440
"""The rules for groups were settled on each task's first so many examples. Those that are used here come after."""


@contextmanager
def scored(task: Any, model: Any, **options: Any) -> Iterator[ScoredRows]:
    """The first stages of `discover`, so that many draws can be grouped from examples that are scored once."""
    plan = plan_discovery(DiscoverOptions.of(task=task, model=model, **{"device": "cpu", **options}))
    with sharing_workers() as scope:
        workers = ModelWorkers(scope, plan.model, plan.pool, ProgressDisplay(False))
        jobs = StoredJobs(workers, Store(Folder(Path("runs/discovery")), plan.identity(workers.model)))
        rows, drawn, floor, _ = prepare_rows(plan, workers)
        yield scored_rows(plan, rows, *score([drawn], jobs), *score([floor], jobs), jobs)


def column(pool: ScoredRows, header: str) -> list[str]:
    return [pool.distinct.rows[each.place].cells[header] for each in pool.examples]


def groups_of_draw(pool: ScoredRows, chosen: Sequence[int], seed: int) -> np.ndarray:
    """A draw runs only its own knockouts."""
    clusters = pool.sample.clusters[chosen]
    draw = replace(
        pool.sample, sketches=pool.sample.sketches[chosen], clusters=clusters, held_out=hold_out(clusters, seed)
    )
    return replace(pool, examples=[pool.examples[i] for i in chosen], sample=draw).find_groups(seed)[0]


def _draws(model: str, way: str, drawn: Mapping[str, Sequence[Example]], *mixes: Sequence[str]) -> Iterator[Row]:
    """Each mix has `EACH` examples of each of its kinds. A rewording's name goes on from its task's."""
    rows = [{field: getattr(e, field) for field in WAYS[way]} | {"kind": kind} for kind in drawn for e in drawn[kind]]
    with scored(rows, MODELS[model]) as pool:
        truth = np.array(column(pool, "kind"))
        for kinds in mixes:
            indices, splits = [], 0
            for seed in range(DRAWS):
                rng = np.random.default_rng(seed)
                chosen = np.concatenate([rng.permutation(np.flatnonzero(truth == kind))[:EACH] for kind in kinds])
                groups = groups_of_draw(pool, chosen, seed)
                indices.append(adjusted_rand_score(truth[chosen], groups))
                splits += groups.max() > 1
            name = f"{model}, {way}: {', '.join(kinds)}"
            if all(kind.startswith(kinds[0]) for kind in kinds):
                yield Row(f"{name}: draws that split", splits, "", 0)
            else:
                yield Row(f"{name}: mean index", np.mean(indices), "", least=0.8)


def mixes() -> Iterator[Row]:
    drawn = {name: examples(name, TUNED_ON + POOL)[TUNED_ON:] for name in TASKS}
    for way in WAYS:
        yield from _draws("GPT-2", way, drawn, TASKS, *([name] for name in TASKS))


def look_alikes() -> Iterator[Row]:
    drawn = {s.name: list(map(s.source, [random.Random(s.name)] * POOL)) for s in look_alikes_task().subtasks}
    differing = ("add", "first operand"), ("capital", "copy country")
    yield from _draws("SmolLM2", "pairs", drawn, *differing, ("add", "add in words"), ("capital", "capital colon"))


def planted() -> Iterator[Row]:
    """A and B share a mechanism and no token. B and C share all but one token, and no head."""
    task = planted_model.task()
    for way, fields in WAYS.items():
        by_circuit, by_text = [], []
        for seed in range(1, 11):
            drawn = [
                (subtask.name, next(task.candidates(subtask, i, seed=seed, blocks=1)))
                for i in range(40)
                for subtask in task.subtasks
            ]
            rows = [{field: getattr(e, field) for field in fields} for _, e in drawn]
            model, tokenizer = planted_model.model(seed=seed)
            groups = discover(rows, model, tokenizer=tokenizer, device="cpu", progress=False).summary["groups"]
            truth, prompts = [name == "C" for name, _ in drawn], [tuple(tokenizer.encode(e.clean)) for _, e in drawn]
            by_circuit.append(adjusted_rand_score(truth, groups))
            by_text.append(adjusted_rand_score(truth, text_parts(prompts, 2, seed)))
        yield Row(f"planted, {way}: least index against the mechanism, of 10", min(by_circuit), "", least=0.9)
        yield Row("  the greatest for the text in two clusters", max(by_text), "")


def addition() -> Iterator[Row]:
    with scored("addition", MODELS["SmolLM2"], n=24) as found:
        groups = found.find_groups(0)[0]
    cells, prompts = column(found, "earlier_subtask"), [each.pair.prompt_tokens[0] for each in found.examples]
    lengths, count = np.array([[len(prompt)] for prompt in prompts]), len(set(cells))
    yield Row(f"SmolLM2, {len(cells)} sums in {count} digit cells: groups found", groups.max(), "")
    yield Row("  their index against the cells", adjusted_rand_score(cells, groups), "")
    ways = {
        "scores": lambda seed: find_groups(
            replace(found.sample, held_out=hold_out(found.sample.clusters, seed)), seed, list, count
        ),
        "the text": lambda seed: text_parts(prompts, count, seed),
        "length": lambda seed: k_means(lengths, count, seed),
    }
    for name, cluster in ways.items():
        indices = [adjusted_rand_score(cells, cluster(seed)) for seed in range(10)]
        yield Row(f"  with {count} groups, by {name}: mean of 10 seeds", np.mean(indices), "")
        yield Row("    its standard deviation", np.std(indices, ddof=1), "")


def simulated() -> Iterator[Row]:
    """The test for a gap, on one cloud that is so wide that its halves share nothing."""
    rng = np.random.default_rng(0)
    shapes = {"normal": rng.normal, "uniform": lambda size: rng.uniform(-1.7, 1.7, size), "skewed": rng.exponential}
    for name, draw in shapes.items():
        splits = []
        for seed in range(200):
            n = int(rng.choice([40, 100, 300]))
            sketches, floor = (rng.normal(0, 0.05, (rows, 64)).astype(np.float32) for rows in (n, 20))
            sketches[:, 0] += 1
            floor[:, 0] += 1
            spread = draw(size=n)
            sketches[:, 1] += spread - spread.mean()
            sample = Sample(sketches, np.arange(n), hold_out(np.arange(n), seed), floor)
            splits.append(parts_with_gaps(sample, seed).max() > 1)
        yield Row(f"200 simulated {name} clouds: a gap found", 100 * np.mean(splits), "%", 5)
