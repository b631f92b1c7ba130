"""Scoring one subtask: the unit of work, and of what a run stores."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from time import perf_counter

import numpy as np

from edgewise.circuits.blocks import Blocks
from edgewise.circuits.graph import Graph, Indices
from edgewise.patching.attribution import attribute
from edgewise.patching.exact import layers_to_run, patch_exactly
from edgewise.patching.experiment import Advance
from edgewise.patching.pairs import Pair
from edgewise.runs.folder import Json
from edgewise.studies.progress import part
from edgewise.studies.records import Scored
from edgewise.studies.sampling import Sample
from edgewise.studies.settings import Scoring


def score(sample: Sample, advance: Advance) -> Scored:
    scoring, subtask = sample.setup.scoring, sample.subtask
    asked = len(sample.indices) if scoring.accuracy_n is None else scoring.accuracy_n
    asked = min(asked, subtask.size or asked)
    answering = asked / (asked + 5 * len(sample.indices))  # roughly its share of the time
    answers = sample.answers(range(asked), part(advance, answering))

    started = perf_counter()
    pairs, left_out = sample.pairs()
    blocks = _scores(sample, pairs, part(advance, 1 - answering)) if pairs else None
    record: Json = {
        "name": subtask.name,
        "weight": subtask.weight,
        "labels": subtask.labels,
        "seconds": perf_counter() - started,
        "drawn": len(sample.indices),
        "left_out": left_out,
        "pairs": [asdict(pair) for pair in pairs],
        "responses": [
            {
                "prompt": example.clean,
                "answer": example.answer,
                "response": response.text,
                "tokens": len(response.tokens),
                "extracted": response.grade.answer,
                "correct": response.grade.correct,
            }
            for example, response in answers
        ],
    }
    return Scored(blocks or Blocks(np.zeros((0, 0), np.float32), np.zeros(0, np.int64)), record)


def _scores(sample: Sample, pairs: Sequence[Pair], advance: Advance) -> Blocks:
    scoring, experiment = sample.setup.scoring, sample.setup.experiment(pairs)
    if scoring.method == "exact":
        sums = patch_exactly(experiment, edges_of(scoring, experiment.model.graph), sample.blocks, advance)
    else:
        sums = attribute(experiment, scoring.steps if scoring.method == "eap-ig" else None, sample.blocks, advance)
    counts = np.bincount([pair.index % sample.blocks for pair in pairs], minlength=sample.blocks)
    means = sums.numpy()[counts > 0] / counts[counts > 0, None]
    return Blocks(means.astype(np.float32), counts[counts > 0] // scoring.samples)


def edges_of(scoring: Scoring, graph: Graph) -> Indices:
    return graph.edge_numbers(scoring.edges) if scoring.edges else np.arange(graph.n_edges)


def exact_seconds(samples: Sequence[Sample]) -> float:
    """How long exact patching will take, from a few of its edges on the first examples."""
    first, setup = samples[0], samples[0].setup
    trial = Sample(
        replace(setup, scoring=replace(setup.scoring, examples="all")), first.task, first.subtask, first.indices[:8]
    )
    pairs, graph = trial.pairs()[0], setup.model.transformer.graph
    if not pairs:
        return 0.0
    edges, experiment = edges_of(setup.scoring, graph), setup.experiment(pairs)
    # Neighbouring edges share a layer and so a batch, as they will in the run itself.
    tried = np.sort(edges)[len(edges) // 2 :][:24]
    seconds = []
    for chosen in tried[:0], tried:
        started = perf_counter()
        patch_exactly(experiment, chosen, 1)
        seconds.append(perf_counter() - started)
    per_layer = max(seconds[1] - seconds[0], 0) / layers_to_run(graph, tried).sum()
    examples = sum(len(sample.indices) for sample in samples) / len(trial.indices)
    return float((seconds[0] + per_layer * layers_to_run(graph, edges).sum()) * examples)
