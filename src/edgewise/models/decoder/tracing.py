"""Tracing a language model: finding its graph, with no code for any family.

1. Watch one forward pass (stream.py), which gives each write to the stream as a program of the model's own modules.
2. Name each: `a3` if it has attention, `m3` if it treats each token by itself, and otherwise `s3`. One that
   takes an embedding of its layer's own is `e3`.
3. Try the ways to run it, from the best to the plainest: split into heads or whole, and packed or padded.
4. Keep the first way that gives the traced output again, in a batch with another row and a cached prefix.
5. Check the model as a whole. Its own forward pass is the truth in every check.

The checks run on 16 tokens, or on enough to cross a sliding window of up to 1,024. The tolerance is 2e-3 in float32,
1e-2 in float16 and 4e-2 in bfloat16. In 16 bits rounding grows from layer to layer, so the checks of the logits refuse
nothing.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgewise.errors import EdgewiseError
from edgewise.models.copies import fuse_norms, working_copy
from edgewise.models.decoder.heads import SplitAttention
from edgewise.models.decoder.layouts import EMBEDDING, PACKED, Layout, Packed, Padded
from edgewise.models.decoder.packing import KVSegment, PackedBatch
from edgewise.models.decoder.splitting import CannotSplit, split_into_heads
from edgewise.models.decoder.stream import Trace, has_attention, stream_read_by, trace
from edgewise.models.decoder.sublayers import Sublayer, Unembedding
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.decoder.weighted import CircuitRunner
from edgewise.models.devices import first_line, inputs_following, is_out_of_memory, refusing
from edgewise.models.products import choose_products
from edgewise.models.programs import Program, Value
from edgewise.models.tensors import widen

_NO_LIMIT = 2**20  # the context of a model that states none
TOLERANCE = {torch.float64: 1e-4, torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
"""The error that any one token may have, relative to its vector's length. docs/figures.md has what rounding gives."""
_MOST_ROUNDING = 0.02  # the most that is put down to rounding in a sublayer that is unusually sensitive to it
_PROBE_LENGTH = 16
_LEVELS = 1e-25, 1e25  # within these, float32 holds the outputs and gradients of a scaled stream
_LONGEST_WINDOW = 1024  # a longer sliding window would take too long to cross


@dataclass(frozen=True, eq=False)
class TracedDecoder:
    transformer: Transformer
    first_block: str
    logits: Tensor
    """The model's own, on a fixed input. They can take a gigabyte, so a `LanguageModel` drops them."""
    errors: dict[str, float]
    """For each sublayer, how far its output is from the model's own, relative to its size."""
    checks: dict[str, float]
    """The same for each check of the model as a whole, by what it shows."""
    kept_whole: dict[str, str]
    """For each attention sublayer that is not split into heads, why."""


@torch.no_grad()
def trace_decoder(source: Any, device: torch.device | None = None, dtype: torch.dtype | None = None) -> TracedDecoder:
    """With a `device` or a `dtype`, the weights are copied there. `source` itself is never changed."""
    with refusing("The model cannot be run on token ids alone"):
        model = working_copy(source, _plain_attention(source, dtype), device, dtype)
        embedding, config = model.get_input_embeddings().weight, model.config.get_text_config()
        dtype, device, context = embedding.dtype, embedding.device, _context(config)
        with inputs_following(model):
            traced = trace(model, probe_tokens(config, len(embedding), context).to(device), dtype)
    if not traced.logits.isfinite().all():
        raise EdgewiseError(f"The model's logits are NaN or infinite in {dtype}. Check its weights, or use float32.")
    fuse_norms(model)  # only now, so that the checks below hold other kernels against the model's own
    choose_products(model)
    layouts = Packed(working_copy(model, PACKED), traced), Padded(model, traced)
    trial, errors, kept_whole = TrialBatch(traced), dict[str, float](), dict[str, str]()

    embedder, _ = _first_that_passes(
        [partial(lambda x: x, each) for each in layouts], trial.check_embedding, "embedding"
    )
    sublayers: list[Sublayer] = []
    for whole, read in _whole_sublayers(model, traced):
        ways = list(_ways_to_run(whole, model, read, layouts, sublayers))
        faults: list[str] = []
        sublayer, errors[whole.name] = _first_that_passes(
            ways, partial(trial.check, read, whole.program), whole.path, faults
        )
        if whole.name.startswith("a") and len(sublayer.destinations) == 1:
            kept_whole[whole.name] = faults[1]
        sublayers.append(sublayer)
    unembedding = Unembedding(traced.unembedding, model, _device_of(traced.unembedding, sublayers[-1].device))
    d_model, vocab = traced.embedding.shape[-1], min(len(embedding), traced.logits.shape[-1])
    transformer = Transformer(embedder, tuple(sublayers), unembedding, d_model, vocab, context, dtype, device)
    _require_levels(transformer)
    with refusing("The model's sublayers cannot be run one after another"):
        checks = check_whole(transformer, traced)
    traced.release()
    return TracedDecoder(transformer, traced.first_block, traced.logits, errors, checks, kept_whole)


def _require_levels(model: Transformer) -> None:
    if model.levels is not None and not _LEVELS[0] < model.levels.abs().min() <= model.levels.abs().max() < _LEVELS[1]:
        factors = {each.path: float(each.carry.abs().min()) for each in model.sublayers if each.carry is not None}
        raise EdgewiseError(
            f"At {min(factors, key=factors.__getitem__)}, the residual stream is multiplied by zero, or its factors "
            "together are too far from 1 for the earlier outputs to be followed through them."
        )


def _whole_sublayers(model: Any, traced: Trace) -> list[tuple[Sublayer, Tensor]]:
    """Each write as a sublayer with no layout yet, with the stream that it read in the traced run."""
    writes = traced.final_stream.writes
    if not writes:
        raise EdgewiseError(f"Nothing in {traced.first_block} or after it adds to the residual stream.")
    programs = [Program.of(write, model) for write in writes]
    reads = [stream_read_by(program.output, program.calls[-1].path) for program in programs]
    letters = [_letter(model, program, read) for program, read in zip(programs, reads, strict=True)]
    names = _names(["e" if each.layer_inputs else x for x, each in zip(letters, programs, strict=True)], programs)
    sublayers, column = list[tuple[Sublayer, Tensor]](), traced.embedding.shape[-1]
    for number, (name, program, read) in enumerate(zip(names, programs, reads, strict=True)):
        n_read, before = len(read.writes), reads[number - 1].writes
        if read.writes not in (writes[:number], before) or read.traced is None:
            raise EdgewiseError(f"{program.calls[-1].path} reads an earlier state of the stream than the latest.")
        is_last = all(
            letter == "m" or len(later.writes) <= number for letter, later in zip(letters, reads, strict=True)
        )
        device = _device_of(program, read.traced.device)
        carry, width = traced.final_stream.carries[number], sum(each.width for each in program.layer_inputs)
        carry = None if carry is None else carry.to(widen(read.traced).dtype).to(device)
        columns, column = slice(column, column + width) if width else None, column + width
        whole = Sublayer(name, number, n_read, is_last, device, program, None, carry, columns)
        sublayers.append((whole, read.traced.to(device)))
    return sublayers


def _input_of(program: Program, read: Tensor) -> Tensor:
    """What the program took in the traced run."""
    return torch.cat([read, *(each.traced.to(read) for each in program.layer_inputs if each.traced is not None)], -1)


@torch.enable_grad()
def _letter(model: Any, program: Program, read: Value) -> str:
    if has_attention(model, program.output):
        return "a"
    with refusing(f"{program.calls[-1].path} cannot be run and differentiated by itself"):
        assert read.traced is not None
        x = _input_of(program, read.traced).requires_grad_()
        last = program(x.to(_device_of(program, x.device)))[..., -1, :]
        (gradient,) = torch.autograd.grad(last, x, torch.linspace(-1, 2, last.numel()).to(last).view_as(last))
    return "s" if gradient[0, :-1].any() else "m"


def _names(letters: Sequence[str], programs: Sequence[Program]) -> Iterator[str]:
    """A new layer starts with each block of the model, and wherever a block has a second sublayer of one kind."""
    layer, block, taken = -1, None, ""
    for letter, program in zip(letters, programs, strict=True):
        path = program.calls[-1].path
        own_block = re.findall(r"\d+", path)[:1]
        if own_block != block or letter in taken:
            layer, block, taken = layer + 1, own_block, ""
        taken += letter
        yield f"{letter}{layer}"


def _ways_to_run(
    whole: Sublayer, model: Any, read: Tensor, layouts: Sequence[Layout], earlier: Sequence[Sublayer]
) -> Iterator[Callable[[], Sublayer]]:
    if any(map(_counts_tokens, whole.program.modules.values())):
        layouts = [layouts[-1]] * len(layouts)
    if shared := [call.keys_from for call in whole.program.calls if call.keys_from]:
        # Its queries and its keys read the stream at two depths, so it cannot be one node with one input.
        keys_from = next(each for each in earlier if shared[0] in each.program.calls)
        yield from (partial(split_into_heads, whole, model, read, layout, keys_from) for layout in layouts)
        return
    if whole.name.startswith("a"):
        yield from (partial(split_into_heads, whole, model, read, layout) for layout in layouts)
    if whole.name.startswith("m") or (whole.columns and _letter(model, whole.program, Value(None, traced=read)) == "m"):
        yield lambda: whole
    for layout in layouts if whole.name.startswith("a") else layouts[1:]:
        yield partial(replace, whole, layout=layout, program=whole.program.on(layout.model))


def _counts_tokens(module: Any) -> bool:
    """Whether attention scales its queries by their places in the tensor, which are positions only in whole rows.

    That starts thousands of tokens in, so no trial batch would show it.
    """
    return any(getattr(each, "attn_temperature_tuning", False) and not each.use_rope for each in module.modules())


def _first_that_passes(
    ways: Sequence[Callable[[], Any]], check: Callable[[Any], float], name: str, faults: list[str] | None = None
) -> tuple[Any, float]:
    """The first way that passes, and its error. Why each earlier one failed is added to `faults`."""
    faults = [] if faults is None else faults
    for way in ways:
        try:
            made = way()
            return made, check(made)
        except (Mismatch, CannotSplit) as error:
            faults.append(str(error))
        except Exception as error:  # a model may fail in any way when it is given a batch that it was not written for
            if is_out_of_memory(error):
                raise
            faults.append(f"it fails with {type(error).__name__}: {first_line(error)}")
    raise EdgewiseError(f"{name} cannot be run as a node of a graph: {faults[-1]}.")


def _device_of(program: Program, otherwise: torch.device) -> torch.device:
    return next((weight.device for module in program.modules.values() for weight in module.parameters()), otherwise)


def _plain_attention(model: Any, dtype: torch.dtype | None) -> str:
    """In 16 bits, eager attention rounds q·k, which Qwen2's large keys do not survive. SDPA has no soft cap."""
    is_narrow = (dtype or model.get_input_embeddings().weight.dtype).itemsize == 2
    is_capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return "sdpa" if is_narrow and model._supports_sdpa and not is_capped else "eager"


def _context(config: Any) -> int:
    """Under "longrope", a longer input changes the rotary frequencies of its whole batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    limits = (
        getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len", "max_target_positions")
    )
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), _NO_LIMIT)


class Mismatch(Exception):
    """Its message says what differs from the model's own forward pass."""


def probe_tokens(config: Any, vocab: int, context: int) -> Tensor:
    """[1, position]: ordinary tokens, and enough of them to cross a sliding window where that is affordable."""
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size"))
    crossed = [window + 8 for window in windows if isinstance(window, int) and window <= _LONGEST_WINDOW]
    length = min(max([_PROBE_LENGTH, *crossed]), context)
    ids = np.random.default_rng(0).integers(vocab // 8 + 2, vocab // 2 + 2, length) % vocab
    return torch.from_numpy(ids)[None]


def relative_errors(ours: Tensor, theirs: Tensor) -> Tensor:
    """For each token. A vector that is nearly zero is measured against a typical one."""
    ours, theirs = widen(ours).to(theirs.device), widen(theirs)
    sizes = theirs.norm(dim=-1)
    return (
        ((ours - theirs).norm(dim=-1) / (sizes + 0.1 * sizes.median()).clamp(min=1e-30)).nan_to_num(torch.inf).flatten()
    )


class TrialBatch:
    """The traced input as the shorter row of a batch of two, with its first tokens cached.

    A part of the model gives the traced output here only if padding, the cache and the other row leave it alone.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace, length, device = trace, trace.tokens.shape[1], trace.tokens.device
        cut = length // 3
        # Each part lists the traced positions that fill its tokens. The other row repeats only the first few, so that
        # it does not have the same mean, nor pad the traced row with the very token that came next.
        other, ours = [-i % max(cut, 1) for i in range(length)], list(range(length - 1))
        self._parts = [other[: cut + 1], ours[:cut]], [other[cut + 1 :], ours[cut:]]
        first, second = ([tuple(trace.tokens[0, row].tolist()) for row in part] for part in self._parts)
        self._first = PackedBatch(first, [0, 0], (), [0, 0], device)
        self._cache = KVSegment(self._first.grid_positions, {})
        self._second = PackedBatch(second, [cut + 1, cut], (self._cache,), [0, 0], device)
        self._reads: dict[int, Tensor] = {}  # the traced stream at each depth so far
        self._tolerance = TOLERANCE[trace.embedding.dtype]

    def check_embedding(self, layout: Layout) -> float:
        self._cache.states[EMBEDDING] = (self._first.to_rows(self._first.tokens[None, :, None])[0],)
        traced = [self._trace.embedding, *(each.traced for each in self._trace.layer_inputs if each.traced is not None)]
        ours = layout.embed(self._second.tokens, self._second).split([x.shape[-1] for x in traced], -1)
        return max(self._compare("the embedding", *both) for both in zip(ours, traced, strict=True))

    def check(self, read: Tensor, plain: Program, sublayer: Sublayer) -> float:
        """`read` is the stream that the sublayer read in the traced run, and `plain` its program as it ran there."""
        sublayer, traced = replace(sublayer, is_last=False), sublayer.program.output.traced
        assert traced is not None
        first, second = (read[0, [*other, *ours]] for other, ours in self._parts)
        self._reads[sublayer.n_read], given = read, _input_of(plain, read)
        beside = given[..., read.shape[-1] :] if sublayer.columns else sublayer.beside(self._reads)
        beside_first, beside_second = (None if beside is None else beside[0, [*a, *b]] for a, b in self._parts)
        self._cache.states[sublayer.number] = sublayer(first, self._first, beside_first).state
        with torch.enable_grad():  # as two variants with gradients, which is the most that is asked of a sublayer
            activations = sublayer(torch.stack([second.flip(0), second]).requires_grad_(), self._second, beside_second)
        # In 16 bits, rounding can send a few tokens to other experts.
        quantile = 0.8 if sublayer.name.startswith("m") and read.element_size() == 2 else 1.0
        compare = partial(self._compare, traced=traced, rounding=lambda: _effect_of_rounding(plain, given))
        error = compare("its output", activations.write[1].detach(), quantile=quantile)
        if isinstance(sublayer, SplitAttention):
            self._compare("its norm", sublayer.pre_norm(second), sublayer.before.by_token(read))
            heads = sublayer.output(activations)[1]
            error = max(error, compare("the sum of its heads", sublayer.write_of(heads)))
            inputs, qkv = [0, 3 * sublayer.n_heads - 1], sublayer.project(second, beside_second)
            qkv[:, inputs] = 0
            streams = torch.stack([second, second if beside_second is None else beside_second])
            sublayer.project_each([streams], [[place] for place in inputs], [qkv, qkv])
            self._compare("a head's projection", qkv.flatten(1), sublayer.project(read, beside).flatten(2))
        return error

    def _compare(
        self, what: str, ours: Tensor, traced: Tensor, quantile: float = 1.0, rounding: Callable[[], float] = float
    ) -> float:
        positions = self._parts[1][1]
        error = float(
            relative_errors(ours[-len(positions) :], traced[0, positions])
            .cpu()
            .quantile(quantile, interpolation="lower")
        )
        if error > self._tolerance and error > min(10 * rounding(), _MOST_ROUNDING):
            raise Mismatch(f"{what} is {error:.1%} off the model's own, in a batch with padding and another example")
        return error


def _effect_of_rounding(program: Program, read: Tensor) -> float:
    """How far the model's own output moves when its input changes in the last bit, which Pythia magnifies."""
    signs = torch.randn(read.shape, generator=torch.Generator().manual_seed(0)).sign().to(read)
    return float(relative_errors(program(read * (1 + torch.finfo(read.dtype).eps * signs)), program(read)).max())


@torch.no_grad()
def check_whole(model: Transformer, trace: Trace) -> dict[str, float]:
    """The error of each check on the model as a whole, by what it shows."""
    clean = tuple(trace.tokens[0].tolist())
    n = min(len(clean), _PROBE_LENGTH) - 2
    # The second row shares a cached prefix with the first, and has other tokens after it.
    rows, cache = [clean[-n:], clean[:n][:0:-1]], model.prefill([clean[:-n]] * 2)
    packed = PackedBatch(rows, [len(clean) - n] * 2, cache, [n, 0], model.device)
    embedding, corrupted = (model.embed(tokens, packed) for tokens in (packed.tokens, packed.tokens.roll(1)))
    outputs, final = model.run(embedding, packed)
    assert trace.final_stream.traced is not None
    total = model.stream_of(outputs.parts["input"])
    for each in model.sublayers:
        total = each.carried(total) + each.write_of(outputs.parts[each.name])
    every_edge = np.ones(model.graph.n_edges, dtype=bool)
    compared = {
        "The sources add up to the stream": (packed.at_scored(total), final),
        "The unembedding gives the model's logits": (
            model.logits(trace.final_stream.traced[0, -n:]),
            trace.logits[0, -n:],
        ),
        "The logits equal the model's own": (model.logits(final), trace.logits[0, -n:]),
        "Patching every edge gives the other run": (
            CircuitRunner(model, packed, corrupted).run(every_edge, embedding),
            final,
        ),
    }
    errors = {}
    for number, (claim, (ours, theirs)) in enumerate(compared.items()):
        ours, theirs = (widen(x) - widen(x).mean(-1, keepdim=True) for x in (ours, theirs))
        errors[claim] = float(relative_errors(ours, theirs).median())
        # In 16 bits, rounding grows from layer to layer in the last two. There the checks of each sublayer decide.
        is_decisive = number < 2 or model.dtype.itemsize > 2
        if is_decisive and errors[claim] > TOLERANCE[model.dtype]:
            raise EdgewiseError(f"The model fails a check by {errors[claim]:.1%}: {claim.lower()}.")
    return errors
