"""The gradient of the training loss. `gradients_of` is the one entry point, and `add_by_autograd` is its plain twin.

A GPU uses autograd, whose kernels CUDA replays (`replay.py`). A CPU trains much faster, which `make bench` checks, by
computing the same gradient with less work:
1. Once a step, `folding.py` turns the parameters into tables for layer 0, and into fewer weights for the rest.
2. Threads take parts of the batch (`sharing.py`) through `passes.py`, for the gradients of those tables and weights.
3. Autograd carries these back to the model's own parameters.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial, reduce
from queue import SimpleQueue
from weakref import WeakKeyDictionary

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional

from edgewise.formation.gradients.folding import Key, fold
from edgewise.formation.gradients.passes import Passes, laid_out
from edgewise.formation.gradients.replay import Replay
from edgewise.formation.gradients.sharing import part_sizes, slice_size
from edgewise.models.loading.attention_only import AttentionOnly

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
    """Gives a function that does what `add_by_autograd` does, for a model with no `grad`.

    Each sequence must be BOS and then only symbols. On CUDA, all batches must have one shape.
    """
    if model.device.type != "cpu":
        yield partial(_set_by_replay if model.device.type == "cuda" else add_by_autograd, model)
        return
    # Threads share the batch, since a step's products are too small to share well.
    count = torch.get_num_threads()
    if model not in _PASSES or len(_PASSES[model][1]) != count:
        buffers = {key: x.new_empty(x.shape) for key, x in fold(model).items()}
        _PASSES[model] = buffers, [Passes(model.config, buffers) for _ in range(count)]
    weights, passes = _PASSES[model]

    idle = SimpleQueue[Passes]()
    for each in passes:
        idle.put(each)

    def gradient_of_part(per_slice: int, tokens: Tensor, loss_weights: Tensor) -> Tensor:
        own = idle.get()
        try:
            return own.gradient(tokens.numpy(), loss_weights.numpy(), per_slice)
        finally:
            idle.put(own)

    def add_gradient(tokens: Tensor, loss_weights: Tensor) -> None:
        folded = fold(model)
        for key, weight in folded.items():
            weights[key].copy_(weight.detach())
        per_slice = slice_size(len(tokens), model.config.max_position_embeddings, count)
        sizes = part_sizes(len(tokens), per_slice, count)
        parts = threads.map(partial(gradient_of_part, per_slice), tokens.split(sizes), loss_weights.split(sizes))
        total = reduce(Tensor.add_, parts)  # in one order whichever thread took each, so that a run repeats exactly
        torch.autograd.backward(list(folded.values()), list(laid_out(total, folded).values()))

    try:
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(count, "", torch.set_num_threads, (1,)) as threads:
            torch.set_num_threads(1)  # or PyTorch's idle threads would spin beside these
            yield add_gradient
    finally:
        torch.set_num_threads(count)
