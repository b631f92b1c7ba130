"""softmax(cap(q·k · scaling) + bias) · v, for the rows of a batch after their cache: written out, or as one kernel.

Either way q·k is summed and kept in float32 or wider. Qwen2's key biases make it thousands, where bfloat16 counts in
steps of 16 or more, and the softmax needs tenths.

PyTorch's kernel has no soft cap and no sinks, and on CUDA it sums its gradient in no fixed order. So it is used only
without those, and only once a trial on the device has shown that it gives the written-out result.
"""

from collections.abc import Sequence
from functools import cache

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakTensorKeyDictionary

from edgewise.models.decoder.packing import CachedState
from edgewise.models.tensors import widen

Rows = Float[Tensor, "variant row kv_head _ _ d_head"]
"""After the key-value head come the query heads of its group, or the copies of a key or a value; then the columns."""
Hidden = Bool[Tensor, "row 1 column key"]
"""True where a query cannot see a key. The cached keys come first."""

_FUSED = {("cuda", torch.bfloat16), ("cuda", torch.float16)}  # there it spares the copies of q and k in float32
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # none compiles for a shape
_MOST_SHARED = 4  # the kernel needs a copy in every row of a cache that they share, so that must be short beside them
_ROUNDINGS = 2.0  # each way rounds the pattern and then its result
_BIASES = WeakTensorKeyDictionary()


def is_fused(query: Tensor, cached: Sequence[CachedState], n_rows: int, n_columns: int) -> bool:
    """For attention with no soft cap, no sinks and no gradient."""
    shared = sum(keys.shape[-2] for keys, _ in cached if len(keys) < n_rows)
    is_wanted = (query.device.type, query.dtype) in _FUSED and shared <= _MOST_SHARED * n_columns
    return is_wanted and _passes_trial(query.device, query.dtype, query.shape[-1])


def fused(q: Rows, k: Rows, v: Tensor, cached: Sequence[CachedState], hidden: Hidden, scaling: float) -> Tensor:
    if cached:
        k, v = _joined(k, v, cached)
    # The heads that share a key and a value become further queries of one head.
    queries = q.reshape(*k.shape[:4], -1, q.shape[-1])
    bias = _bias(hidden, q, (len(q), 1, queries.shape[-2] // q.shape[-2], 1))
    with sdpa_kernel(_BACKENDS):
        queries, k, v = (x.flatten(2, 3).flatten(0, 1) for x in (queries, k, v))
        heads = functional.scaled_dot_product_attention(queries, k, v, attn_mask=bias, scale=scaling)
    return heads.reshape(*q.shape[:-1], -1)


def written_out(
    q: Rows,
    k: Rows,
    v: Tensor,
    cached: Sequence[CachedState],
    hidden: Hidden,
    scaling: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    # A long cache is read in place, since joining it to k and v would copy it, and take its gradient, in each run.
    if 0 < sum(keys.shape[-2] for keys, _ in cached) <= k.shape[-2]:
        (k, v), cached = _joined(k, v, cached), []
    q, scaling = widen(q), scaling / (softcap or 1)
    scales_queries = q.shape[-1] <= hidden.shape[-1]  # or else there are fewer scores to scale
    q = q * scaling if scales_queries else q
    scores = [*(torch.einsum("vrhgqd,rhkd->vrhgqk", q, widen(keys)) for keys, _ in cached), _product(q, widen(k).mT)]
    joined = torch.cat(scores, -1) if cached else scores[0]
    bias, factor = _bias(hidden, q, (1, 1, 1, 1))[:, :, None], 1.0 if scales_queries else scaling
    if softcap:
        joined, factor = (joined if scales_queries else joined * factor).tanh(), softcap
    joined = torch.add(bias, joined, alpha=factor)
    if sinks is None:
        pattern = joined.softmax(-1)
    else:
        of_sinks = sinks.view(*q.shape[2:4], 1, 1).to(joined).expand(*joined.shape[:-1], 1)
        pattern = torch.cat([joined, of_sinks], -1).softmax(-1)[..., :-1]
    pattern = pattern.to(v.dtype)
    *on_cache, on_batch = pattern.split([part.shape[-1] for part in scores], -1) if cached else [pattern]
    heads = _product(on_batch, v)
    for part, (_, values) in zip(on_cache, cached, strict=True):
        heads = heads + torch.einsum("vrhgqk,rhkd->vrhgqd", part, values)
    return heads


def _product(of_heads: Tensor, shared: Tensor) -> Tensor:
    """`@` would copy what the heads of a group share for each of them."""
    return (of_heads.reshape(*shared.shape[:4], -1, of_heads.shape[-1]) @ shared).view(*of_heads.shape[:-1], -1)


def _joined(k: Tensor, v: Tensor, cached: Sequence[CachedState]) -> tuple[Tensor, Tensor]:
    def after(earlier: Sequence[Tensor], own: Tensor) -> Tensor:
        return torch.cat([*(x[:, :, None].expand(*own.shape[:-2], -1, -1) for x in earlier), own], -2)

    return after([keys for keys, _ in cached], k), after([values for _, values in cached], v)


def _bias(hidden: Hidden, q: Tensor, repeats: tuple[int, ...]) -> Tensor:
    """What is added to the scores. The layers that share a mask share this too, for as long as the mask lives."""
    known, key = _BIASES.setdefault(hidden, {}), (q.device, q.dtype, repeats)
    if key not in known:
        # The kernel takes −∞, and gives zeros for padding that sees no key. A softmax would give NaN.
        lowest = -torch.inf if q.element_size() == 2 else torch.finfo(q.dtype).min
        mask = hidden.to(q.device).expand(q.shape[1], 1, q.shape[-2], -1).repeat(repeats)
        known[key] = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(mask, lowest)
    return known[key]


@cache
@torch.no_grad()
def _passes_trial(device: torch.device, dtype: torch.dtype, d_head: int) -> bool:
    """With a bias as large as Qwen2's in q and k, on one new token and on more than the kernel takes at a time."""
    generator, errors = torch.Generator().manual_seed(0), []
    for columns, n_cached, copies in (1, 70, 1), (13, 6, 2), (129, 3, 1):
        q, k, v = (torch.randn(2, 3, 2, n, columns, d_head, generator=generator) for n in (2, copies, copies))
        keys, values = torch.randn(2, 3, 2, n_cached, d_head, generator=generator)
        q[..., 0] = k[..., 0] = keys[..., 0] = 64
        hidden = torch.rand(3, 1, columns, n_cached + columns, generator=generator) < 0.5
        hidden[..., 1] = False
        q, k, v, keys, values = (x.to(device, dtype) for x in (q, k, v, keys, values))
        given = q, k, v, [(keys, values)], hidden.to(device), 0.7 * d_head**-0.5
        right = widen(written_out(*given))
        errors.append(float((fused(*given) - right).abs().max() / values.abs().max()))
    return all(error <= _ROUNDINGS * torch.finfo(dtype).eps + 1e-9 for error in errors)
