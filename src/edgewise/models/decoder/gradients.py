"""∇L at every destination's input, and its product with each source's Δ, without a copy of the stream for each head.

Autograd gives the gradient at the input of a whole sublayer, and at each head's q, k and v. A head reads
q = W(γ ⊙ x̂ + β) + b, with x̂ = x/σ (centred first, under LayerNorm). If δ is the gradient at q,

    ∇ₓL = (γ ⊙ Wᵀδ) / σ  −  x̂ · (δ · (q − Wβ − b)) / (σ · d_model),

with the first term centred too under LayerNorm. That term is linear in δ/σ, so runs are summed in head space and
expanded to d_model once. The second, radial term is one number for each head, times that run's stream.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.circuits.graph import is_large
from edgewise.models.classifiers.network import Pass
from edgewise.models.decoder.heads import SplitAttention
from edgewise.models.decoder.transformer import Recording, Transformer
from edgewise.models.products import linear
from edgewise.models.tensors import Buffers, Outputs, widen

Vectors = Float[Tensor, "_ token d_model"]  # one for each of some sources or destinations


class Gradients:
    """The gradient at every destination's input, summed over the runs that are added. Keys are sublayers' names."""

    def __init__(self) -> None:
        self.at_qkv: dict[str, Tensor] = {}  # Σ δ/σ as [token, qkv, d_head]
        # By the name and the depth that is read, each run's [token, qkv] and its stream
        self.radial: dict[tuple[str, int], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self.at_layer_inputs: dict[str, Tensor] = {}  # at the embedding that a sublayer has of its own
        self.at_streams: dict[str, Tensor] = {}  # at each whole sublayer's input and the logits', as [token, d_model]
        self.at_writes: dict[str, Tensor] = {}  # at what each sublayer that looks across tokens adds to the stream

    @torch.no_grad()
    def add(
        self,
        objective: Float[Tensor, ""],
        run: Recording | Pass,
        *,
        retain_graph: bool = False,
        at_writes: bool = False,
    ) -> None:
        """Add the gradient of `objective`. With `retain_graph`, the same run can be differentiated again.

        A Δ that has `unmatched` parts needs the gradient `at_writes` too.
        """
        if isinstance(run, Pass):  # the two terms of a sum share their gradient, so none is added to in place
            at_taps = torch.autograd.grad(objective, list(run.taps.values()), retain_graph=retain_graph)
            for name, gradient in zip(run.taps, at_taps, strict=True):
                self.at_streams[name] = self.at_streams[name] + gradient if name in self.at_streams else gradient
            return
        inputs = [own.read if own.qkv is None else own.qkv for own in run.activations]
        mixers = [each for each in run.model.sublayers if at_writes and each.layout]
        inputs += [run.activations[each.number].write for each in mixers]
        takers = [each for each in run.model.sublayers if each.columns]
        inputs += [x for each in takers if (x := run.activations[each.number].beside) is not None]
        *gradients, at_logits = torch.autograd.grad(objective, [*inputs, run.last_stream], retain_graph=retain_graph)
        for sublayer in reversed(takers):
            _accumulate(self.at_layer_inputs, sublayer.name, widen(gradients.pop()).clone())
        for sublayer, gradient in zip(mixers, gradients[len(run.activations) :], strict=True):
            _accumulate(self.at_writes, sublayer.name, widen(gradient).clone())  # the terms of a sum share a gradient
        for sublayer, own, gradient in zip(run.model.sublayers, run.activations, gradients, strict=False):
            if not isinstance(sublayer, SplitAttention) or own.qkv is None:
                _accumulate(self.at_streams, sublayer.name, widen(gradient))
                continue
            parts = []
            for reader, places in sublayer.readers:
                norm, stream = reader.pre_norm, run.activations[reader.number].read.detach()
                scale = norm.scale(stream)
                parts.append(scaled := gradient[:, places] * scale[..., None])
                if norm.scaled:
                    radial = (own.qkv[:, places] - sublayer.qkv_at_zero[places]).to(scaled.dtype).mul_(scaled).sum(-1)
                    runs = self.radial[sublayer.name, reader.n_read]
                    runs.append((radial * scale / stream.shape[-1], norm.centre(stream)))
            _accumulate(self.at_qkv, sublayer.name, torch.cat(parts, 1) if len(parts) > 1 else parts[0])
        _accumulate(self.at_streams, "logits", widen(at_logits))

    def _expand_qkv(self, attention: SplitAttention, tokens: slice, weights: Sequence[Tensor], out: Vectors) -> None:
        """Write the gradient at each head's q, k and v input into `out`. `weights` are γ ⊙ W for q, k and v."""
        summed = self.at_qkv[attention.name][tokens].transpose(0, 1).to(out.dtype)
        for weight, gradient, into in zip(weights, summed.chunk(len(weights)), out.chunk(len(weights)), strict=True):
            # Heads that share a key-value head share its weights, and so one product.
            gradient, into = (x.unflatten(0, (len(weight), -1)).flatten(1, 2) for x in (gradient, into))
            torch.bmm(gradient, weight, out=into)
        for reader, places in attention.readers:
            if not (runs := self.radial[attention.name, reader.n_read]):
                continue
            radial, streams = (torch.stack([x[tokens] for x in xs], 1).to(out.dtype) for xs in zip(*runs, strict=True))
            if len(runs) == 1:  # a matrix product over one term is several times as slow
                out[places].addcmul_(radial.permute(2, 0, 1), streams[:, 0], value=-1)
            else:
                out[places].transpose(0, 1).baddbmm_(radial.mT, streams, alpha=-1)


def _accumulate(sums: dict[str, Tensor], key: str, term: Tensor) -> None:
    """The first run's term is not copied, since most methods have no second."""
    sums[key] = sums[key].add_(term) if key in sums else term


def add_edge_products(
    model: Transformer,
    delta: Outputs,
    gradients: Sequence[Gradients],
    tokens: slice,
    members: Float[Tensor, "group token"],
    buffers: Buffers,
    sums: Float[Tensor, "gradient group edge"],
) -> None:
    """Add Δ · ∇ for every edge to `sums`, from those of `tokens` that `members` marks as each group's."""
    # A bfloat16 model's Δ and gradients hold no more than its 8 bits, and a GPU multiplies those many times as fast.
    # Each token's products are widened before any are added. In float16 they could overflow.
    dtype = torch.bfloat16 if model.dtype == torch.bfloat16 else members.dtype
    shape = members.shape[1], model.graph.d_model
    sources = buffers.empty("sources", (len(model.graph.sources), *shape), dtype, model.device)
    model.expand(delta.map(lambda x: x[tokens]), out=sources)
    depths = {each.name: each.n_read for each in model.sublayers} | {"logits": len(model.sublayers)}
    named = (item for each in gradients for item in each.at_streams.items())
    at_streams = torch.stack([model.to_depth(at[tokens], depths[name]).to(sources) for name, at in named])
    is_long = is_large(model.graph.n_edges) and sources.is_cpu and bool((members.argmax(0).diff() >= 0).all())
    multiply = _long_products if is_long else _products
    products = multiply(sources, at_streams.unflatten(0, (len(gradients), -1)), members).unbind(2)
    into_stream, left = dict(zip(gradients[0].at_streams, products, strict=True)), sums
    for sublayer in model.sublayers:
        if not isinstance(sublayer, SplitAttention):
            if sublayer.columns:
                own = delta.parts["input"][tokens, sublayer.columns]
                at_own = torch.stack([each.at_layer_inputs[sublayer.name][tokens].to(own) for each in gradients])
                left[..., 0] += (at_own * own).sum(-1).to(members) @ members.T
            left = _add_next(left, into_stream[sublayer.name][..., : model.sources_of[sublayer.n_read].start])
            continue
        sources, weights = sources.to(sublayer.device), sublayer.input_weights(dtype, buffers)
        at_qkv = buffers.empty("at qkv", (len(gradients), len(sublayer.blocks), *shape), dtype, sources.device)
        for i, each in enumerate(gradients):
            each._expand_qkv(sublayer, tokens, weights, at_qkv[i])
        for reader, places in sublayer.readers:
            if model.levels is not None:
                at_qkv[:, places] *= model.levels[reader.n_read].to(sources.device)
            into = multiply(sources[: model.sources_of[reader.n_read].start], at_qkv[:, places], members)
            into_heads, into_gates = into.tensor_split([3 * sublayer.n_heads], 2)
            into_heads[:, :, : into_gates.shape[2]] += into_gates
            left = _add_next(left, into_heads)
        del at_qkv, weights  # so that their buffers can be freed if the next layer needs larger ones
    left += into_stream["logits"]
    for sublayer in (each for each in model.sublayers if each.name in delta.unmatched):
        unmatched = delta.unmatched[sublayer.name][tokens]
        by_token = torch.stack(
            [sublayer.products(unmatched, each.at_writes[sublayer.name][tokens]) for each in gradients]
        )
        sums[..., model.unmatched_edges(sublayer).tolist()] += members @ by_token.to(members)


def _add_next(sums: Tensor, products: Tensor) -> Tensor:
    """Add `products` to the first edges of `sums`, and give the rest."""
    n_edges = products.shape[2:].numel()
    sums[..., :n_edges].view_as(products).add_(products)
    return sums[..., n_edges:]


def _products(
    sources: Vectors, gradients: Float[Tensor, "gradient destination token d_model"], members: Tensor
) -> Float[Tensor, "gradient group destination source"]:
    # One product for each token, since one long product for each group would leave most of a GPU idle.
    by_token = torch.bmm(sources.transpose(0, 1), gradients.flatten(0, 1).permute(1, 2, 0))
    return torch.tensordot(members, by_token.to(members), 1).unflatten(-1, gradients.shape[:2]).permute(2, 0, 3, 1)


def _long_products(
    sources: Vectors, gradients: Float[Tensor, "gradient destination token d_model"], members: Tensor
) -> Float[Tensor, "gradient group destination source"]:
    """For groups that follow each other. On a large graph, writing out each token's products would take the longest."""
    starts = members.sum(1).cumsum(0)[:-1].long()
    by_group = zip(gradients.tensor_split(starts, 2), sources.tensor_split(starts, 1), strict=True)
    return torch.stack([linear(own.flatten(2), theirs.flatten(1)) for own, theirs in by_group], 1).to(members)
