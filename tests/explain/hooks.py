"""The slow twin of `explain`: plain hooks on a Hugging Face model, one whole run for each patch."""

import math
import re
from contextlib import ExitStack
from functools import partial

import torch

# For each family: its blocks, the output projection of its attention, its MLP's last module, and the two norms before.
_LLAMA = "model.layers", "self_attn.o_proj", "mlp", "input_layernorm", "post_attention_layernorm"
PATHS = {
    "gpt2": ("transformer.h", "attn.c_proj", "mlp", "ln_1", "ln_2"),
    "gpt_neox": ("gpt_neox.layers", "attention.dense", "mlp", "input_layernorm", "post_attention_layernorm"),
    "llama": _LLAMA,
    "deepseek_v3": ("model.layers", "self_attn", "mlp", "input_layernorm", "post_attention_layernorm"),
    "mamba": ("backbone.layers", "mixer", None, "norm", None),
    "olmo2": ("model.layers", "self_attn.o_proj", "post_feedforward_layernorm", None, None),
}


def log_odds(logits, answer):
    p = logits[-len(answer) :].double().softmax(-1)[range(len(answer)), list(answer)].prod()
    return math.log(p / (1 - p))


class Hooked:
    """A node's value is its columns of the output projection's input for a head, and otherwise its module's output."""

    def __init__(self, model, answer):
        self.model, self.answer = model, answer
        self.blocks, self.mixer, self.mlp, *self.norms = PATHS[model.config.model_type]

    def module(self, name, path=None):
        layer = re.match(r"[a-z](\d+)", name)[1]
        return self.model.get_submodule(f"{self.blocks}.{layer}.{path or (self.mlp if name[0] == 'm' else self.mixer)}")

    def columns(self, name, width):
        if ".h" not in name:
            return slice(None)
        head, size = int(name.partition(".h")[2]), width // self.model.config.num_attention_heads
        return slice(head * size, (head + 1) * size)

    @torch.no_grad()
    def run(self, tokens, values=None, watched=(), added=None):
        """L, and the `watched` nodes' values. `values` replace those of (name, position).

        `added` is a node, a position and a vector: that node's sublayer alone reads the stream with it added there.
        """
        values, seen = values or {}, {}

        def edit(name, x):
            x, columns = x.clone(), self.columns(name, x.shape[-1])
            for position in (position for own, position in values if own == name):
                x[0, position, columns] = values[name, position]
            seen[name] = x[0, :, columns].clone()
            return x

        def at_input(name, _, args):
            return edit(name, args[0]), *args[1:]

        def at_output(name, _, __, y):
            return (edit(name, y[0]), *y[1:]) if isinstance(y, tuple) else edit(name, y)

        def shifted(_, args):
            x = args[0].clone()
            x[0, added[1]] += added[2]
            return x

        with ExitStack() as hooks:
            for name in {*watched, *(name for name, _ in values)}:
                if ".h" in name:
                    hooks.enter_context(self.module(name).register_forward_pre_hook(partial(at_input, name)))
                else:
                    hooks.enter_context(self.module(name).register_forward_hook(partial(at_output, name)))
            if added:
                norm = self.module(added[0], self.norms[added[0][0] == "m"])
                hooks.enter_context(norm.register_forward_pre_hook(shifted))
            return log_odds(self.model(torch.tensor([tokens]), use_cache=False).logits[0], self.answer), seen

    @torch.no_grad()
    def written(self, tokens, name):
        """What a node adds to the stream at each token, up to a bias."""
        if name == "input":
            read = []
            with self.module("a0", self.norms[0]).register_forward_pre_hook(lambda _, args: read.append(args[0][0])):
                self.run(tokens)
            return read[0]
        value = self.run(tokens, watched=[name])[1][name]
        if ".h" not in name:
            return value
        whole = value.new_zeros(len(value), value.shape[1] * self.model.config.num_attention_heads)
        whole[:, self.columns(name, whole.shape[1])] = value
        return self.module(name)(whole)

    def site(self, ours, theirs, name, here, there):
        """The change in L on `ours` when the node at `here` gives what it gave on `theirs` at `there`."""
        donated = self.run(theirs, watched=[name])[1][name][there]
        return self.run(ours, {(name, here): donated})[0] - self.run(ours)[0]

    def edge(self, ours, theirs, source, here, there, target, at):
        change = self.written(theirs, source)[there] - self.written(ours, source)[here]
        new = self.run(ours, watched=[target], added=(target, here, change))[1][target][at]
        return self.run(ours, {(target, at): new})[0] - self.run(ours)[0]

    @torch.no_grad()
    def direct(self, ours, theirs, name, here, there):
        change = torch.zeros_like(self.written(ours, name))
        change[here] = self.written(theirs, name)[there] - self.written(ours, name)[here]
        parent = self.model.get_submodule(self.blocks.rpartition(".")[0])
        norm = next(module for key, module in reversed([*parent.named_children()]) if re.search("ln_f|norm", key))
        with norm.register_forward_pre_hook(lambda _, args: args[0] + change):
            patched = self.run(ours)[0]
        return patched - self.run(ours)[0]
