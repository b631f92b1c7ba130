"""What every method needs: a model, pairs, a metric, and what an ablated edge is given instead."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgewise.engine.batches import Batch, batches, chunks
from edgewise.engine.pairs import Pair
from edgewise.errors import EdgewiseError
from edgewise.methods.metrics import NAMED_METRICS, CustomMetric, Metric, MetricFunction, MetricMaker
from edgewise.models.networks.network import Network
from edgewise.models.packing import PackedBatch
from edgewise.models.tensors import FinalStream
from edgewise.models.transformer import Outputs, Transformer
from edgewise.progress import ProgressCallback, ignore_progress


@dataclass(frozen=True, eq=False)
class Experiment:
    model: Transformer | Network
    pairs: Sequence[Pair]
    metric: str | MetricFunction | MetricMaker
    batch_tokens: int
    constant: Outputs | None = None
    """Under zero or mean ablation, each source's ablated output, which is the same at every token."""
    subtask: str = ""
    """The name of the pairs' subtask, for a method's random seeds."""

    def ablating(self, ablation: str) -> "Experiment":
        """This experiment with `corrupted`, `zero` or `mean` ablation. The mean is over these pairs' clean tokens."""
        if ablation == "corrupted":
            return replace(self, constant=None)
        if ablation == "zero":
            return replace(self, constant=self._mean_outputs(self.pairs[:1]).map(torch.zeros_like))
        return replace(self, constant=self._mean_outputs(self.pairs))

    def batches(self, on_progress: ProgressCallback = ignore_progress) -> Iterator[Batch]:
        return batches(self.model, self.pairs, self.batch_tokens, on_progress, cache=self.constant is None)

    def metric_on(self, batch: Batch, clean: FinalStream | None = None) -> Metric:
        metric = self.metric
        if isinstance(metric, MetricMaker):
            return metric.on(batch, clean)
        return CustomMetric(metric, batch, clean) if callable(metric) else NAMED_METRICS[metric](batch, clean)

    @cached_property
    def is_metric_flat(self) -> bool:
        """Whether the metric has no gradient on the clean run of any pair."""
        return all(self.metric_on(batch).is_flat() for batch in self.batches())

    def ablated(self, batch: Batch) -> Outputs:
        """What each source gives to an ablated edge."""
        if self.constant is None:
            return batch.run_corrupted()[0]
        return self.constant.map(lambda x: x.expand(len(batch.clean), *x.shape[1:]))

    def _mean_outputs(self, pairs: Sequence[Pair]) -> Outputs:
        shares = self._shares_of_mean(pairs)
        return reduce(lambda total, share: total.map(torch.add, share), shares)

    def _shares_of_mean(self, pairs: Sequence[Pair]) -> Iterator[Outputs]:
        model, count = self.model, sum(len(pair.clean) for pair in pairs)
        if isinstance(model, Network):  # one pair at a time, so that no padding is counted
            for batch in batches(model, pairs, 0, ignore_progress, cache=False):
                weight = len(batch.pairs[0].clean) / count
                yield batch.run(batch.clean)[0].map(model.mean_of).map(partial(torch.mul, other=weight))
            return
        for rows in chunks((pair.clean for pair in pairs), len, self.batch_tokens):
            packed = PackedBatch(rows, [0] * len(rows), (), list(map(len, rows)), model.device)
            outputs, _ = model.run(model.embed(packed.tokens, packed), packed)
            yield outputs.map(lambda x: x.sum(0, keepdim=True) / count)


class WithNodes(NamedTuple):
    """A batch's scores from a method that scores each source as a whole, with all the edges out of it ablated."""

    edges: Tensor
    """[pair, edge]"""
    nodes: Tensor
    """[pair, source]"""


def edges_and_nodes(scores: Tensor | WithNodes) -> tuple[Tensor, Tensor | None]:
    """What a method's `score` returned. There are no nodes' scores if they are the sums of their edges'."""
    edges, nodes = scores if isinstance(scores, WithNodes) else (scores, None)
    return require_finite(edges, "edge scores"), nodes


def require_finite(values: Tensor, what: str) -> Tensor:
    if not values.isfinite().all():
        raise EdgewiseError(
            f"Some {what} are NaN or infinite, so none are given. The cause is a number too large for the "
            "dtype (use float32), damaged weights, or a metric function that is undefined here."
        )
    return values


def score_function(method: str) -> Callable[..., Any]:
    return import_module(f"edgewise.methods.{method.replace('-', '_')}").score
