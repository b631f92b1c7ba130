"""What every method needs: a model, pairs, what an ablated edge is given instead, and each pair's metric L.

kl          Σ KL(clean ‖ patched) over the answer's positions (the paper's equation 8). Ablation raises it.
joint-kl    The same sum, on pairs that continue with samples from the clean model.
logit-diff  logit(answer) − logit(wrong answer). Ablating an edge that helps lowers it.
prob-diff   P(accepted answers) − P(rejected answers). Ablating an edge that helps lowers it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.engine.batches import AnyNetwork, Batch, Runner, batches, mean_outputs
from edgewise.engine.pairs import Pair
from edgewise.errors import EdgewiseError
from edgewise.models.tensors import Buffers, FinalStream, Logits, Outputs, are_finite
from edgewise.progress import ProgressCallback, ignore_progress

Values = Float[Tensor, "... pair"]

ROUNDING = 1e-6  # of a probability in float32


@dataclass(frozen=True, eq=False)
class Target:
    """What a metric function is told about one example."""

    answer: Tensor
    """The answer's token ids, one for each row of the logits."""
    wrong_answer: Tensor
    """The wrong answer's token ids; the answer's own, if the example has none."""
    clean_logits: Logits


MetricFunction = Callable[[Tensor, Target], Tensor]
"""From one example's logits, [answer token, vocab], to one number, which is higher for a better answer."""


class Metric:
    """A metric on one batch. If it needs the clean run's final stream and is not given `clean`, it computes it."""

    def __init__(self, batch: Batch, clean: FinalStream | None) -> None:
        self.model, self.batch, self._clean = batch.model, batch, clean
        self.lengths = [len(pair.answer) for pair in batch.pairs]

    def __call__(self, final: FinalStream) -> Values:
        raise NotImplementedError

    def with_logits(self, final: FinalStream) -> tuple[Values, Logits]:
        return self(final), self.model.logits(final)

    def objective(self, final: FinalStream) -> Tensor:
        """A number whose gradient is that of L, summed over the pairs."""
        return self(final).sum()

    def is_flat(self) -> bool:
        """Whether a metric function has no gradient on the clean run. Named metrics are checked with the options."""
        return False

    @torch.no_grad()
    def clean_logits(self) -> Logits:
        final = self.model.final_stream(self.batch.clean, self.batch.packed) if self._clean is None else self._clean
        return self.model.logits(final)


@dataclass(frozen=True)
class MetricMaker:
    """A metric that is neither a name nor a function of one example."""

    on: Callable[[Batch, Tensor | None], Metric]


class _KL(Metric):
    def __init__(self, batch: Batch, clean: FinalStream | None) -> None:
        super().__init__(batch, clean)
        self.log_p = self.clean_logits().log_softmax(-1)
        self.p = self.log_p.exp()

    def __call__(self, final: FinalStream) -> Values:
        return self._of(self.model.logits(final).log_softmax(-1))

    def with_logits(self, final: FinalStream) -> tuple[Values, Logits]:
        logits = self.model.logits(final)
        return self._of(logits.log_softmax(-1)), logits

    def _of(self, log_q: Logits) -> Values:
        # KL = Σ p (eʳ − 1 − r) with r = log(q/p). No term is negative, and rounding in r enters only squared,
        # whereas −Σ p r carries noise of 1e-6, which is more than most single edges change.
        r = log_q - self.log_p
        terms = torch.where(r < 1, self.p * (r.expm1() - r), log_q.exp() - self.p * (1 + r))
        return torch.stack([part.sum(-1) for part in terms.sum(-1).split(self.lengths, -1)], -1)

    def objective(self, final: FinalStream) -> Tensor:
        logits = self.model.logits(final)
        return (logits * summing_to_zero(logits.detach().softmax(-1) - self.p, self.p)).sum()


def summing_to_zero(gradient: Logits, p: Logits) -> Logits:
    """Takes the rounding error out of the sum of a gradient for the logits, in place.

    A shift of all logits changes no probability, so that sum should be zero. But a softmax in float32 can add up to
    1 ± 3e-5, and in GPT-2 an edge shifts all logits by far more than it changes their differences.
    """
    return gradient.addcmul_(p, gradient.sum(-1, keepdim=True), value=-1)


class _LogitDifference(Metric):
    def __call__(self, final: FinalStream) -> Values:
        tokens = torch.tensor([pair.answer + pair.wrong for pair in self.batch.pairs], device=self.model.device)
        right, wrong = self.model.logits_of(final, tokens).unbind(-1)
        return right - wrong


class _ProbabilityDifference(Metric):
    def __call__(self, final: FinalStream) -> Values:
        by_pair = zip(self.model.logits(final).softmax(-1).unbind(-2), self.batch.pairs, strict=True)
        return torch.stack([p[..., list(x.right)].sum(-1) - p[..., list(x.wrong)].sum(-1) for p, x in by_pair], -1)


class CustomMetric(Metric):
    def __init__(self, function: MetricFunction, batch: Batch, clean: FinalStream | None) -> None:
        super().__init__(batch, clean)
        self.function, logits = function, self.clean_logits()
        ids = torch.zeros(0, dtype=torch.long, device=logits.device).new_tensor
        by_pair = zip(batch.pairs, logits.split(self.lengths), strict=True)
        self.targets = [Target(ids(pair.answer), ids(pair.wrong), rows) for pair, rows in by_pair]

    def __call__(self, final: FinalStream) -> Values:
        if final.ndim > 2:
            return torch.stack([self(variant) for variant in final])
        values = list(map(self.function, self.model.logits(final).split(self.lengths), self.targets))
        if not all(isinstance(value, Tensor) and value.numel() == 1 for value in values):
            raise EdgewiseError("A metric function must return a tensor of one number for each example.")
        return torch.stack([value.reshape(()) for value in values])

    def objective(self, final: FinalStream) -> Tensor:
        total = super().objective(final)
        if not total.requires_grad:
            raise EdgewiseError("The metric function has no gradient in the logits. Use the method exact.")
        return total

    @torch.enable_grad()
    def is_flat(self) -> bool:
        for target in self.targets:
            logits = target.clean_logits.clone().requires_grad_()
            value = self.function(logits, target).sum()
            if value.requires_grad and torch.autograd.grad(value, logits)[0].abs().max() > ROUNDING:
                return False
        return True


NAMED_METRICS = {"kl": _KL, "joint-kl": _KL, "logit-diff": _LogitDifference, "prob-diff": _ProbabilityDifference}


@dataclass(frozen=True, eq=False)
class Constant(Outputs):
    """The sources' mean outputs over some `pairs`, or zeros if there are none."""

    pairs: Sequence[Pair] = ()
    neurons: dict[Any, Any] = field(default_factory=dict)
    """The same for each site of neurons, once methods/neurons.py has needed it."""


@dataclass(frozen=True, eq=False)
class Experiment:
    model: AnyNetwork
    pairs: Sequence[Pair]
    metric: str | MetricFunction | MetricMaker
    batch_tokens: int
    constant: Outputs | None = None
    """Under zero or mean ablation, each source's ablated output, which is the same at every token."""
    scores_neurons: bool = False
    buffers: Buffers = field(default_factory=Buffers)
    """The working memory that all its runners share."""

    def ablating(self, ablation: str) -> "Experiment":
        """This experiment with `corrupted`, `zero` or `mean` ablation. The mean is over these pairs' clean tokens."""
        if ablation == "corrupted":
            return replace(self, constant=None)
        mean = mean_outputs(self.model, self.pairs[:1] if ablation == "zero" else self.pairs, self.batch_tokens)
        if ablation == "zero":
            return replace(self, constant=Constant(**vars(mean.map(torch.zeros_like))))
        return replace(self, constant=Constant(**vars(mean), pairs=self.pairs))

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

    def runner_on(self, batch: Batch, once: bool = False) -> Runner:
        """For runs with a weight on every edge. One that will run only `once` need not hold the ablated run."""
        return batch.runner(None if self.constant is None else self.ablated(batch), once, self.buffers)


class WithNodes(NamedTuple):
    """A batch's scores from a method that also scores neurons, or each source with all the edges out of it ablated."""

    edges: Tensor
    """[pair, edge]"""
    nodes: Tensor | None
    """[pair, source]"""
    neurons: Tensor | None = None
    """[pair, neuron], if the experiment `scores_neurons`."""


def edges_and_nodes(scores: Tensor | WithNodes) -> tuple[Tensor, Tensor | None]:
    """What a method's `score` returned. There are no nodes' scores if they are the sums of their edges'."""
    edges, nodes = scores[:2] if isinstance(scores, WithNodes) else (scores, None)
    return require_finite(edges, "edge scores"), nodes


def require_finite(values: Tensor, what: str) -> Tensor:
    if not are_finite(values):
        raise EdgewiseError(
            f"Some {what} are NaN or infinite, so none are given. The cause is a number too large for the "
            "dtype (use float32), damaged weights, or a metric function that is undefined here."
        )
    return values


def score_function(method: str) -> Callable[..., Any]:
    return import_module(f"edgewise.methods.{method.replace('-', '_')}").score
