"""Edge scores by plain forward hooks on a Hugging Face model, for one unpadded pair. Nothing here is from edgewise.

With z a source's output, the edge u->v is patched by an amount t when v reads

    stream + t · (z_u(corrupted) − z_u(clean))

and everything else reads the stream as it is. The exact score is metric(t = 1) − metric(t = 0), and the EAP score is
the metric's derivative at t = 0. Every patched run is the model's own forward pass.

If the model scales its stream between u and v, the change is scaled too, by factors that are fitted to the streams that
the hooks see. An edge from `input` also moves any embedding that v has of its own. A head that uses an earlier layer's
keys and values is given those of a patched run of that layer, and no other layer is.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import torch


@dataclass(frozen=True)
class Sublayer:
    """Where one sublayer is. Paths are those of `model.get_submodule`."""

    name: str
    readers: Sequence[str]  # The modules that take the stream as input for this sublayer.
    modules: Sequence[str]  # Its modules, in the order that they run.
    n_read: int  # How many earlier sublayers are in the stream that it reads.
    n_heads: int = 0  # 0 if it is not split into heads.
    out: str | None = None  # The output projection.
    # qkv["k"][h] is a projection, and the columns of its output that hold the key of query head h.
    qkv: Mapping[str, Sequence[tuple[str, slice]]] = field(default_factory=dict)

    # Modules whose outputs are added to the last module's, as a shared expert's is to the routed experts'.
    beside: Sequence[str] = ()
    # An embedding of its own: a module and the place of that tensor among its arguments, or None for its output.
    own_input: tuple[str, int | None] | None = None
    keys_from: str | None = None  # The sublayer whose projections give its keys and values.

    def output(self, run):
        return sum(run.outputs[path] for path in [self.modules[-1], *self.beside])

    @property
    def sources(self):
        return [f"{self.name}.h{head}" for head in range(self.n_heads)] or [self.name]

    @property
    def destinations(self):
        return [f"{head}<{kind}>" for head in self.sources for kind in "qkv"] if self.n_heads else [self.name]


class DescriptionError(ValueError):
    """The model does not do what its description says."""


def logit_diff(answer, wrong):
    return lambda logits, clean_logits: logits[-1, answer] - logits[-1, wrong]


def kl(n_scored=1):
    """KL(clean ‖ patched), summed over the last `n_scored` positions."""

    def metric(logits, clean_logits):
        log_p, log_q = clean_logits[-n_scored:].log_softmax(-1), logits[-n_scored:].log_softmax(-1)
        return (log_p.exp() * (log_p - log_q)).sum()

    return metric


class Oracle:
    """The edges of one pair of token sequences. `clean` and `corrupted` hold each source's output [token, d_model].

    A description is refused unless its sources add up to the stream, and each sublayer writes its corrupted output
    when all of its edges are patched, both within the relative error `tolerance`.
    """

    @torch.no_grad()
    def __init__(self, model, sublayers, final_readers, clean, corrupted, tolerance=1e-4):
        if len(clean) != len(corrupted):
            raise ValueError(f"The sequences must be equally long, not {len(clean)} and {len(corrupted)} tokens.")
        self.model, self.tokens, self.tolerance = model, clean, tolerance
        self.sublayers = {sublayer.name: sublayer for sublayer in sublayers}
        self.final_readers, self._runs_between = final_readers, {}
        self._clean_run, corrupted_run = self._run(clean), self._run(corrupted)
        self._scales, self._adds_stream, self._carries = self._fit_writes(self._clean_run, corrupted_run)
        self._own_changes = {name: corrupted_run.own[name] - x for name, x in self._clean_run.own.items()}
        self.clean, self.corrupted = self._sources(self._clean_run), self._sources(corrupted_run)
        for name, sublayer in self.sublayers.items():
            change = corrupted_run.streams[sublayer.n_read] - self._clean_run.streams[sublayer.n_read]
            if sublayer.keys_from:
                both = sublayer, self.sublayers[sublayer.keys_from]
                streams = {path: corrupted_run.streams[each.n_read] for each in both for path in each.readers}
                patched = self._run(self.tokens, {path: lambda _, x=x: x for path, x in streams.items()})
            else:
                patched = self._patch_sublayer(sublayer, change, own_amount=1)
            write = self._write(sublayer, patched)
            self._require(write, self.corrupted[name], f"{name} depends on more than the input of its readers")

    def edges(self):
        sources = [["input"], *(sublayer.sources for sublayer in self.sublayers.values())]
        reads = [(x, self._reader(each, x).n_read) for each in self.sublayers.values() for x in each.destinations]
        reads.append(("logits", len(self.sublayers)))
        return [f"{source}->{name}" for name, n_read in reads for group in sources[: n_read + 1] for source in group]

    @torch.no_grad()
    def exact(self, edge, metric):
        """`metric` takes the patched and the clean logits, each [token, vocab]."""
        clean_logits = self._clean_run.logits
        return float(metric(self.logits(edge), clean_logits) - metric(clean_logits, clean_logits))

    def eap(self, edge, metric):
        return self.slopes(edge, [metric])[0]

    @torch.enable_grad()
    def slopes(self, edge, metrics):
        """The EAP score under each metric."""
        amount = torch.zeros((), dtype=torch.float64, requires_grad=True)
        logits = self.logits(edge, amount)
        values = (metric(logits, self._clean_run.logits) for metric in metrics)
        return [float(torch.autograd.grad(value, amount, retain_graph=True)[0]) for value in values]

    def eap_ig(self, edge, metric, steps, first_block):
        """The mean EAP score over runs from embeddings between the corrupted and the clean one, with Δ unchanged."""
        scores = []
        for step in range(steps):
            shift = (1 - step / steps) * (self.corrupted["input"] - self.clean["input"])
            hook = partial(_shift_input, shift)
            with ExitStack() as hooks:
                block = self.model.get_submodule(first_block)
                hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
                for name, change in self._own_changes.items():
                    edit = ((1 - step / steps) * change).add
                    hooks.enter_context(_hook_own(self.model, self.sublayers[name].own_input, edit))
                between = copy.copy(self)
                if (step, steps) not in self._runs_between:
                    with torch.no_grad():
                        self._runs_between[step, steps] = self._run(self.tokens)
                between._clean_run = self._runs_between[step, steps]
                scores.append(between.eap(edge, metric))
        return sum(scores) / steps

    def logits(self, edge, amount=1.0):
        """The logits [token, vocab], in float64, with one edge patched by `amount`."""
        if edge not in self.edges():
            raise ValueError(f"{edge} is not an edge of this graph.")
        source, destination = edge.split("->")
        change = amount * (self.corrupted[source] - self.clean[source])
        if destination == "logits":
            change = change * self._carry(source, len(self.sublayers))
            return self._run(self.tokens, inputs=dict.fromkeys(self.final_readers, lambda x: x + change)).logits
        name, _, head = destination.partition(".h")
        sublayer = self.sublayers[name]
        reader = self._reader(sublayer, destination)
        change = change * self._carry(source, reader.n_read)
        if not head:
            return self._patch_sublayer(sublayer, change, own_amount=amount * (source == "input")).logits
        return self._patch_head(sublayer, int(head[:-3]), head[-2], self._patch_sublayer(reader, change, True)).logits

    def _reader(self, sublayer, destination):
        """The sublayer whose modules take the stream for this destination."""
        is_shared = sublayer.keys_from and destination.endswith(("<k>", "<v>"))
        return self.sublayers[sublayer.keys_from] if is_shared else sublayer

    def _carry(self, source, n_read):
        """What the stream is multiplied by, from where `source` has written to it until `n_read` sublayers have."""
        written = ["input", *self.sublayers].index(source.partition(".")[0])
        return math.prod(carry for before, carry in self._carries.items() if written <= before < n_read)

    def _own_queries(self, sublayer):
        """Edits that keep its queries clean while the earlier layer that makes its keys and values is edited."""
        path = sublayer.qkv["q"][0][0]
        return {path: lambda _: self._clean_run.outputs[path]} if sublayer.keys_from else {}

    def _patch_sublayer(self, sublayer, change, only_heads=False, own_amount=0):
        """A run in which this sublayer reads the stream plus `change`. Those that share its norm stay clean."""
        outputs = {
            other.modules[-1]: lambda _, path=other.modules[-1]: self._clean_run.outputs[path]
            for other in self.sublayers.values()
            if other is not sublayer and set(other.readers) & set(sublayer.readers)
        }
        if sublayer.name in self._adds_stream and sublayer.modules[-1] in sublayer.readers:
            outputs[sublayer.modules[-1]] = lambda y: y - change  # It would pass the patch on to the stream.
        inputs = dict.fromkeys(sublayer.readers, lambda x: x + change)
        own = {name: (own_amount * x).add for name, x in self._own_changes.items() if name == sublayer.name}
        return self._run(self.tokens, inputs, outputs, sublayer.out if only_heads else None, own)

    def _patch_head(self, sublayer, head, kind, patched):
        """Keeps one q (with any gate), k or v of the `patched` run, for the heads that it should reach.

        Of each group of heads that share a key and a value, that is the member which `head` is. The other groups'
        members do not change, unless a norm spans all heads.
        """
        parts = [
            sublayer.qkv[each][head] for each in ([kind, "gate"] if kind == "q" else [kind]) if each in sublayer.qkv
        ]

        def splice(path, y):
            for columns in (columns for own, columns in parts if own == path):
                y = _spliced(y, patched.outputs[path], columns)
            return y

        outputs = self._own_queries(sublayer) | {path: partial(splice, path) for path, _ in parts}
        shared = self._run(self.tokens, outputs=outputs, until=sublayer.out)
        results, group = shared.inputs[sublayer.out], list(sublayer.qkv[kind]).count(sublayer.qkv[kind][head])
        reached = torch.arange(sublayer.n_heads).repeat_interleave(results.shape[-1] // sublayer.n_heads) % group
        return self._run(self.tokens, inputs={sublayer.out: lambda x: results.where(reached == head % group, x)})

    @torch.no_grad()
    def check_roles(self):
        """A head's q at the first token reaches no later token, and its k does. Without its v, it gives nothing."""
        for sublayer in (each for each in self.sublayers.values() if each.n_heads):
            before, results = self._clean_run.inputs[sublayer.out], {}
            own = _head_columns(before, sublayer.n_heads - 1, sublayer.n_heads)
            for kind in "qkv":
                path, columns = sublayer.qkv[kind][-1]
                kept = torch.ones_like(self._clean_run.outputs[path])
                kept[: None if kind == "v" else 1, columns] = 0
                outputs = self._own_queries(sublayer) | {path: kept.mul}
                results[kind] = self._run(self.tokens, outputs=outputs).inputs[sublayer.out][:, own]
            reaches = {kind: not torch.equal(results[kind][1:], before[1:, own]) for kind in "qk"}
            if reaches["q"] or not reaches["k"] or results["v"].any():
                raise DescriptionError(f"The q, k and v of {sublayer.name} are not where they are said to be.")

    def _run(self, tokens, inputs=None, outputs=None, until=None, own=None):
        """One forward pass, with functions [token, width] -> [token, width] on some modules' inputs and outputs.

        A pass that is wanted only for what comes before the module `until` ends there.
        """
        run, readers = _Run(len(tokens)), {len(self.sublayers): self.final_readers[0]}
        watched_inputs, watched_outputs = set(self.final_readers), set()
        for sublayer in self.sublayers.values():
            readers.setdefault(sublayer.n_read, sublayer.readers[0])
            out = [sublayer.out] if sublayer.n_heads else []
            watched_inputs.update(sublayer.readers, out)
            watched_outputs.update(
                [sublayer.modules[-1]], sublayer.beside, out, (p for x in sublayer.qkv.values() for p, _ in x)
            )
        with ExitStack() as hooks:
            for path in watched_inputs:
                hook = run.input_hook(path, (inputs or {}).get(path), is_final=path in self.final_readers)
                hooks.enter_context(self.model.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True))
            for path in watched_outputs:
                hook = run.output_hook(path, (outputs or {}).get(path))
                hooks.enter_context(self.model.get_submodule(path).register_forward_hook(hook))
            for name, sublayer in self.sublayers.items():
                if sublayer.own_input:
                    edit = partial(run.keep_own, name, (own or {}).get(name))
                    hooks.enter_context(_hook_own(self.model, sublayer.own_input, edit))
            if until:
                hooks.enter_context(self.model.get_submodule(until).register_forward_pre_hook(_stop))
                with suppress(_Stop):
                    self.model(torch.tensor([list(tokens)]), use_cache=False)
                return run
            run.logits = self.model(torch.tensor([list(tokens)]), use_cache=False).logits[0].double()
        if missing := (watched_inputs - run.inputs.keys()) | (watched_outputs - run.outputs.keys()):
            raise DescriptionError(f"These modules never ran: {sorted(missing)}.")
        run.streams = {n_read: run.inputs[path] for n_read, path in readers.items()}
        return run

    def _fit_writes(self, run, other_run):
        """From how the stream changes: each sublayer's constant, those that add the stream themselves, and carries."""
        scales, adds_stream, carries, levels = {}, set(), {}, sorted(run.streams)
        for before, after in pairwise(levels):
            group = list(self.sublayers.values())[before:after]
            stream, added = run.streams[before], (run.streams[after] - run.streams[before]).flatten()
            if len(group) == 1 and _has_lanes(group[0], run):
                self._require_one_vector(group[0], run)
                continue
            for adder in [None, *group]:
                terms = torch.stack([(s.output(run) - (s is adder) * stream).flatten() for s in group], 1)
                fitted = torch.linalg.lstsq(terms, added[:, None]).solution[:, 0]
                if self._is_close(terms @ fitted, added):
                    break
            else:
                carries[before], *factors = self._fit_channels(group, before, after, [run, other_run])
                scales.update(zip((s.name for s in group), factors, strict=True))
                continue
            scales.update(zip((s.name for s in group), fitted.tolist(), strict=True))
            adds_stream.update([adder.name] if adder else [])
        return scales, adds_stream, carries

    def _fit_channels(self, group, before, after, runs):
        """For each channel, the factors of the earlier stream and of each output that give the later stream."""
        terms = torch.cat([torch.stack([run.streams[before], *(s.output(run) for s in group)], -1) for run in runs])
        later = torch.cat([run.streams[after] for run in runs])
        fitted = torch.linalg.lstsq(terms.transpose(0, 1), later.T[..., None]).solution[..., 0]
        if not self._is_close((terms * fitted).sum(-1), later):
            raise DescriptionError(f"The stream does not change by the output of {[s.name for s in group]}.")
        return fitted.T

    def _require_one_vector(self, sublayer, run):
        """At each token, every lane of the stream must gain a multiple of the last module's output."""
        y = run.outputs[sublayer.modules[-1]][:, None]
        lanes = self._write(sublayer, run).unflatten(-1, (-1, y.shape[-1]))
        multiples = (lanes * y).sum(-1, keepdim=True) / y.square().sum(-1, keepdim=True)
        self._require(multiples * y, lanes, f"The lanes do not change by the output of {sublayer.name}")

    def _write(self, sublayer, run):
        if _has_lanes(sublayer, run):
            return run.streams[sublayer.n_read + 1] - run.streams[sublayer.n_read]
        stream = run.streams[sublayer.n_read] if sublayer.name in self._adds_stream else 0
        return self._scales[sublayer.name] * (sublayer.output(run) - stream)

    def _sources(self, run):
        sources = {"input": run.streams[0]}
        for name, sublayer in self.sublayers.items():
            sources[name] = self._write(sublayer, run)
            if sublayer.n_heads:
                sources.update(zip(sublayer.sources, self._heads(sublayer, run), strict=True))
        return sources

    def _heads(self, sublayer, run):
        """After the projection y, the write is scale(token) · gain · y + bias, where a LayerNorm centres y first."""
        holders = [i for i, path in enumerate(sublayer.modules) if f"{sublayer.out}.".startswith(f"{path}.")]
        later = sublayer.modules[max(holders) + 1 :]
        results, y = run.inputs[sublayer.out], run.outputs[sublayer.out]
        signs = torch.ones_like(y)
        signs[:, 1::2] = -1
        bias = self._call(later, 0 * y)
        gain = (self._call(later, signs) - bias) * signs * self._scales[sublayer.name]
        is_centred = self._is_close(self._call(later, signs + 1), self._call(later, signs))

        def unscaled(x):
            return gain * (x - is_centred * x.mean(-1, keepdim=True))

        write = self._write(sublayer, run) - self._scales[sublayer.name] * bias
        scale = (write * unscaled(y)).sum(-1, keepdim=True) / unscaled(y).square().sum(-1, keepdim=True)
        self._require(scale * unscaled(y), write, f"{sublayer.name} does not write a multiple of its projection")
        zero = torch.zeros_like(results)
        alone = [_spliced(zero, results, _head_columns(results, h, sublayer.n_heads)) for h in range(sublayer.n_heads)]
        out_bias = self._call([sublayer.out], zero)
        parts = [self._call([sublayer.out], x) - out_bias for x in alone]
        self._require(sum(parts) + out_bias, y, f"The heads of {sublayer.name} do not add up")
        return [scale * unscaled(part) for part in parts]

    def _call(self, paths, x):
        for path in paths:
            x = self.model.get_submodule(path)(x[None].to(self.model.dtype))[0].double()
        return x

    def _is_close(self, actual, expected):
        return bool((actual - expected).norm() <= self.tolerance * expected.norm())

    def _require(self, actual, expected, complaint):
        if not self._is_close(actual, expected):
            raise DescriptionError(f"{complaint}: the error is {(actual - expected).norm() / expected.norm():.1e}.")


class _Run:
    """What the watched modules took, before any edit, and gave, after it: float64 copies [token, width], by path."""

    def __init__(self, n_tokens):
        self.n_tokens, self.inputs, self.outputs, self.own = n_tokens, {}, {}, {}
        self.streams, self.logits = {}, None  # The streams are by the number of sublayers that they include.

    def keep_own(self, name, edit, x):
        self.own[name] = x
        return edit(x) if edit else x

    def input_hook(self, path, edit, is_final=False):
        def hook(module, args, kwargs):
            if is_final and not self.inputs:  # A model may norm its embedding with its final norm too.
                return None
            given = [kwargs.get("hidden_states"), *args, *kwargs.values()]
            old = next(x for x in given if torch.is_tensor(x) and x.is_floating_point())
            self._keep(self.inputs, path, old)
            new = self._edited(old, edit)
            return tuple(new if x is old else x for x in args), {k: new if x is old else x for k, x in kwargs.items()}

        return hook

    def output_hook(self, path, edit):
        def hook(module, args, output):
            is_tensor = torch.is_tensor(output)
            new = self._edited(output if is_tensor else output[0], edit)
            self._keep(self.outputs, path, new)
            return new if is_tensor else (new, *output[1:])

        return hook

    def _keep(self, record, path, x):
        if path in record:
            raise DescriptionError(f"{path} runs more than once in a forward pass.")
        record[path] = x.reshape(self.n_tokens, -1).to(torch.float64, copy=True)  # Some models add in place.

    def _edited(self, x, edit):
        return (
            x if edit is None else edit(x.reshape(self.n_tokens, -1).double()).to(x.dtype, copy=True).reshape(x.shape)
        )


def _has_lanes(sublayer, run):
    return run.outputs[sublayer.modules[-1]].shape != run.streams[sublayer.n_read].shape


def _hook_own(model, place, edit):
    """Puts a function [token, width] -> [token, width] on the embedding that a sublayer has of its own."""
    module, index = model.get_submodule(place[0]), place[1]

    def edited(x):
        return edit(x[0].double()).to(x.dtype)[None]

    def on_input(module, args, kwargs):
        old = [x for x in (*args, *kwargs.values()) if torch.is_tensor(x)][index]
        new = edited(old)
        return tuple(new if x is old else x for x in args), {k: new if x is old else x for k, x in kwargs.items()}

    if index is None:
        return module.register_forward_hook(lambda _, __, output: edited(output))
    return module.register_forward_pre_hook(on_input, with_kwargs=True)


class _Stop(Exception):
    pass


def _stop(*_):
    raise _Stop


def _shift_input(shift, module, args, kwargs):
    return _Run(len(shift)).input_hook("", shift.add)(module, args, kwargs)


def _head_columns(results, head, n_heads):
    d_head = results.shape[-1] // n_heads
    return slice(head * d_head, (head + 1) * d_head)


def _spliced(x, other, columns):
    x = x.clone()
    x[:, columns] = other[:, columns]
    return x
