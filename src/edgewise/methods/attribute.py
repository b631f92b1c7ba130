"""The experiment behind `attribute`, whose pairs are the rows of two tensors, and whose metric sees a whole output."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from edgewise.circuits.graph import Graph
from edgewise.engine.batches import AnyNetwork, Batch, default_batch_tokens
from edgewise.engine.pairs import UNKNOWN_CLASS, Pair
from edgewise.errors import EdgewiseError
from edgewise.methods.experiment import ROUNDING, Experiment, Metric, MetricMaker, score_function
from edgewise.methods.scoring import sum_blocks
from edgewise.models.classifiers.classifier import (
    EveryPosition,
    build_network,
    placed,
    precision_of,
    require_class_logits,
    require_one_class,
)
from edgewise.models.classifiers.network import Inputs
from edgewise.models.copies import unwrapped
from edgewise.models.decoder.tracing import trace_decoder
from edgewise.models.devices import device_of, precise_convolutions
from edgewise.models.loading.folders import classifier_kind
from edgewise.models.loading.language_model import dtype_in_memory, language_model_in
from edgewise.options.groups import ScoringOptions
from edgewise.progress import ignore_progress

Prepared = tuple[AnyNetwork, list[Pair], tuple[int, ...]]
"""The network, the pairs, and the shape of one example's output."""

_FIRST_ARGUMENTS = ("input_ids", "pixel_values")


@torch.inference_mode(False)
@torch.no_grad()
@precise_convolutions()
def score_tensors(
    module: Any,
    clean: Mapping[str, Any],
    corrupted: Mapping[str, Any],
    options: ScoringOptions,
    device: str | None,
    dtype: str | None,
    batch_tokens: int | None,
) -> tuple[Graph, NDArray[np.float64], NDArray[np.float64] | None]:
    """The graph, the edges' scores, and the nodes' if they are not the sums of those.

    `module` is a PyTorch module, or the language model that a `PatchableModel` has traced already.
    """
    both, place, prepare = _joined(clean, corrupted), device_of(device) if device else None, _decoder
    if isinstance(module, nn.Module):
        module = unwrapped(module)
        if not callable(options.metric):
            require_one_class(module)
        is_encoder = classifier_kind(module) and not EveryPosition.fits(module)
        prepare = _network if both.values.is_floating_point() or is_encoder else _decoder
    network, pairs, shape = prepare(module, both, options, place, dtype)
    metric = (
        MetricMaker(partial(_OutputMetric, options.metric, len(pairs), shape)) if callable(options.metric) else "kl"
    )
    experiment = Experiment(network, pairs, metric, batch_tokens or default_batch_tokens(network))
    score = partial(score_function(options.method_name), options=options)
    node_sums: list[NDArray[np.float64]] = []

    def add_nodes(_pairs: object, _scores: Tensor, _profiles: Tensor | None, nodes: Tensor | None) -> None:
        node_sums.extend([] if nodes is None else [nodes.sum(0).cpu().double().numpy()])

    (total,) = sum_blocks(experiment.ablating(options.ablation), score, ignore_progress, on_batch=add_nodes)
    nodes = np.sum(node_sums, axis=0) / len(pairs) if node_sums else None
    return network.graph, total[0].double().numpy() / len(pairs), nodes


def _joined(clean: Mapping[str, Any], corrupted: Mapping[str, Any]) -> Inputs:
    """The clean rows, and then the corrupted ones."""
    first = next((name for name in _FIRST_ARGUMENTS if name in clean), None)
    if first is None or clean.keys() != corrupted.keys():
        raise EdgewiseError("As mappings, `clean` and `corrupted` need the same keys, with input_ids or pixel_values.")
    joined = {}
    for name in clean:
        if not all(isinstance(x, Tensor | np.ndarray) for x in (clean[name], corrupted[name])):
            raise EdgewiseError(f"`clean` and `corrupted` must be tensors, and one is a {type(clean[name]).__name__}.")
        a, b = (x if isinstance(x, Tensor) else torch.tensor(x) for x in (clean[name], corrupted[name]))
        if a.shape != b.shape or a.ndim < 2 or not a.numel() or a.is_floating_point() != b.is_floating_point():
            raise EdgewiseError(
                "`clean` and `corrupted` need one shape and kind of number, with a row for each example. They are "
                f"{list(a.shape)} of {a.dtype} and {list(b.shape)} of {b.dtype}."
            )
        if name == "attention_mask" and not torch.equal(a, b.to(a)):
            raise EdgewiseError("The two attention masks differ. Make each corrupted text as long as its clean one.")
        joined[name] = torch.cat([a, b.to(a)]).detach()
    return Inputs(joined.pop(first), joined)


def _network(module: Any, both: Inputs, options: ScoringOptions, place: Any, dtype: str | None) -> Prepared:
    n, probes = len(both.values) // 2, both[[0] * 4]
    generator, is_text = torch.Generator().manual_seed(0), not both.values.is_floating_point()
    if is_text:
        _require_known_tokens(both.values, len(module.get_input_embeddings().weight))
    draw = partial(torch.randint, int(both.values.max()) + 1) if is_text else torch.randn
    probes = Inputs(draw(probes.values.shape, generator=generator), probes.keywords)
    network, _ = build_network(module, probes, place, precision_of(module, dtype), options.layer_nodes)
    like = network.zeros()
    network.feed = lambda rows: placed(both[[tokens[0] for tokens, _ in rows]], like)
    if not callable(options.metric):
        require_class_logits(network)
    if is_text and options.ablation == "mean" and not both.keywords.get("attention_mask", like + 1).all():
        raise EdgewiseError("Under mean ablation, padding would count toward the mean. Give texts of one length.")
    length = both.values.shape[1] if is_text else 1  # a pair's tokens are its row's number, as often as it has tokens
    pairs = [Pair(i, (i,) * length, (n + i,) * length, (UNKNOWN_CLASS,)) for i in range(n)]
    return network, pairs, network.output_shape


def _decoder(module: Any, both: Inputs, options: ScoringOptions, place: Any, dtype: str | None) -> Prepared:
    """A function is given the logits at every position, so all are scored."""
    has_head, ids = isinstance(module, nn.Module) and EveryPosition.fits(module), both.values
    is_padded = has_head and module.config.pad_token_id in ids[:, -1].tolist()
    if (
        ids.ndim != 2
        or ids.is_floating_point()
        or is_padded
        or both.keywords.keys() - {"attention_mask"}
        or not all(map(torch.all, both.keywords.values()))
    ):
        raise EdgewiseError(
            "A decoder takes token ids as [example, position], with no padding. Give rows of one length."
        )
    if options.layer_nodes:
        raise EdgewiseError("`layer_nodes` joins the channels of an MLP or a CNN. A transformer's nodes are heads.")
    if not isinstance(module, nn.Module):
        source, transformer = module.source, module.transformer
        width = transformer.logits(transformer.zeros(1, transformer.d_model).to(transformer.dtype)).shape[-1]
    else:
        source = EveryPosition(module) if has_head else language_model_in(module)
        precision = getattr(torch, dtype) if dtype else dtype_in_memory(source, options.is_exact)
        is_own = not dtype and precision == source.get_input_embeddings().weight.dtype  # an adapter may be wider
        found = trace_decoder(source, place, None if is_own else precision)
        transformer, width = found.transformer, found.logits.shape[-1]
    transformer.require_room(ids.shape[1])
    _require_known_tokens(ids, len(source.get_input_embeddings().weight))
    n_scored = ids.shape[1] if callable(options.metric) and not has_head else 1
    rows = zip(*(half.tolist() for half in ids.chunk(2)), strict=True)
    pairs = [Pair(i, tuple(a), tuple(b), (UNKNOWN_CLASS,) * n_scored) for i, (a, b) in enumerate(rows)]
    return transformer, pairs, (width,) if has_head else (n_scored, width)


def _require_known_tokens(ids: Tensor, vocab: int) -> None:
    if ids.min() < 0 or ids.max() >= vocab:
        raise EdgewiseError(f"The token ids run from {ids.min()} to {ids.max()}, and the model has {vocab:,} tokens.")


class _OutputMetric(Metric):
    """The function may hold a label for each example, so a batch's rows stand in their own places, among zeros."""

    def __init__(
        self, function: Callable[..., Any], n: int, shape: tuple[int, ...], batch: Batch, clean: Tensor | None
    ) -> None:
        super().__init__(batch, clean)
        self._function, self._n, self._shape = function, n, shape

    def __call__(self, final: Tensor) -> Tensor:
        return torch.stack(list(map(self, final))) if final.ndim > 2 else self._of(self.model.logits(final))

    def objective(self, final: Tensor) -> Tensor:
        if not (total := super().objective(final)).requires_grad:
            raise EdgewiseError("The metric function has no gradient in the output. Use the method exact.")
        return total

    @torch.enable_grad()
    def is_flat(self) -> bool:
        logits = self.clean_logits().clone().requires_grad_()
        return bool(torch.autograd.grad(self._of(logits).sum(), logits)[0].abs().max() <= ROUNDING)

    def _of(self, logits: Tensor) -> Tensor:
        rows = torch.tensor([pair.index for pair in self.batch.pairs], device=logits.device)
        own = logits.reshape(len(rows), -1)[:, -math.prod(self._shape) :]  # a single output follows a logit of 0
        whole = own.new_zeros(self._n, own.shape[1]).index_copy(0, rows, own).view(self._n, *self._shape)
        output: Any = whole.view_as(whole)
        output.logits = whole  # so that a function that was written for Hugging Face's output works too
        values = self._function(output)
        if not isinstance(values, Tensor) or values.numel() != self._n:
            given = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise EdgewiseError(
                f"The metric must give one number for each of the {self._n:,} examples, and gave {given}."
            )
        return values.reshape(self._n)[rows]
