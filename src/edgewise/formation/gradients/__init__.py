"""The gradient of the training loss. `gradients_of` is the one entry point, and `add_by_autograd` is its plain twin.

A GPU uses autograd, whose kernels CUDA replays (`replay.py`). A CPU trains much faster, which `make bench` checks, by
computing the same gradient with less work:
1. What layer 0 reads depends only on token and position, so its q, k and v are computed once for each such pair.
2. Once a step, each norm's gain and bias, and attention's scale, are folded into the product after the norm.
   The values' bias passes through attention unchanged, so it joins the output's. The keys' bias changes no pattern.
   Whatever writes to the residual stream is centred, so that a norm only has to scale.
3. Each thread takes a part of the batch through `passes.py`, for the gradients of those tables and folded weights.
4. Autograd carries these back to the model's own parameters.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial, reduce
from weakref import WeakKeyDictionary

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.nn import functional

from edgewise.formation.gradients.passes import EPS, Key, Passes
from edgewise.formation.gradients.replay import Replay
from edgewise.models.attention_only import AttentionOnly

# Training stops every few steps to measure the gap, so what is recorded for a model is kept while that lives.
_PASSES = WeakKeyDictionary[AttentionOnly, tuple[dict[Key, Tensor], list[Passes]]]()
_REPLAYS = WeakKeyDictionary[AttentionOnly, Replay]()


def add_by_autograd(model: AttentionOnly, tokens: Tensor, loss_weights: Tensor) -> None:
    """Add the gradient of the weighted cross-entropy of `tokens` [row, context + 1] to each parameter's `grad`."""
    _loss(model, tokens, loss_weights).backward()


def _loss(model: AttentionOnly, tokens: Tensor, loss_weights: Tensor) -> Tensor:
    # One-hot products, since on CUDA a lookup's gradient may be summed in no fixed order, and a run would not repeat.
    one_hot = functional.one_hot(tokens, model.config.vocab_size).to(loss_weights.dtype)
    logits = model.finish(one_hot[:, :-1] @ model.embedding.weight + model.positions.weight)
    return (logits.log_softmax(-1) * one_hot[:, 1:] * -loss_weights[..., None]).sum()


def _set_by_replay(model: AttentionOnly, *batch: Tensor) -> None:
    weights = list(model.parameters())
    if model not in _REPLAYS:
        _REPLAYS[model] = Replay(lambda *batch: torch.autograd.grad(_loss(model, *batch), weights), batch)
    for weight, gradient in zip(weights, _REPLAYS[model](*batch), strict=True):
        weight.grad = gradient


@contextmanager
def gradients_of(model: AttentionOnly) -> Iterator[Callable[[Tensor, Tensor], None]]:
    """Gives a function that does what `add_by_autograd` does, for batches of one shape and a model with no `grad`."""
    if model.device.type != "cpu":
        yield partial(_set_by_replay if model.device.type == "cuda" else add_by_autograd, model)
        return
    # Threads share the batch, since a step's products are too small to share well.
    count = torch.get_num_threads()
    if model not in _PASSES or len(_PASSES[model][1]) != count:
        buffers = {key: x.new_empty(x.shape) for key, x in _fold(model).items()}
        _PASSES[model] = buffers, [Passes(model.config, buffers) for _ in range(count)]
    weights, passes = _PASSES[model]

    def add_gradient(*batch: Tensor) -> None:
        folded = _fold(model)
        for key, weight in folded.items():
            weights[key].copy_(weight.detach())
        parts = ([part.numpy() for part in whole.chunk(count)] for whole in batch)
        totals = list(threads.map(Passes.gradient, passes, *parts))
        torch.autograd.backward(
            list(folded.values()), [reduce(Tensor.add_, (t[key] for t in totals)) for key in folded]
        )

    try:
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(count, "", torch.set_num_threads, (1,)) as threads:
            torch.set_num_threads(1)  # or PyTorch's idle threads would spin beside these
            yield add_gradient
    finally:
        torch.set_num_threads(count)


def _fold(model: AttentionOnly) -> dict[Key, Tensor]:
    def after_norm(norm: nn.Module, reader: nn.Linear) -> tuple[Tensor, Tensor]:
        if isinstance(norm, nn.LayerNorm):
            return reader.weight * norm.weight, reader(norm.bias)
        return reader.weight, reader.bias

    def centred(x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if model.config.norm else x

    folded: dict[Key, Tensor] = {}
    for i, layer in enumerate(model.layers):
        (q, k, v), (q_bias, _, v_bias) = (x.chunk(3) for x in after_norm(layer.norm, layer.qkv))
        folded["qkv", i], folded["q bias", i] = torch.cat([q * layer.scaling, k, v]).T, q_bias * layer.scaling
        folded["out", i], folded["out bias", i] = centred(layer.out.weight.T), centred(layer.out(v_bias))
    last = len(model.layers)
    unembedding, folded["logits bias", last] = after_norm(model.final_norm, model.lm_head)
    folded["unembedding", last] = unembedding.T

    streams = centred(model.embedding.weight[:, None] + model.positions.weight).flatten(0, 1)
    normed = functional.layer_norm(streams, streams.shape[1:], eps=EPS) if model.config.norm else streams
    qkv, q_bias, out_bias = (folded.pop((name, 0)) for name in ("qkv", "q bias", "out bias"))
    table = normed @ qkv + functional.pad(q_bias, (0, 2 * len(q_bias)))
    return folded | {("stream table", 0): streams + out_bias, ("qkv table", 0): table}
