"""The slow twin of neurons: plain hooks on modules that are named here, one example and one expert at a time."""

import re
from contextlib import ExitStack
from functools import cache, partial

import torch

from benchmarks.census.tiny_models import tiny_model
from edgewise.models.loading.language_model import load_model
from tests import tiny
from tests.variants import adapted

BUILDERS = {
    "dense": lambda: tiny.hugging_face("gpt2", layers=2),
    "gated, with an adapter": lambda: adapted(tiny.hugging_face("llama", layers=2)),
    "with a norm after it": lambda: tiny.hugging_face("gemma2", layers=2),
    "experts, and a shared one": lambda: tiny_model("qwen2_moe"),
}
ROWS = [
    {"clean": f"{i}ab=", "corrupted": f"{i}cd=", "answer": "1", "wrong_answer": "2", "subtask": "xy"[i % 2]}
    for i in range(16)
]
_SITE = re.compile(r"\.(\d+)\.mlp\.(c_proj|down_proj|experts|shared_expert\.down_proj)$")


@cache
def loaded(kind):
    return load_model(BUILDERS[kind](), tiny.tokenizer(), dtype="float32")


def units_of(source):
    """By each neuron's name, its module and its number there."""
    units, counts = {}, {}
    for path, module in source.named_modules():
        if found := _SITE.search(path):
            size = next(getattr(module, x) for x in ("num_experts", "nx", "in_features") if hasattr(module, x))
            first = counts.get(found[1], 0)
            units |= {f"m{found[1]}.n{first + i}": (module, i) for i in range(size)}
            counts[found[1]] = first + size
    return units


def hook_units(units, passed, hooks):
    """Each neuron's or expert's values go through `passed(name, values)`."""

    def at_projection(names, _, args):
        x = args[0].flatten(0, -2)
        return torch.stack([passed(name, x[:, i]) for i, name in enumerate(names)], -1).view_as(args[0])

    def at_experts(names, module, args, _):
        x, chosen, weights = args
        return sum(passed(name, module.forward(x, chosen, weights * (chosen == i))) for i, name in enumerate(names))

    for module in {module for module, _ in units.values()}:
        names = [name for name, (own, _) in units.items() if own is module]
        if hasattr(module, "num_experts"):
            hooks.enter_context(module.register_forward_hook(partial(at_experts, names)))
        else:
            hooks.enter_context(module.register_forward_pre_hook(partial(at_projection, names)))


def hooked(source, tokens, donor=None, mask=None, embedding=None):
    """The logits, and each neuron's values. Where `mask` [position, neuron] is true, those are the `donor`'s."""
    units, values = units_of(source), {}
    columns = {name: i for i, name in enumerate(units)}

    def passed_on(name, own):
        if donor is not None:
            own = torch.where(mask[:, columns[name]].view(-1, *[1] * (own.ndim - 1)), donor[name], own)
        values[name] = own
        return own

    with ExitStack() as hooks:
        for module, _ in units.values():
            if hasattr(module, "num_experts"):
                module.config._experts_implementation = "eager"
        hook_units(units, passed_on, hooks)
        given = {"input_ids": torch.tensor([tokens])} if embedding is None else {"inputs_embeds": embedding[None]}
        return source(**given, use_cache=False).logits[0], {name: values[name] for name in units}
