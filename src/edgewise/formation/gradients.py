"""The gradient of the training loss. `gradients_of` is the one entry point, and `add_by_autograd` is its plain twin.

A GPU uses autograd, whose kernels CUDA replays. A CPU trains much faster, which `make bench` checks, by computing the
same gradient with less work:
1. Once a step, `fold` turns the parameters into tables for layer 0, and into fewer weights for the rest.
2. Threads take parts of the batch through `passes.py`, a slice at a time, for the gradients of those.
3. Autograd carries these back to the model's own parameters.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial, reduce
from queue import SimpleQueue
from weakref import WeakKeyDictionary

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.nn import functional

from edgewise.formation.languages import FIRST_SYMBOL
from edgewise.formation.passes import EPS, Key, Passes, laid_out
from edgewise.models.loading.attention_only import BOS, AttentionOnly

# Past either limit, making and reading a table of scores takes as long as the products that it spares.
_MOST_SYMBOLS_WITH_SCORES = 4
_MOST_ROWS_WITH_SCORES = 384
_SLICE = 1024  # the most tokens that go through both passes together, so that they stay in the cache
_SHARE = 2 / 3  # Each round of parts takes about this share of the sequences that are left.

# Training stops every few steps to measure the gap, so what is recorded for a model is kept while that lives.
_PASSES = WeakKeyDictionary[AttentionOnly, tuple[dict[Key, Tensor], list[Passes]]]()
_REPLAYS = WeakKeyDictionary[AttentionOnly, "Replay"]()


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


def fold(model: AttentionOnly) -> dict[Key, Tensor]:
    """The tables and folded weights that the passes read, as functions of the model's parameters.

    - What layer 0 reads depends only on a token and its position, so it is computed once for each such pair, as a row
      of a table. With few symbols, so is layer 0's attention score for each two rows.
    - Each norm's gain and bias, and attention's scale, are folded into the product after the norm.
    - The values' bias passes through attention unchanged, so it joins the output's. The keys' bias changes no pattern.
    - Whatever writes to the residual stream is centred, so that a norm only has to scale.
    """
    folded: dict[Key, Tensor] = {}
    for i, layer in enumerate(model.layers):
        (q, k, v), (q_bias, _, v_bias) = (x.chunk(3) for x in _after_norm(layer.norm, layer.qkv))
        folded["qkv", i], folded["q bias", i] = torch.cat([q * layer.scaling, k, v]).T, q_bias * layer.scaling
        folded["out", i], folded["out bias", i] = (_centred(model, x) for x in (layer.out.weight.T, layer.out(v_bias)))
    last = len(model.layers)
    unembedding, folded["logits bias", last] = _after_norm(model.final_norm, model.lm_head)
    folded["unembedding", last] = unembedding.T
    tables = _tables(model, *(folded.pop((name, 0)) for name in ("qkv", "q bias", "out bias")))
    return folded | tables


def _tables(model: AttentionOnly, qkv: Tensor, q_bias: Tensor, out_bias: Tensor) -> dict[Key, Tensor]:
    """Where there is a table of scores [head, row, row], the table of q, k and v holds only v."""
    config = model.config
    tokens = torch.arange(FIRST_SYMBOL, config.vocab_size).repeat(config.max_position_embeddings, 1)
    tokens[0] = BOS
    streams = _centred(model, model.embedding(tokens) + model.positions.weight[:, None]).flatten(0, 1)
    normed = functional.layer_norm(streams, streams.shape[1:], eps=EPS) if config.norm else streams
    tables, (q, k, v) = {("stream table", 0): streams + out_bias}, (normed @ qkv).chunk(3, -1)
    if tokens.shape[1] > _MOST_SYMBOLS_WITH_SCORES or tokens.numel() > _MOST_ROWS_WITH_SCORES:
        return tables | {("qkv table", 0): torch.cat([q + q_bias, k, v], -1)}
    q, k = (x.unflatten(1, (-1, config.head_dim)).transpose(0, 1) for x in (q + q_bias, k))
    return tables | {("qkv table", 0): v, ("score table", 0): q @ k.mT}


def _after_norm(norm: nn.Module, reader: nn.Linear) -> tuple[Tensor, Tensor]:
    if isinstance(norm, nn.LayerNorm):
        return reader.weight * norm.weight, reader(norm.bias)
    return reader.weight, reader.bias


def _centred(model: AttentionOnly, x: Tensor) -> Tensor:
    return x - x.mean(-1, keepdim=True) if model.config.norm else x


def slice_size(n_sequences: int, context: int, n_threads: int) -> int:
    """How many sequences go through the passes together. Every thread can have the same number of such slices."""
    rounds = math.ceil(n_sequences / (n_threads * max(_SLICE // context, 1)))
    return math.ceil(n_sequences / (n_threads * rounds))


def part_sizes(n_sequences: int, per_slice: int, n_threads: int) -> list[int]:
    """Large parts and then small ones, so that threads finish together even if their cores differ in speed."""
    left, sizes = n_sequences, list[int]()
    while left:
        size = per_slice * max(round(_SHARE * left / (n_threads * per_slice)), 1)
        for _ in range(n_threads):
            sizes.append(min(size, left))
            left -= sizes[-1]
    return [size for size in sizes if size]


class Replay:
    """Stands in for a `function` of tensors that have the shapes of `inputs`. Each call overwrites the last result.

    A step's kernels take longer to launch than to run, so they are recorded once as a CUDA graph and then replayed.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
        self._inputs, self._graph = [x.clone() for x in inputs], torch.cuda.CUDAGraph()
        device = self._inputs[0].device
        torch.cuda.synchronize(device)
        stream = _side_stream(device)
        with torch.cuda.device(device):
            with torch.cuda.stream(stream):
                function(*self._inputs)  # the first call sets up cuBLAS, which cannot be recorded
            # This also frees the memory of earlier graphs, which PyTorch cannot do while it records.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = function(*self._inputs)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        for recorded, x in zip(self._inputs, inputs, strict=True):
            recorded.copy_(x)
        self._graph.replay()
        return self._outputs


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be recorded. One other serves every model, since each keeps a workspace for cuBLAS."""
    return torch.cuda.Stream(device)
