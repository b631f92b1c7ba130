"""Activation patching: the corrupted run, with one activation taken from the clean run.

    recovery = mean[ L(patched) − L(corrupted) ] / mean[ L(clean) − L(corrupted) ]

The stream is patched where each layer reads it, one column at a time. A column is a position from the first difference
on. If the pairs differ in structure, it is one of the task's named spans, or else a part of the prompt (see
engine/positions.py). A head's output, or that of a sublayer which looks across tokens and is not split, is patched at
the swap, which is every position where the two prompts differ, and at the prediction.

The corrupted prompt runs as it was written, and each clean token's activation goes to its counterpart there. Where
several clean tokens stand against one corrupted token, only the last has a place, and the others are not patched.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from statistics import mode

import numpy as np
import torch

from edgewise.engine.batches import Batch
from edgewise.engine.pairs import Pair
from edgewise.engine.positions import Column, TokenNames, parts_of, share_spans, span_columns, swapped_positions
from edgewise.methods.experiment import Experiment, require_finite
from edgewise.models.decoder.patching import Donations, patch_mixers, patch_stream
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.tokenizer import Tokenizer
from edgewise.progress import ProgressCallback, ignore_progress
from edgewise.stats.estimates import PatchedExample, PatchingResult, Recovery
from edgewise.text import around_difference

BatchStore = Callable[[object, Callable[[], np.ndarray]], np.ndarray]
"""Is given what a batch's values depend on and a function that computes them. It may return stored values instead."""
_MOST_CHARACTERS = 160  # of the prompt that is shown as an example


@torch.no_grad()
def patch_activations(
    experiment: Experiment,
    tokenizer: Tokenizer,
    on_progress: ProgressCallback = ignore_progress,
    by_part: bool = False,
    store: BatchStore = lambda _, compute: compute(),
    spans: Mapping[Pair, TokenNames] | None = None,
) -> PatchingResult:
    pairs, graph = experiment.pairs, experiment.model.graph
    parts = _parts(pairs, by_part, spans)
    columns = list(parts.values()) if parts else _position_columns(pairs)
    patched_at = {pair: [column[i] for column in columns] for i, pair in enumerate(pairs)}
    values, cluster_ids = [], list[int]()
    for batch in experiment.batches(on_progress):
        inputs = [batch.pairs, [patched_at[pair] for pair in batch.pairs]]
        values.append(store(inputs, partial(_patch_batch, experiment, batch, patched_at, batch.on_progress)))
        cluster_ids += [pair.cluster for pair in batch.pairs]
    clusters = np.unique(cluster_ids)[:, None] == cluster_ids
    clean, corrupted, *patched = np.hstack(values)
    nodes = [graph.mixers_in(layer) for layer in range(graph.n_layers)]
    sizes = [n for names in nodes for n in (len(columns), len(names), len(names))]
    gains = np.split(patched - corrupted, np.cumsum(sizes)[:-1])
    stream, swap, prediction = (_recovery(gains[i::3], clean - corrupted, clusters) for i in range(3))
    spelt = [tokenizer.spellings(pair.clean) for pair in pairs]
    positions, tokens = zip(*(_commonest(pairs, spelt, column) for column in columns), strict=True)
    return PatchingResult(
        n=len(pairs),
        clean=clean.mean(),
        corrupted=corrupted.mean(),
        difference_error=float(_standard_error(clean - corrupted, clusters)),
        positions=list(positions),
        tokens=list(tokens),
        metric=experiment.metric if isinstance(experiment.metric, str) else None,
        example=_example_of(pairs[0], tokenizer),
        parts=list(parts) or None,
        spans=[_commonest_span(pairs, column, spans) for column in columns] if spans and not parts else None,
        stream=stream,
        heads={"swap": swap, "prediction": prediction},
        nodes=None if all(".h" in name for names in nodes for name in names) else nodes,
    )


def _parts(pairs: Sequence[Pair], by_part: bool, spans: Mapping[Pair, TokenNames] | None) -> dict[str, Column]:
    """There are none if single positions line up, since those say more."""
    if spans and (by_part or not share_spans(pairs, spans)):
        return span_columns(pairs, spans)
    return parts_of(pairs) if by_part else {}


def _commonest_span(pairs: Sequence[Pair], column: Column, spans: Mapping[Pair, TokenNames]) -> str:
    return mode(spans[pair][at] for pair, positions in zip(pairs, column, strict=True) for at in positions)


def _position_columns(pairs: Sequence[Pair]) -> list[Column]:
    """A column for each position, counted from the prompt's end. A pair that is too short has no token in it."""
    first, stop = min(p.start - p.prompt_length for p in pairs), max(len(p.answer) for p in pairs) - 1
    return [
        [[at] if 0 <= (at := pair.prompt_length + position) < len(pair.clean) else [] for pair in pairs]
        for position in range(first, stop)
    ]


def _patch_batch(
    experiment: Experiment, batch: Batch, patched_at: Mapping[Pair, list[list[int]]], on_progress: ProgressCallback
) -> np.ndarray:
    """The metric [run, pair] of the clean run, the corrupted run, and each layer's patched streams and heads."""
    model = batch.model
    assert isinstance(model, Transformer)
    clean, other = model.record(batch.clean, batch.packed), batch.unaligned
    corrupted = model.record(other.embedding, other.packed) if other else model.record(batch.corrupted, batch.packed)
    metric, n_layers = experiment.metric_on(batch, clean.final_stream()), batch.model.graph.n_layers
    columns = _donations(batch, patched_at.__getitem__)
    places = _donations(batch, lambda p: [swapped_positions(p), list(range(p.prompt_length - 1, len(p.clean)))])
    values = [metric(torch.stack([clean.final_stream(), corrupted.final_stream()]))]
    for layer in range(n_layers):
        streams = patch_stream(corrupted, clean, layer, columns, batch.variants)
        mixers = (patch_mixers(corrupted, clean, layer, place, batch.variants) for place in places)
        values += map(metric, chain(streams, *mixers))
        on_progress(2 * (n_layers - layer) / (n_layers * (n_layers + 1)))
    return require_finite(torch.cat(values), "values of the metric").cpu().double().numpy()


def _donations(batch: Batch, positions_of: Callable[[Pair], list[list[int]]]) -> Donations:
    """A patch of the batch's corrupted tokens for each list of clean positions that `positions_of` gives."""
    by_pair = [
        [[at in positions for at in range(pair.start, len(pair.clean))] for positions in positions_of(pair)]
        for pair in batch.pairs
    ]
    masks = np.hstack(by_pair)
    n_tokens, donors = masks.shape[1], np.arange(masks.shape[1])
    if batch.unaligned:
        donors = np.full(len(batch.unaligned.embedding), -1)
        np.maximum.at(donors, batch.unaligned.places.cpu().numpy(), np.arange(n_tokens))
    return torch.from_numpy(np.where(masks[:, donors], donors, -1))


def _recovery(gains: Sequence[np.ndarray], whole: np.ndarray, clusters: np.ndarray) -> Recovery:
    """From each layer's gains [patch, pair]. The error is that of a ratio of two means, by the delta method."""
    scale = whole.mean() or np.nan
    ratios = [gain.mean(-1) / scale for gain in gains]
    residuals = (gain - ratio[:, None] * whole for gain, ratio in zip(gains, ratios, strict=True))
    errors = [(_standard_error(residual, clusters) / abs(scale)).tolist() for residual in residuals]
    return Recovery(recovery=[ratio.tolist() for ratio in ratios], error=errors)


def _standard_error(values: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """The error of a mean over pairs. `clusters` [cluster, pair] marks the pairs that are not independent."""
    sums, count = (values - values.mean(-1, keepdims=True)) @ clusters.T, len(clusters)
    return np.asarray(np.linalg.norm(sums, axis=-1) / values.shape[-1] * np.sqrt(count / ((count - 1) or np.nan)))


def _commonest(pairs: Sequence[Pair], spelt: Sequence[Sequence[str]], column: Column) -> tuple[int, str]:
    """The commonest position of the column's last token, and the commonest such token's text."""
    ends = [
        (pair, texts, positions[-1]) for pair, texts, positions in zip(pairs, spelt, column, strict=True) if positions
    ]
    return mode(at - pair.prompt_length for pair, _, at in ends), mode(texts[at] for _, texts, at in ends)


def _example_of(pair: Pair, tokenizer: Tokenizer) -> PatchedExample:
    prompt, other = pair.prompt_tokens
    clean, corrupted = around_difference(tokenizer.decode(prompt), tokenizer.decode(other), _MOST_CHARACTERS)
    answer = tokenizer.decode(pair.answer, prompt)
    wrong = None if pair.right else tokenizer.decode(pair.wrong, prompt)  # under prob-diff, it is a set of tokens
    wrong = wrong if wrong and wrong != answer else None
    return PatchedExample(clean=clean, corrupted=corrupted, answer=answer, wrong_answer=wrong)
