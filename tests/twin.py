"""The slow, obvious twin of the engine: Hugging Face's own modules under hooks, one example at a time, in float64.

Every function takes a Hugging Face model, and nothing here comes from edgewise. Hooks give each destination its own
input, which is the sum of its sources' outputs. The model runs on a batch with one row for each head, so that each head
can read its own q, k and v.
"""

import copy
from contextlib import ExitStack
from functools import cache, partial
from types import SimpleNamespace

import torch
import transformers
from torch.overrides import TorchFunctionMode

# Where each family keeps its modules. A projection that computes q, k and v at once is named three times.
_LLAMA = {
    "layers": "model.layers",
    "final_norm": "model.norm",
    "attention_norm": "input_layernorm",
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
}
_GEMMA = _LLAMA | {
    "attention_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
_PATHS = {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi": _LLAMA | {"final_norm": "model.final_layernorm", "out": "self_attn.dense", "mlp_norm": "input_layernorm"},
    "gpt_neox": _LLAMA
    | {
        "layers": "gpt_neox.layers",
        "final_norm": "gpt_neox.final_layer_norm",
        "qkv": ["attention.query_key_value"] * 3,
        "out": "attention.dense",
    },
    "gpt2": {
        "layers": "transformer.h",
        "final_norm": "transformer.ln_f",
        "attention_norm": "ln_1",
        "qkv": ["attn.c_attn"] * 3,
        "out": "attn.c_proj",
        "mlp_norm": "ln_2",
    },
    "attention_only": {
        "layers": "layers",
        "final_norm": "final_norm",
        "attention_norm": "norm",
        "qkv": ["qkv"] * 3,
        "out": "out",
    },
}


class _NoFloat32(TorchFunctionMode):
    """Hugging Face's norms, rotary tables and softmax cast to float32, which would hide errors below 1e-7."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        function = torch.Tensor.double if function is torch.Tensor.float else function
        args = [torch.float64 if x is torch.float32 else x for x in args]
        kwargs = kwargs and {name: torch.float64 if x is torch.float32 else x for name, x in kwargs.items()}
        return function(*args, **kwargs or {})


@cache
def _in_float64(model):
    with torch.random.fork_rng(devices=[]):
        wide = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(model.config), dtype=torch.float64, attn_implementation="eager"
        )
    wide.load_state_dict(model.state_dict())
    for name, buffer in model.named_buffers():  # such as Gemma's embedding scale, which the model holds rounded
        wide.get_buffer(name).copy_(buffer)
    return wide.eval().requires_grad_(False)


def _paths(model):
    return _PATHS.get(model.config.model_type, _LLAMA)


def embed(model, tokens):
    """The output of the source `input`, which is what the first layer reads."""
    return _embedded(_in_float64(model), tuple(tokens)).clone()


@cache
def _embedded(model, tokens):
    seen = []
    first = model.get_submodule(_paths(model)["layers"])[0]
    with first.register_forward_pre_hook(lambda module, args: seen.append(args[0][0])):
        model(torch.tensor([tokens]), use_cache=False)
    return seen[0]


def run(model, embedding, ablated=None, is_ablated=lambda edge: False, amount=1, unmatched=None):
    """The logits, each source's output by name, and each destination's input with the names of its sources.

    An ablated edge is moved by `amount` of the way to its ablated value. A dict gives each edge its own.
    `unmatched` is added to the heads' outputs. By default it is that of `ablated`, where input->head<v> is ablated.
    """
    model = _in_float64(model)
    stream = _Stream(embedding, ablated, is_ablated, amount)
    stream.unmatched = unmatched or {
        head: x * (amount[edge] if isinstance(amount, dict) else amount)
        for head, x in (ablated or {}).get("unmatched", {}).items()
        if is_ablated(edge := f"input->{head}<v>")
    }
    with ExitStack() as hooks, _NoFloat32():
        for number, layer in enumerate(model.get_submodule(_paths(model)["layers"])):
            for hook in _Layer(model.config, layer, number, _paths(model), stream).hooks():
                hooks.enter_context(hook)
        final_norm = model.get_submodule(_paths(model)["final_norm"])
        hooks.enter_context(final_norm.register_forward_pre_hook(lambda *_: stream.read("logits", stream.now())[None]))
        # The tokens give only the shape, since hooks replace every input.
        tokens = torch.full((model.config.num_attention_heads, len(embedding)), 2)
        return model(tokens, use_cache=False).logits[0], stream.outputs, stream.inputs


class _Stream:
    """The residual stream, kept as its terms: each source's output, and attention's biases."""

    def __init__(self, embedding, ablated, is_ablated, amount):
        self.outputs, self.inputs, self.bias = {"input": embedding}, {}, 0
        self.ablated, self.is_ablated, self.amount = ablated, is_ablated, amount

    def now(self):
        return list(self.outputs), self.bias

    def read(self, destination, moment):
        sources, bias = moment
        terms = []
        for source in sources:
            output = self.outputs[source]
            if self.is_ablated(edge := f"{source}->{destination}"):
                amount = self.amount[edge] if isinstance(self.amount, dict) else self.amount
                output = torch.lerp(output, self.ablated[source], amount)
            terms.append(output)
        total = torch.stack(terms).sum(0) + bias
        self.inputs[destination] = (total, sources)
        return total


class _Layer:
    """The hooks of one layer. They call a module's `forward` directly, which runs no hook."""

    def __init__(self, config, layer, number, paths, stream):
        self.config, self.layer, self.number, self.stream = config, layer, number, stream
        roles = paths.keys() - {"layers", "final_norm", "qkv"}
        self.modules = {role: layer.get_submodule(paths[role]) for role in roles}
        self.projections = list(map(layer.get_submodule, paths["qkv"]))
        self.heads = [f"a{number}.h{head}" for head in range(config.num_attention_heads)]

    def hooks(self):
        yield self.layer.register_forward_pre_hook(self.note_start)
        for kind, projection in enumerate(self.projections):
            yield projection.register_forward_hook(partial(self.project, kind))
        yield self.modules["out"].register_forward_pre_hook(self.write_heads)
        if "mlp_norm" in self.modules:
            yield self.layer.mlp.register_forward_pre_hook(self.read_mlp)
            yield self.modules.get("mlp_post_norm", self.layer.mlp).register_forward_hook(self.write_mlp)

    def note_start(self, module, args):
        self.start = self.stream.now()

    def project(self, kind, module, args, output):
        """Row h gets the q, k or v of head h's own input."""
        inputs = torch.stack([self.stream.read(f"{head}<{'qkv'[kind]}>", self.start) for head in self.heads])
        projected = module.forward(self.modules["attention_norm"].forward(inputs))
        if len(set(self.projections)) == 3:
            return projected
        # GPT-NeoX lays out q, k and v head by head. The others have all q, then all k, then all v.
        repeats = len(self.heads) if self.config.model_type == "gpt_neox" else 1
        kinds = torch.arange(3).repeat_interleave(output.shape[-1] // 3 // repeats).repeat(repeats)
        return torch.where(kinds == kind, projected, output)

    def write_heads(self, module, args):
        """Head h's output is what the output projection makes of row h, with that row's other heads set to zero."""
        is_own = torch.eye(len(self.heads)).repeat_interleave(args[0].shape[-1] // len(self.heads), 1)
        bias = 0 if module.bias is None else module.bias
        outputs = module.forward(args[0] * is_own[:, None]) - bias
        if norm := self.modules.get("attention_post_norm"):  # each head's share of the normed sum
            total = outputs.sum(0)
            outputs = outputs * (1 + norm.weight) * (total.pow(2).mean(-1, keepdim=True) + norm.eps).rsqrt()
        for head, output in zip(self.heads, outputs, strict=True):
            self.stream.outputs[head] = output + self.stream.unmatched.get(head, 0)
        self.stream.bias = self.stream.bias + bias

    def read_mlp(self, module, args):
        is_parallel = self.config.model_type == "phi" or getattr(self.config, "use_parallel_residual", False)
        stream = self.stream.read(f"m{self.number}", self.start if is_parallel else self.stream.now())
        return self.modules["mlp_norm"].forward(stream[None])

    def write_mlp(self, module, args, output):
        self.stream.outputs[f"m{self.number}"] = output[0]


def measure(metric, pair, logits, clean_logits):
    logits, clean_logits = logits[-len(pair.answer) :], clean_logits[-len(pair.answer) :].detach()
    if metric == "kl":
        return (clean_logits.softmax(-1) * (clean_logits.log_softmax(-1) - logits.log_softmax(-1))).sum()
    if metric == "logit-diff":
        return logits[0, pair.answer[0]] - logits[0, pair.wrong[0]]
    if metric == "prob-diff":
        return logits[0].softmax(-1)[list(pair.right)].sum() - logits[0].softmax(-1)[list(pair.wrong)].sum()
    answer, wrong = torch.tensor(pair.answer), torch.tensor(pair.wrong)
    return metric(logits, SimpleNamespace(answer=answer, wrong_answer=wrong, clean_logits=clean_logits))


def ablated_outputs(model, pair, ablation, pairs):
    if ablation == "corrupted":
        outputs = run(model, embed(model, pair.corrupted))[1]
        if len(pair.clean) == len(pair.corrupted):
            return outputs
        outputs = {name: x[list(pair.counterparts)] for name, x in outputs.items()}
        from_inputs = run(model, outputs["input"], outputs, lambda edge: True)[1]
        return outputs | {"unmatched": {name: outputs[name] - x for name, x in from_inputs.items() if ".h" in name}}
    runs = [run(model, embed(model, other.clean))[1] for other in pairs]
    means = {name: torch.cat([outputs[name] for outputs in runs]).mean(0) for name in runs[0]}
    return {name: mean.expand(len(pair.clean), -1) * (ablation == "mean") for name, mean in means.items()}


def attribution(model, pair, metric, steps, ablation="corrupted", pairs=()):
    """One pair's scores by name: `eap-ig`, or with no steps, `eap`."""
    clean, corrupted = embed(model, pair.clean), embed(model, pair.corrupted)[list(pair.counterparts)]
    clean_logits, clean_outputs, _ = run(model, clean)
    ablated = ablated_outputs(model, pair, ablation, pairs)
    path = [corrupted + k / steps * (clean - corrupted) for k in range(steps)] if steps else [clean]
    scores, unmatched = {}, ablated.get("unmatched", {})
    for k, embedding in enumerate(path):
        added = {head: (x * (1 - k / steps if steps else 0)).requires_grad_() for head, x in unmatched.items()}
        logits, _, inputs = run(model, embedding.requires_grad_(), unmatched=added)
        taps = [*(x for x, _ in inputs.values()), *added.values()]
        gradients = torch.autograd.grad(measure(metric, pair, logits, clean_logits), taps)
        for (head, x), gradient in zip(unmatched.items(), gradients[len(inputs) :], strict=True):
            scores[f"input->{head}<v>"] = scores.get(f"input->{head}<v>", 0) + float((x * gradient).sum()) / len(path)
        for (destination, (_, sources)), gradient in zip(inputs.items(), gradients[: len(inputs)], strict=True):
            for source in sources:
                score = float(((ablated[source] - clean_outputs[source]) * gradient).sum().detach()) / len(path)
                scores[f"{source}->{destination}"] = scores.get(f"{source}->{destination}", 0) + score
    return scores


def logit_changes(model, pair, edges, ablation="corrupted", pairs=()):
    """The clean distribution [scored token, vocab], and δ [edge, scored token, vocab] as a Jacobian-vector product."""
    clean, ablated = embed(model, pair.clean), ablated_outputs(model, pair, ablation, pairs)

    def change(edge):
        def logits(amount):
            return run(model, clean, ablated, edge.__eq__, amount)[0][-len(pair.answer) :]

        zero = torch.zeros((), dtype=torch.float64)
        return torch.autograd.functional.jvp(logits, zero, zero + 1)[1]

    return run(model, clean)[0][-len(pair.answer) :].softmax(-1), torch.stack(list(map(change, edges)))


def fisher_matrix(p):
    return p.diag() - p.outer(p)


def fisher_root(p):
    """The matrix that turns random signs into a probe. Times its own transpose, it is F."""
    root = p.sqrt().diag() - p.outer(p.sqrt())
    torch.testing.assert_close(root @ root.T, fisher_matrix(p), atol=1e-15, rtol=0)
    return root


@torch.no_grad()
def patched(model, pair, metric, edge_sets, ablation="corrupted", pairs=()):
    """The metric of one pair with each set of edges ablated."""
    clean = embed(model, pair.clean)
    clean_logits, ablated = run(model, clean)[0], ablated_outputs(model, pair, ablation, pairs)
    return torch.stack(
        [measure(metric, pair, run(model, clean, ablated, edges.__contains__)[0], clean_logits) for edges in edge_sets]
    )


@torch.no_grad()
def distances(model, pair, edge_sets, ablation="corrupted", pairs=()):
    """The total variation distance of one pair from its clean run, with each set of edges ablated."""
    clean, scored = embed(model, pair.clean), slice(-len(pair.answer), None)
    p, ablated = run(model, clean)[0][scored].softmax(-1), ablated_outputs(model, pair, ablation, pairs)
    qs = (run(model, clean, ablated, edges.__contains__)[0][scored].softmax(-1) for edges in edge_sets)
    return torch.stack([1 - torch.minimum(p, q).sum(-1).prod() for q in qs])
