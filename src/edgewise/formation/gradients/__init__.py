"""The gradient of the training loss. `gradients_of` is the one entry point, and `add_by_autograd` is its plain twin.

A GPU uses autograd, whose kernels CUDA replays (`replay.py`). A CPU trains much faster, which `make bench` checks, by
computing the same gradient with less work:
1. Once a step, `folding.py` turns the parameters into tables for layer 0, and into fewer weights for the rest.
2. Each thread takes a part of the batch through `passes.py`, for the gradients of those tables and folded weights.
3. Autograd carries these back to the model's own parameters.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial, reduce
from weakref import WeakKeyDictionary

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional

from edgewise.formation.gradients.folding import Key, fold
from edgewise.formation.gradients.passes import Passes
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
        buffers = {key: x.new_empty(x.shape) for key, x in fold(model).items()}
        _PASSES[model] = buffers, [Passes(model.config, buffers) for _ in range(count)]
    weights, passes = _PASSES[model]

    def add_gradient(*batch: Tensor) -> None:
        folded = fold(model)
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
