"""An MLP's neurons and a mixture's experts: where they are, and how a run reads and replaces them.

A neuron is one input of an MLP's last projection. An expert counts as one neuron, whose value is a vector: its output
times its routing weight, which is zero at a token that goes elsewhere. A mixture's shared expert is an MLP like any
other, and its neurons are numbered after the experts. Whatever comes later, such as a norm or the shared expert's
gate, is computed as usual.

They are found when they are first asked for, by watching each MLP run:
- A module with a stack of matrices, which is given each token's experts and their weights, holds the experts.
  In Llama 4 it is instead given every token once for each expert, already times its weight.
- A last projection is a linear module that reads another one's output, and that no other one or expert reads.
  One with a narrower output than the rest is a gate.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from inspect import signature
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from edgewise.circuits.neurons import NeuronNames
from edgewise.errors import EdgewiseError
from edgewise.models.decoder.packing import PackedBatch
from edgewise.models.decoder.sublayers import Sublayer
from edgewise.models.decoder.transformer import Recording, Transformer
from edgewise.models.tensors import widen


@dataclass(frozen=True, eq=False)
class Site:
    """A module at which some of an MLP's neurons are. Only a mixture with a shared expert has more than one."""

    mlp: str
    module: Any
    span: slice
    """Where its neurons stand in a vector over all the model's."""
    has_experts: bool

    @property
    def size(self) -> int:
        return int(self.span.stop - self.span.start)

    def mlp_in(self, model: Transformer) -> Sublayer:
        return model.sublayer_of[self.mlp]


@dataclass(frozen=True, eq=False)
class Activity:
    """The values of a site's neurons. In the last layer, they are zero at the tokens that are not scored."""

    values: Tensor
    """[..., token, neuron]. For experts it is [..., token, slot, width], with only those that the token went to."""
    experts: Tensor | None = None
    """[..., token, slot]: the expert in each slot."""

    @staticmethod
    def constant(values: Tensor) -> "Activity":
        """From [neuron] or [expert, width], for one token."""
        return Activity(
            values[None], torch.arange(len(values), device=values.device)[None] if values.ndim > 1 else None
        )

    def summed(self, size: int) -> Tensor:
        """Over the tokens, as [neuron] or [expert, width]."""
        if self.experts is None:
            return widen(self.values).sum(0)
        values = widen(self.values).flatten(0, 1)
        return values.new_zeros(size, values.shape[1]).index_add_(0, self.experts.flatten(), values)

    def __sub__(self, other: "Activity") -> "Activity":
        ours, theirs = widen(self.values.detach()), widen(other.values.detach())
        if self.experts is None or other.experts is None:
            return Activity(ours - theirs)
        return Activity(torch.cat([ours, -theirs], -2), torch.cat([self.experts, other.experts], -1))

    def of(self, number: int) -> Tensor:
        """One of the site's neurons as [..., token], or one of its experts as [..., token, width]."""
        if self.experts is None:
            return self.values[..., number]
        return (self.values * (self.experts == number)[..., None]).sum(-2)

    def replaced(self, other: "Activity", where: Tensor) -> "Activity":
        """With the values of the `other` where a mask is true. Both broadcast, the mask to [..., token, neuron]."""
        where, theirs = where.to(self.values.device), other.values.to(self.values)
        if self.experts is None or other.experts is None:
            return Activity(theirs.where(where, self.values))
        tokens = self.experts.shape[:-1]
        where, experts = where.expand(*tokens, -1), other.experts.to(where.device).expand(*tokens, -1)
        parts = self.values * ~where.gather(-1, self.experts)[..., None], theirs * where.gather(-1, experts)[..., None]
        return Activity(torch.cat(parts, -2), torch.cat([self.experts, experts], -1))

    def products(self, gradient: Tensor, size: int) -> Tensor:
        """Each neuron's value times the `gradient` at some run's `values`, as [token, neuron]."""
        if self.experts is None:
            return widen(self.values) * gradient
        by_slot = (widen(self.values) * gradient[..., :1, :]).sum(-1)  # experts are summed, so all have one gradient
        return by_slot.new_zeros(len(by_slot), size).scatter_add_(1, self.experts.expand_as(by_slot), by_slot)

    def at_tokens(self, function: Callable[[Tensor], Tensor]) -> "Activity":
        """`function` moves the tokens of a tensor [..., token, width], as `Unaligned.lined_up` does."""
        if self.experts is None:
            return Activity(function(self.values))
        values = function(self.values.flatten(-2)).unflatten(-1, self.values.shape[-2:])
        return Activity(values, function(self.experts.float()).long())


Edit = Callable[[Activity], Activity]


@dataclass(frozen=True, eq=False)
class Neurons:
    sites: tuple[Site, ...]
    unknown: tuple[str, ...]
    """The paths of the MLPs whose neurons were not found."""

    @cached_property
    def names(self) -> NeuronNames:
        mlps = dict.fromkeys(site.mlp for site in self.sites)
        return NeuronNames({mlp: sum(site.size for site in self.sites if site.mlp == mlp) for mlp in mlps})

    def locate(self, name: str) -> tuple[Site, int]:
        """The site of the neuron with that name, and its number there."""
        number = int(self.names.numbers([name])[0])
        return next((site, number - site.span.start) for site in self.sites if number < site.span.stop)

    def masks(self, numbers: Sequence[int] | np.ndarray) -> dict[Site, Tensor]:
        """For each site that has any of the neurons with these `NeuronNames.numbers`, a mask over its own."""
        mask = torch.zeros(len(self.names), dtype=torch.bool)
        mask[torch.as_tensor(numbers, dtype=torch.long)] = True
        return {site: mask[site.span] for site in self.sites if mask[site.span].any()}


_FOUND = WeakKeyDictionary[Sublayer, Neurons]()  # by the first sublayer, which no `Neurons` refers to


def neurons_of(model: Any) -> Neurons:
    if not isinstance(model, Transformer):
        raise EdgewiseError(
            "Neurons such as m10.n5 are those of a causal language model. In an MLP or a CNN, each is a node already."
        )
    if model.sublayers[0] not in _FOUND:
        sites, unknown = list[Site](), list[str]()
        for mlp in (each for each in model.sublayers if each.name.startswith("m")):
            found = [] if mlp.layout else _find(mlp, model)
            unknown += [] if found else [mlp.path]
            for module, size, has_experts in found:
                start = sites[-1].span.stop if sites else 0
                sites.append(Site(mlp.name, module, slice(start, start + size), has_experts))
        _FOUND[model.sublayers[0]] = Neurons(tuple(sites), tuple(unknown))
    return _FOUND[model.sublayers[0]]


def every_neuron(model: Any) -> NeuronNames:
    """Refuses a model in which some would be missed."""
    neurons = neurons_of(model)
    if neurons.unknown:
        raise EdgewiseError(
            f"The neurons of {neurons.unknown[0]} were not found, since it has neither a last linear projection nor "
            "experts that are given their tokens and weights. Leave out neurons, and each MLP is one node."
        )
    if not neurons.sites:
        raise EdgewiseError("This model has no MLP, and so no neurons. Leave out `--neurons`.")
    return neurons.names


@contextmanager
def editing(model: Transformer, packed: PackedBatch, edits: Mapping[Site, Edit]) -> Iterator[None]:
    """Within this, every run of the batch `packed` passes each site's activity through its edit.

    An edit gives back as many variants as it is given. It comes after the edits of any outer context.
    """
    before = dict(packed.stand_ins)
    for mlp in model.sublayers:
        if own := [(site, edit) for site, edit in edits.items() if site.mlp == mlp.name]:
            outer = before.get(mlp.name)
            packed.stand_ins[mlp.name] = _Edited(
                mlp, packed, [*outer.edits, *own] if isinstance(outer, _Edited) else own
            )
    try:
        yield
    finally:
        packed.stand_ins.clear()
        packed.stand_ins.update(before)


@contextmanager
def reading(
    model: Transformer, packed: PackedBatch, sites: Sequence[Site] | Mapping[Site, Any]
) -> Iterator[dict[Site, Activity]]:
    """Gives a table that holds each site's activity in the latest run of `packed`."""
    seen: dict[Site, Activity] = {}

    def note(site: Site, own: Activity) -> Activity:
        seen[site] = replace(own, values=own.values.detach())
        return own

    with editing(model, packed, {site: partial(note, site) for site in sites}):
        yield seen


def summed_activity(model: Transformer, rows: Sequence[tuple[int, ...]]) -> dict[Site, Tensor]:
    """Every site's, over all the tokens of `rows`."""
    packed = PackedBatch(rows, [0] * len(rows), (), list(map(len, rows)), model.device)
    with reading(model, packed, neurons_of(model).sites) as seen:
        model.final_stream(model.embed(packed.tokens, packed), packed)
    return {site: own.summed(site.size) for site, own in seen.items()}


def replacing(
    model: Transformer, packed: PackedBatch, donor: Mapping[Site, Activity], where: Mapping[Site, Tensor]
) -> AbstractContextManager[None]:
    """Within this, runs of `packed` take the `donor`'s values where the masks are true, as in `Activity.replaced`."""
    edits = {site: partial(Activity.replaced, other=donor[site], where=mask) for site, mask in where.items()}
    return editing(model, packed, edits)


def output_with(run: Recording, site: Site, donor: Activity, number: int) -> Tensor:
    """The MLP's output when one neuron has the `donor`'s values.

    An MLP treats each token by itself. So to patch the neuron at some tokens is to patch its MLP there with this.
    """
    with replacing(run.model, run.packed, {site: donor}, {site: torch.arange(site.size) == number}):
        return widen(run.write_again(site.mlp_in(run.model)).detach())


@dataclass(frozen=True)
class _Edited:
    """Stands in for an MLP's `by_token`."""

    mlp: Sublayer
    packed: PackedBatch
    edits: Sequence[tuple[Site, Edit]]

    def __call__(self, x: Tensor) -> Tensor:
        with ExitStack() as hooks:
            for site in dict(self.edits):
                _attach(site.module, site.has_experts, partial(self._edit, site, x.shape[:-1]), hooks)
            return self.mlp.program.by_token(x)

    def _edit(self, site: Site, tokens: torch.Size, flat: Activity) -> Activity:
        own = flat.at_tokens(lambda x: x.unflatten(0, tokens))
        own = own.at_tokens(self.packed.from_scored) if self.mlp.is_last else own
        for edit in (edit for each, edit in self.edits if each is site):
            own = edit(own)
        return own.at_tokens(self.packed.at_scored) if self.mlp.is_last else own


def _attach(module: Any, has_experts: bool, edit: Edit, hooks: ExitStack) -> None:
    """`edit` is given the activity with all tokens along one axis."""

    def at_projection(_: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return edit(Activity(args[0].flatten(0, -2))).values.to(args[0].dtype).reshape(args[0].shape), *args[1:]

    # Each token is sent once to each of its experts, so that their outputs come back apart, for the same arithmetic.
    def before_experts(_: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        given[:] = args
        if len(args) == 1:
            return args
        x, experts, weights = args
        return x.flatten(0, -2).repeat_interleave(experts.shape[-1], 0), experts.reshape(-1, 1), weights.reshape(-1, 1)

    def after_experts(_: Any, __: Any, output: Tensor) -> Tensor:
        if len(given) == 1:
            return _edited_by_expert(output.unflatten(0, (_n_experts(module), -1)), edit).flatten(0, 1)
        experts = given[1].flatten(0, -2).long()
        values = edit(Activity(output.reshape(*experts.shape, -1), experts)).values
        return values.sum(-2).to(output.dtype).reshape(*given[0].shape[:-1], -1)

    given: list[Tensor] = []
    hooks.enter_context(module.register_forward_pre_hook(before_experts if has_experts else at_projection))
    if has_experts:
        hooks.enter_context(module.register_forward_hook(after_experts, prepend=True))


def _edited_by_expert(outputs: Tensor, edit: Edit) -> Tensor:
    """Of [expert, token, width]. The model adds them up, so the first can stand for all."""
    experts = torch.arange(len(outputs), device=outputs.device).expand(outputs.shape[1], -1)
    total = edit(Activity(outputs.transpose(0, 1), experts)).values.sum(-2)
    return torch.cat([total.to(outputs.dtype).reshape(outputs[:1].shape), torch.zeros_like(outputs[1:])])


class _Called(NamedTuple):
    module: Any
    args: tuple[Any, ...]
    output: Tensor

    @property
    def n_tokens(self) -> float:
        copies = _n_experts(self.module) if len(self.args) == 1 else 1
        return float(self.args[0].shape[:-1].numel() / (copies or 1))

    def reads(self, other: "_Called") -> bool:
        inputs = [x.sum() for x in self.args if isinstance(x, Tensor) and x.requires_grad]
        if other is self or not inputs or not other.output.requires_grad:
            return False
        return torch.autograd.grad(inputs, other.output, retain_graph=True, allow_unused=True)[0] is not None


@torch.inference_mode(False)
@torch.enable_grad()
def _find(mlp: Sublayer, model: Transformer) -> list[tuple[Any, int, bool]]:
    """Each site's module, size and kind, or none if the MLP has a part that is not understood."""
    x = torch.randn(5, model.d_model, generator=torch.Generator().manual_seed(0)).to(mlp.device, model.dtype)
    calls: list[_Called] = []
    with ExitStack() as hooks:
        for module in (each for outer in mlp.program.modules.values() for each in _weighted_modules(outer)):
            hooks.enter_context(module.register_forward_hook(lambda *call: calls.append(_Called(*call))))
        expected = mlp.program.by_token(x.requires_grad_())
    mixtures = [call for call in calls if _n_experts(call.module)]
    linear = [call for call in calls if isinstance(call.output, Tensor) and not _n_experts(call.module)]
    if not all(len(x.args) == 1 or (len(x.args) == 3 and not x.args[1].is_floating_point()) for x in mixtures):
        return []
    last = [
        call
        for call in linear
        if any(map(call.reads, linear))
        and not any(map(call.reads, mixtures))
        and not any(other.reads(call) for other in linear + mixtures)
    ]
    width = max((call.output.shape[-1] for call in mixtures + last), default=0)
    last = [call for call in last if call.output.shape[-1] == width]
    found = [(call.module, _n_experts(call.module), True) for call in mixtures]
    found += [(call.module, call.args[0].shape[-1], False) for call in last]
    is_once_per_token = all(call.n_tokens == len(x) for call in mixtures + last)
    if not is_once_per_token or len({module for module, *_ in found}) < len(found):
        return []
    with ExitStack() as hooks, torch.no_grad():
        for module, _, has_experts in found:
            _attach(module, has_experts, lambda own: own, hooks)
        error = widen(mlp.program.by_token(x) - expected).norm() / widen(expected).norm().clamp(min=1e-30)
    return found if error < max(8 * torch.finfo(x.dtype).eps, 1e-4) else []


def _weighted_modules(module: Any) -> Iterator[Any]:
    """The outermost linear modules and stacks of experts, since an adapter holds several within it."""
    if hasattr(module, "in_features") or hasattr(module, "nx") or _n_experts(module):  # GPT-2's Conv1D has `nx`
        yield module
    else:
        for child in module.children():
            yield from _weighted_modules(child)


def _n_experts(module: Any) -> int:
    if stacks := [weight for weight in module.parameters(recurse=False) if weight.ndim == 3]:
        return len(stacks[0])
    count = getattr(module, "num_experts", 0)  # DBRX's stacks are flat, and a router has this number too
    return count if count and "top_k_index" in signature(module.forward).parameters else 0
