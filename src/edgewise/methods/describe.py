"""Describing nodes on some pairs, in three steps.

1. One backward pass estimates each node's effect at each token, and so the place where it acts most.
2. Each node is patched exactly: whole, for the output alone, and at that place alone (nodes.py).
3. Each head's attention is read from the token of that place at which it acts most.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgewise.engine.batches import Batch, chunks
from edgewise.engine.nodes import NodePatches, node_of
from edgewise.engine.pairs import Pair
from edgewise.engine.protocol import Engine
from edgewise.methods.experiment import Experiment, require_finite
from edgewise.methods.interventions import run_alone
from edgewise.methods.neurons import reading_ablated
from edgewise.methods.nodes import Prediction, Reading
from edgewise.models.decoder.neurons import Site, neurons_of
from edgewise.models.tensors import FinalStream
from edgewise.progress import ProgressCallback, ignore_progress, progress_share
from edgewise.stats.descriptions import Measured, Named, NodeDescription, TopTokens, describe_node, places_of

Measures = Mapping[str, Mapping[Pair, Measured]]
"""By the node and the pair."""


class _Patched(NamedTuple):
    batch: Batch
    patches: NodePatches
    prediction: Prediction
    clean: Reading
    gaps: Tensor

    @staticmethod
    def of(experiment: Experiment, batch: Batch, sites: Sequence[Site]) -> "_Patched":
        with reading_ablated(experiment, batch, sites) as neurons:
            if experiment.constant is None:
                ablated, final = batch.run_corrupted()
            else:
                ablated, final = experiment.ablated(batch), next(run_alone(experiment, batch, []))[0]
        patches = NodePatches.of(batch, ablated, neurons)
        prediction = Prediction(batch.pairs, *map(batch.model.logits, (patches.clean, final)))
        clean, corrupted = (prediction.read(batch.model, each) for each in (patches.clean, final))
        return _Patched(batch, patches, prediction, clean, clean.lead - corrupted.lead)

    def effects(self, final: FinalStream) -> Tensor:
        return self.clean.lead - self.prediction.read(self.batch.model, final).lead


@torch.inference_mode(False)
@torch.no_grad()
def describe_nodes(
    engine: Engine,
    experiments: Sequence[Experiment],
    nodes: Sequence[str],
    named: Mapping[Pair, Named],
    on_progress: ProgressCallback = ignore_progress,
) -> list[NodeDescription]:
    """Over the pairs of all the `experiments`, which are several where each subtask has a mean to ablate with."""
    pairs, gaps = [pair for each in experiments for pair in each.pairs], dict[Pair, float]()
    measures = {node: defaultdict[Pair, Measured](Measured) for node in nodes}
    model, sources = experiments[0].model, experiments[0].model.graph.sources
    sites = list({neurons_of(model).locate(node)[0]: None for node in nodes if node not in sources})
    in_order = sorted(nodes, key=lambda node: sources.index(node if node in sources else node_of(node)))

    def patched(share: float) -> Iterator[_Patched]:
        for each in experiments:
            step = progress_share(on_progress, share * len(each.pairs) / len(pairs))
            yield from (_Patched.of(each, batch, sites) for batch in each.batches(step))

    for run in patched(0.7):
        gaps |= zip(run.batch.pairs, require_finite(run.gaps, "logits").tolist(), strict=True)
        if named[pairs[0]].tokens:  # a classifier's input is shown whole
            _estimate_by_token(run, in_order, measures)
        _patch_whole(run, in_order, measures, engine)
    of_pairs, places = [named[pair] for pair in pairs], {}
    for node in in_order:
        if found := places_of([measures[node][pair].by_token for pair in pairs], of_pairs):
            places[node] = found[0].name
    is_one_batch = len(run.batch.pairs) == len(pairs)
    for each in () if not places else [run] if is_one_batch else patched(0.3):
        _patch_at_places(each, places, named, measures)
    _read_attention(engine, pairs, places, named, measures, experiments[0].batch_tokens)
    on_progress(0.3 * (is_one_batch or not places))
    lowered = np.array([gaps[pair] for pair in pairs])
    return [describe_node(node, [measures[node][pair] for pair in pairs], of_pairs, lowered) for node in nodes]


def _estimate_by_token(run: _Patched, nodes: Sequence[str], measures: Measures) -> None:
    if (estimates := run.patches.by_token(nodes, lambda final: run.effects(final).sum())) is None:
        return
    for pair, own in zip(run.batch.pairs, estimates.cpu().double().split(run.batch.lengths.tolist(), 1), strict=True):
        for node, row in zip(nodes, own.numpy(), strict=True):
            measures[node][pair].by_token = np.pad(row, (len(pair.clean) - len(row), 0))


def _patch_whole(run: _Patched, nodes: Sequence[str], measures: Measures, engine: Engine) -> None:
    for node, whole in zip(nodes, chain.from_iterable(run.patches.each(nodes)), strict=True):
        lead, logits = run.prediction.read(run.batch.model, torch.stack([whole, run.patches.direct(node)]))
        effects = (run.clean.lead - require_finite(lead, "logits")).tolist()
        listed, sizes, is_right, is_wrong = (x.tolist() for x in run.prediction.tokens_of(run.clean.logits - logits))
        for i, pair in enumerate(run.batch.pairs):
            own = measures[node][pair]
            own.effect, own.direct = effects[0][i], effects[1][i]
            for way in False, True:
                both = zip(listed[way][i], sizes[way][i], is_right[way][i], is_wrong[way][i], strict=True)
                own.tokens[way] = [
                    TopTokens(dict(zip(map(engine.spelling, tokens), by, strict=True)), right, wrong)
                    for tokens, by, right, wrong in both
                ]


def _patch_at_places(run: _Patched, places: Mapping[str, str], named: Mapping[Pair, Named], measures: Measures) -> None:
    batch = run.batch
    names = np.hstack([named[pair].places[-length:] for pair, length in zip(batch.pairs, batch.lengths, strict=True)])
    amounts = torch.from_numpy(np.array(list(places.values()))[:, None] == names).to(batch.model.zeros())
    effects = torch.cat(list(map(run.effects, run.patches.each(list(places), amounts))))
    for node, of_node in zip(places, effects.tolist(), strict=True):
        for pair, effect in zip(batch.pairs, of_node, strict=True):
            measures[node][pair].effect_there = effect


def _read_attention(
    engine: Engine,
    pairs: Sequence[Pair],
    places: Mapping[str, str],
    named: Mapping[Pair, Named],
    measures: Measures,
    batch_tokens: int,
) -> None:
    heads = [node for node in engine.head_names() if node in places]
    for some in chunks(pairs, lambda pair: len(pair.clean), 4 * batch_tokens) if heads else ():  # nothing is kept
        asked = {}
        for head, (row, pair) in ((head, each) for head in heads for each in enumerate(some)):
            by_token, is_there = measures[head][pair].by_token, np.array(named[pair].places) == places[head]
            if by_token is not None and is_there.any():
                asked[head, pair] = row, int(np.where(is_there, np.abs(by_token), -1).argmax())
        queries = list(dict.fromkeys(asked.values()))
        patterns = engine.attention_from(some, queries, heads) if queries else {}
        for (head, pair), query in asked.items():
            measures[head][pair].pattern = patterns[head][queries.index(query), : query[1] + 1].double().numpy()
