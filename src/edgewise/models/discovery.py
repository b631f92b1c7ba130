"""Finding a model's graph, with no code for any family.

1. Trace one forward pass, which gives each write to the residual stream as a program of the model's own modules.
2. Name each: `a3` if it has attention, `m3` if it treats each token by itself, and otherwise `s3`.
3. Try the ways to run it, from the best to the plainest: split into heads or whole, and packed or padded.
4. Keep the first way that gives the traced output again, in a batch with another row and a cached prefix.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from edgewise.errors import EdgewiseError
from edgewise.models.attention import PACKED
from edgewise.models.checking import Mismatch, TrialBatch, check_whole, probe_tokens
from edgewise.models.copies import working_copy
from edgewise.models.devices import first_line, inputs_following, is_out_of_memory
from edgewise.models.fused_norms import fuse_norms
from edgewise.models.layouts import Layout, Packed, Padded
from edgewise.models.programs import Program, Value
from edgewise.models.splitting import CannotSplit, split_into_heads
from edgewise.models.sublayers import Sublayer
from edgewise.models.tracing import Trace, has_attention, stream_read_by, trace
from edgewise.models.transformer import Transformer
from edgewise.models.unembedding import Unembedding

_NO_LIMIT = 2**20  # the context of a model that states none


@dataclass(frozen=True, eq=False)
class Discovery:
    transformer: Transformer
    trace: Trace
    errors: dict[str, float]
    """For each sublayer, how far its output is from the model's own, relative to its size."""
    checks: dict[str, float]
    """The same for each check of the model as a whole, by what it shows."""
    kept_whole: dict[str, str]
    """For each attention sublayer that is not split into heads, why."""


@torch.no_grad()
def discover(source: Any, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Discovery:
    """With a `device` or a `dtype`, the weights are copied there. `source` itself is never changed."""
    with refusing("The model cannot be run on token ids alone"):
        model = working_copy(source, _plain_attention(source, dtype), device, dtype)
        embedding, config = model.get_input_embeddings().weight, model.config.get_text_config()
        dtype, device, context = embedding.dtype, embedding.device, _context(config)
        with inputs_following(model):
            traced = trace(model, probe_tokens(config, len(embedding), context).to(device), dtype)
    if not traced.logits.isfinite().all():
        raise EdgewiseError(f"The model's logits are NaN or infinite in {dtype}. Check its weights, or use float32.")
    fuse_norms(model)  # only now, so that the checks below hold the fused norms against the model's own
    layouts = Packed(working_copy(model, PACKED), traced), Padded(model, traced)
    trial, errors, kept_whole = TrialBatch(traced), dict[str, float](), dict[str, str]()

    embedder, _ = _first_that_passes(
        [partial(lambda x: x, each) for each in layouts], trial.check_embedding, "embedding"
    )
    sublayers = []
    for whole, read in _whole_sublayers(model, traced):
        ways = list(_ways_to_run(whole, model, read, layouts))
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
    with refusing("The model's sublayers cannot be run one after another"):
        return Discovery(transformer, traced, errors, check_whole(transformer, traced), kept_whole)


def _whole_sublayers(model: Any, traced: Trace) -> list[tuple[Sublayer, Tensor]]:
    """Each write as a sublayer with no layout yet, with the stream that it read in the traced run."""
    writes = traced.final_stream.writes
    if not writes:
        raise EdgewiseError(f"Nothing in {traced.first_block} or after it adds to the residual stream.")
    programs = [Program.of(write, model) for write in writes]
    reads = [stream_read_by(program.output, program.calls[-1].path) for program in programs]
    letters = [_letter(model, program, read) for program, read in zip(programs, reads, strict=True)]
    sublayers: list[tuple[Sublayer, Tensor]] = []
    for number, (name, program, read) in enumerate(zip(_names(letters, programs), programs, reads, strict=True)):
        n_read, before = len(read.writes), reads[number - 1].writes
        if read.writes not in (writes[:number], before) or read.traced is None:
            raise EdgewiseError(f"{program.calls[-1].path} reads an earlier state of the stream than the latest.")
        is_last = all(
            letter == "m" or len(later.writes) <= number for letter, later in zip(letters, reads, strict=True)
        )
        device = _device_of(program, read.traced.device)
        sublayers.append((Sublayer(name, number, n_read, is_last, device, program, None), read.traced.to(device)))
    return sublayers


@torch.enable_grad()
def _letter(model: Any, program: Program, read: Value) -> str:
    if has_attention(model, program.output):
        return "a"
    with refusing(f"{program.calls[-1].path} cannot be run and differentiated by itself"):
        assert read.traced is not None
        x = read.traced.clone().requires_grad_()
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
    whole: Sublayer, model: Any, read: Tensor, layouts: Sequence[Layout]
) -> Iterator[Callable[[], Sublayer]]:
    if any(map(_counts_tokens, whole.program.modules.values())):
        layouts = [layouts[-1]] * len(layouts)
    if whole.name.startswith("a"):
        yield from (partial(split_into_heads, whole, model, read, layout) for layout in layouts)
    if whole.name.startswith("m"):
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


@contextmanager
def refusing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, EdgewiseError) or is_out_of_memory(error):
            raise
        raise EdgewiseError(f"{what} ({type(error).__name__}: {first_line(error)}).") from error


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
