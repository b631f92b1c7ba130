"""Finding attention's heads, with no knowledge of how a family names its modules or orders its columns."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from edgewise.models.copies import with_forwards
from edgewise.models.decoder.heads import AttentionCore, Projection, SplitAttention
from edgewise.models.decoder.layouts import Layout
from edgewise.models.decoder.sublayers import Sublayer, measure_norm
from edgewise.models.programs import Call, Program, Value, finish_with_input, stored_output
from edgewise.models.tensors import widen


class CannotSplit(Exception):
    """Its message says why the attention is kept whole."""


def split_into_heads(
    whole: Sublayer, model: Any, stream: Tensor, layout: Layout, keys_from: Sublayer | None = None
) -> SplitAttention:
    """`stream` is what the sublayer read in the traced run. The caller checks the result against that run."""
    if whole.columns:
        raise CannotSplit("it takes an embedding of its own beside the stream")
    if not isinstance(keys_from, SplitAttention | None):
        raise CannotSplit(f"it uses the keys and values of {keys_from.path}, which is not split into heads")
    *projections, out = _projections(whole.program, model, stream)
    projections = _with_own_values(whole.program, model, stream, projections)
    first, last = (_call_containing(whole.program, each.path) for each in (projections[0], out))
    normed = Value(first).inputs()[0]
    summed = next(value for value in whole.program.output.ancestors() if value.call is last)
    before, after = Program.of(normed, model), Program.of(whole.program.output, model, start=summed)
    core = _core(Program.of(summed, model, start=normed), layout.model, projections, out)
    if keys_from:
        core, projections = _with_keys(core, keys_from, layout.model), [*projections, *keys_from.projections[1:]]
    n_heads = _count_heads(model, first)
    core.works_in_place = _works_in_place(core, layout, whole, out.like)
    blocks, has_shared_norm = _blocks(core, layout, whole, n_heads, out.like)
    if keys_from and (len(projections) != 3 or len(blocks) != 3 * n_heads or blocks[:n_heads] != [*range(n_heads)]):
        raise CannotSplit("it uses an earlier layer's keys and values, and projects more than its queries")
    return SplitAttention(
        **vars(replace(whole, layout=layout)),
        before=before,
        pre_norm=measure_norm(before.by_token, stream),
        projections=projections,
        core=core,
        out=out,
        after=after,
        post_norm=measure_norm(after.by_token, stream),
        blocks=blocks,
        n_heads=n_heads,
        has_shared_norm=has_shared_norm,
        keys_from=keys_from,
    )


def _projections(program: Program, model: Any, stream: Tensor) -> list[Projection]:
    """The linear modules that the program calls: those that all read the normed stream, and then the output's."""
    called: list[tuple[Projection, Tensor]] = []

    def note(path: str, module: Any, args: Any, output: Tensor) -> None:
        called.append((Projection(path, module, args[0].flatten(0, -2)[0].clone(), output.shape[-1]), args[0]))

    with ExitStack() as hooks:
        for outer in program.paths:
            for path, module in _linear_modules(outer, model.get_submodule(outer)):
                hooks.enter_context(module.register_forward_hook(partial(note, path)))
        program(stream)
    if len(called) < 2 or not all(x.shape == stream.shape and torch.equal(x, called[0][1]) for _, x in called[:-1]):
        raise CannotSplit("q, k and v are not linear projections of its input")
    return [projection for projection, _ in called]


def _with_own_values(program: Program, model: Any, stream: Tensor, projections: list[Projection]) -> list[Projection]:
    """If the second of two projections goes whole to two modules, such as the norms of k and v, each gets a copy."""
    if len(projections) != 2:
        return projections
    (queries, shared), outputs, takers = projections, list[Tensor](), list[str]()

    def note(path: str, _: Any, args: Any) -> None:
        if outputs and len(args) == 1 and torch.is_tensor(args[0]) and args[0].flatten().equal(outputs[0].flatten()):
            takers.append(path)

    with ExitStack() as hooks:
        hooks.enter_context(shared.module.register_forward_hook(lambda _, __, output: outputs.append(output)))
        owner = shared.path.rpartition(".")[0]
        for name, module in model.get_submodule(owner).named_children():
            hooks.enter_context(module.register_forward_pre_hook(partial(note, f"{owner}.{name}")))
        program(stream)
    copies = [replace(shared, path=path, origin=shared.path) for path in takers]
    return [queries, *copies] if len(copies) == 2 else projections


def _linear_modules(path: str, module: Any) -> Iterator[tuple[str, Any]]:
    """The outermost ones, since an adapter holds several within it."""
    if hasattr(module, "in_features") or hasattr(module, "nx"):  # the second is GPT-2's Conv1D
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _linear_modules(f"{path}.{name}", child)


def _call_containing(program: Program, path: str) -> Call:
    return next(call for call in program.calls if not call.function and f"{path}.".startswith(f"{call.path}."))


def _count_heads(model: Any, call: Call) -> int:
    """Layers may differ, so attention's own count goes before the config's."""
    for owner in model.get_submodule(call.path), model.config.get_text_config():
        for name in "num_heads", "num_attention_heads", "n_heads", "n_head":
            if isinstance(n_heads := getattr(owner, name, None), int):
                return n_heads
    raise CannotSplit("its number of heads is not given")


def _core(program: Program, model: Any, projections: list[Projection], out: Projection) -> AttentionCore:
    projected: dict[str, Tensor] = {}
    forwards = _stand_ins(projections, projected, model)
    # Only this layer is copied, since a copy of the whole model for each layer would take long.
    modules = {
        path: with_forwards(model.get_submodule(path), forwards | {out.path: finish_with_input}, path)
        for path in program.paths
    }
    widths = {each.path: each.d_out for each in projections}
    return AttentionCore(replace(program, modules=modules), projected, widths, len(projections[0].like))


def _stand_ins(projections: list[Projection], projected: dict[str, Tensor], model: Any) -> dict[str, Any]:
    """By path, the `forward`s that give the `projected` tensors in place of the projections' outputs."""
    forwards: dict[str, Any] = {x.origin or x.path: partial(stored_output, projected, x.path) for x in projections}
    copies = (each.path for each in projections if each.origin)
    return forwards | {path: partial(_on_own_copy, model.get_submodule(path), projected, path) for path in copies}


def _on_own_copy(module: Any, projected: dict[str, Tensor], path: str, x: Tensor) -> Tensor:
    return module(projected[path].reshape(x.shape))


def _with_keys(core: AttentionCore, earlier: SplitAttention, model: Any) -> AttentionCore:
    """The `earlier` layer's code also makes its own queries, which are zeros here and are not used."""
    queries, *shared = earlier.projections
    forwards = _stand_ins(shared, core.projected, model)
    forwards[queries.path] = lambda x: x.new_zeros(*x.shape[:-1], queries.d_out)
    program = earlier.core.program
    modules = {path: with_forwards(model.get_submodule(path), forwards, path) for path in program.paths}
    widths = core.widths | {each.path: each.d_out for each in shared}
    return replace(core, widths=widths, keys=replace(program, modules=modules))


def _works_in_place(core: AttentionCore, layout: Layout, whole: Sublayer, like: Tensor) -> bool:
    x = like.new_ones(2, 3, sum(core.widths.values()))
    try:
        layout.run(replace(core, works_in_place=False), x, layout.three_tokens, whole.number)
    except RuntimeError:  # it takes a view that only a tensor of its own allows
        return True
    return x._version > 0


@torch.enable_grad()
def _blocks(core: AttentionCore, layout: Layout, whole: Sublayer, n_heads: int, like: Tensor) -> tuple[list[int], bool]:
    """Which block of columns is each head's q, k, v and any gate; and whether a norm spans several heads' blocks.

    A head's output at the last position depends on k and v at earlier positions, but on q only at its own. It is zero
    if v is, which is not so of k.
    """
    d_head, width = len(like) // n_heads, sum(core.widths.values())
    if len(like) % n_heads or width % d_head:
        raise CannotSplit("its projections do not divide into heads of one width")
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    x = (0.3 * random(3, width // d_head, d_head)).to(like).repeat(n_heads, 1, 1, 1).requires_grad_()

    def head_of_each_row(x: Tensor) -> Tensor:
        """Row h of the batch is there for head h. This gives those heads at the last position, as [d_head, head]."""
        heads = layout.run(core, x.flatten(2), layout.three_tokens, whole.number)[0]
        return heads[:, -1].unflatten(-1, (n_heads, d_head)).diagonal()

    def is_value(block: Tensor) -> Tensor:
        kept = (torch.arange(x.shape[2]) != block[:, None]).to(like)[:, None, :, None]
        return (head_of_each_row(x.detach() * kept) == 0).all(0).cpu()

    (gradient,) = torch.autograd.grad((head_of_each_row(x) * random(d_head, 1).to(like)).sum(), x)
    dependence = widen(gradient).square().sum(-1).cpu()  # [head, position, block]
    on_earlier = dependence[:, :-1].sum(1)
    is_local, (first, second) = on_earlier.sum(0) == 0, on_earlier.topk(2).indices.T
    q, *gate = dependence[:, -1].where(is_local, 0).topk(2 if is_local.sum() == 2 * n_heads else 1).indices.T
    v = first.where(is_value(first), second)
    k = second.where(v == first, first)
    blocks, group = torch.cat([q, k, v, *gate]).tolist(), max(n_heads // len(k.unique()), 1)
    is_grouped = all(each.tolist() == each[::group].repeat_interleave(group).tolist() for each in (k, v))
    n_expected = (1 + len(gate)) * n_heads + 2 * n_heads // group
    if not (is_grouped and is_value(v).all() and len(set(blocks)) == x.shape[2] == n_expected):
        raise CannotSplit("its projections give something other than one q, k and v for each head")
    has_shared_norm = bool(((dependence.sum(1) > 0).sum(-1) > 3 + len(gate)).any())
    # A norm before attention leaves each head its own values. With only one block of values, that cannot be seen.
    if has_shared_norm and (group == n_heads or (on_earlier[:, v.unique()] > 0).sum(-1).max() > 1):
        raise CannotSplit("its heads are mixed with each other before the output projection")
    return blocks, has_shared_norm
