"""The slow twin of `PatchableModel`: plain hooks on the Hugging Face model, with nothing from edgewise's engine."""

from contextlib import ExitStack
from functools import cache, partial

import torch

import edgewise
from benchmarks.census.tiny_models import tiny_model
from tests import tiny
from tests.neurons.hooks import hook_units, units_of

PROMPT, SOURCE = "ab=cd+", "xb=cy+"
KINDS = {"dense": "gpt2", "gated": "llama", "post-norm": "gemma2", "experts": "qwen2_moe"}

# The layers and the final norm; and in a layer, attention's output projection and last module, and the MLP's first
# and last.
_LLAMA = "model.layers", "model.norm", "self_attn.o_proj", "self_attn.o_proj", "post_attention_layernorm", "mlp"
_PATHS = {
    "gpt2": ("transformer.h", "transformer.ln_f", "attn.c_proj", "attn.c_proj", "ln_2", "mlp"),
    "gemma2": (*_LLAMA[:3], "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
}


@cache
def both(family):
    source = tiny.hugging_face(family) if family in tiny.CONFIGS else tiny_model(family)
    return source, edgewise.PatchableModel(source, tokenizer=tiny.tokenizer())


@cache
def tokens_of(text):
    return [0, *tiny.tokenizer().encode(text)]


def only_at(positions, function):
    """A hook that acts at some tokens."""

    def hook(x):
        changed = x.clone()
        changed[positions] = function(x)[positions]
        return changed

    return hook


def hooked(source, tokens, functions=None):
    """The logits, and the values by name, with each function's result in place of the value of its name."""
    layers, final_norm, out, attention_end, mlp_start, mlp_end = _PATHS.get(source.config.model_type, _LLAMA)
    layers, n_heads, seen, kept = source.get_submodule(layers), source.config.num_attention_heads, {}, {}

    def passed(name, x):
        seen[name] = (functions or {}).get(name, lambda x: x)(x)
        return seen[name]

    def on_stream(number, _, args):
        return passed(f"resid{number}", args[0][0] if number else passed("input", args[0][0]))[None], *args[1:]

    def before_out(module, args):
        masks = torch.eye(n_heads).repeat_interleave(args[0].shape[-1] // n_heads, 1)[:, None]
        kept["heads"] = module.forward(args[0] * masks) - module.forward(0 * args[0])

    def after_attention(number, module, args, y):
        heads = kept["heads"]
        if attention_end != out:
            heads = heads * (args[0].square().mean(-1, keepdim=True) + module.eps).rsqrt() * (1 + module.weight)
        y = y[0] + sum(passed(f"a{number}.h{i}", head) - head for i, head in enumerate(heads))
        return passed(f"a{number}", y)[None]

    def before_mlp(number, _, args):  # the layer holds the stream itself, so the change reaches that with the MLP's
        kept["change"] = passed(f"resid{number}.mid", args[0][0]) - args[0]
        return args[0] + kept["change"]

    def after_mlp(number, _, __, y):
        return passed(f"m{number}", y[0]) + kept["change"]

    with ExitStack() as hooks:
        hook_units(units_of(source), passed, hooks)
        for number, layer in enumerate([*layers, source.get_submodule(final_norm)]):
            hooks.enter_context(layer.register_forward_pre_hook(partial(on_stream, number)))
        for number, layer in enumerate(layers):
            hooks.enter_context(layer.get_submodule(out).register_forward_pre_hook(before_out))
            hooks.enter_context(
                layer.get_submodule(attention_end).register_forward_hook(partial(after_attention, number))
            )
            hooks.enter_context(layer.get_submodule(mlp_start).register_forward_pre_hook(partial(before_mlp, number)))
            hooks.enter_context(layer.get_submodule(mlp_end).register_forward_hook(partial(after_mlp, number)))
        return source(torch.tensor([tokens]), use_cache=False).logits[0], seen


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected.to(ours), atol=3e-5, rtol=1e-5)
