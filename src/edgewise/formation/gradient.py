"""The gradient of the training loss: that of `AttentionOnly.forward` under cross-entropy.

A GPU takes it by autograd, since a step there waits on launches and not on arithmetic. A CPU does less work:

1. What layer 0 reads depends on token and position alone, so its q, k and v are computed once for each such pair.
2. A norm's gain and bias, and attention's scale, are folded into the product after the norm, once a step.
   The values' bias passes through attention unchanged, and joins the output's. The keys' changes no pattern.
   Whatever writes to the stream is centred, which leaves a norm only its scaling.
3. Each thread takes a part of the batch through `backward.py`, for the gradients of the tables and the folded weights.
4. Autograd takes those back to the model's own weights.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.nn import functional

from edgewise.formation.backward import EPS, Key, Passes
from edgewise.models.attention_only import AttentionOnly

_MATRICES = "qkv", "out", "unembedding"

AddGradient = Callable[[Tensor, Tensor], None]
"""Adds to each weight's `grad` that of Σ shares · loss, given `tokens` [row, context + 1] and `shares`."""


@contextmanager
def gradients_of(model: AttentionOnly) -> Iterator[AddGradient]:
    """On a CPU, with as many threads as PyTorch would use for one product. A step's are too small to share well."""
    if model.device.type != "cpu":
        yield partial(add_by_autograd, model)
        return
    count = torch.get_num_threads()
    weights = {key: x.new_empty(x.shape) for key, x in _with_transposes(_fold(model)).items()}
    passes = [Passes(model.config, weights) for _ in range(count)]
    try:
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(count, "", torch.set_num_threads, (1,)) as threads:
            torch.set_num_threads(1)  # or its idle threads would spin beside these
            yield partial(_add_in_parts, model, weights, passes, threads)
    finally:
        torch.set_num_threads(count)


def add_by_autograd(model: AttentionOnly, tokens: Tensor, shares: Tensor) -> None:
    # One-hot products, since on CUDA a lookup's gradient may be summed in no fixed order, and a run would not repeat.
    one_hot = functional.one_hot(tokens, model.config.vocab_size).to(shares.dtype)
    logits = model.finish(one_hot[:, :-1] @ model.embedding.weight + model.positions.weight)
    (logits.log_softmax(-1) * one_hot[:, 1:] * -shares[..., None]).sum().backward()


def _add_in_parts(
    model: AttentionOnly, weights: dict[Key, Tensor], passes: list[Passes], threads: ThreadPoolExecutor, *batch: Tensor
) -> None:
    folded = _fold(model)
    for key, weight in _with_transposes(folded).items():
        weights[key].copy_(weight)
    parts = ([part.numpy() for part in whole.chunk(len(passes))] for whole in batch)
    totals = list(threads.map(Passes.gradient, passes, *parts))
    torch.autograd.backward(list(folded.values()), [torch.as_tensor(sum(t[key] for t in totals)) for key in folded])


def _with_transposes(folded: dict[Key, Tensor]) -> dict[Key, Tensor]:
    weights = {key: weight.detach() for key, weight in folded.items()}
    return weights | {(f"transposed {name}", i): x.T for (name, i), x in weights.items() if name in _MATRICES}


def _fold(model: AttentionOnly) -> dict[Key, Tensor]:
    def through(norm: nn.Module, reader: nn.Linear) -> tuple[Tensor, Tensor]:
        if isinstance(norm, nn.LayerNorm):
            return reader.weight * norm.weight, reader(norm.bias)
        return reader.weight, reader.bias

    def centred(x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if model.config.norm else x

    folded: dict[Key, Tensor] = {}
    for i, layer in enumerate(model.layers):
        (q, k, v), (q_bias, _, v_bias) = (x.chunk(3) for x in through(layer.norm, layer.qkv))
        folded["qkv", i], folded["q bias", i] = torch.cat([q * layer.scaling, k, v]).T, q_bias * layer.scaling
        folded["out", i], folded["out bias", i] = centred(layer.out.weight.T), centred(layer.out(v_bias))
    last = len(model.layers)
    unembedding, folded["logits bias", last] = through(model.final_norm, model.lm_head)
    folded["unembedding", last] = unembedding.T

    streams = centred(model.embedding.weight[:, None] + model.positions.weight).flatten(0, 1)
    standard = functional.layer_norm(streams, streams.shape[1:], eps=EPS) if model.config.norm else streams
    qkv, q_bias, out_bias = (folded.pop((name, 0)) for name in ("qkv", "q bias", "out bias"))
    table = standard @ qkv + functional.pad(q_bias, (0, 2 * len(q_bias)))
    return folded | {("stream table", 0): streams + out_bias, ("qkv table", 0): table}
