"""What the addition grid asks of a GPU, counted with none: the engine runs on tensors that have only shapes."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import ceil, inf
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from transformers import AutoModelForCausalLM

from benchmarks.measuring import Row
from edgewise.engine.language import LanguageEngine
from edgewise.engine.pairs import Pair
from edgewise.methods.interventions import Intervention, intervene, knocked_out, run_alone
from edgewise.models.decoder.tracing import TracedDecoder, trace_decoder
from edgewise.models.loading.language_model import LanguageModel
from edgewise.models.programs import tensors_in
from edgewise.models.tokenizer import Tokenizer
from edgewise.options.groups import ScoringOptions
from edgewise.pipeline.examples import draw_examples
from edgewise.pipeline.pairs import respond_together
from edgewise.pipeline.pieces import score_piece
from edgewise.progress import ignore_progress
from edgewise.stats.verdicts import OWN_EDGES
from edgewise.tasks.builtin.reasoning import addition
from edgewise.workers.scorer import Scorer

FREE = 78 * 10**9  # bytes of an H100 80GB, beside gemma-2-2b
SUBTASKS, MIDDLE = 64, "5+4"
aten = torch.ops.aten
_FREE = aten._unsafe_view.default, aten.empty.memory_format, aten.new_empty.default, aten.empty_like.default
_GATHERS = aten.index.Tensor, aten.index_select.default, aten.embedding.default


class Counting(TorchDispatchMode):
    """Where the host would read a value, every check passes and every token is a plain word.

    A *wait* is a read from the device, or a copy to it from ordinary memory. Either stalls the host until the device
    has done all that was queued.
    """

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function is aten._local_scalar_dense.default and arguments[0].is_meta:
            self.count("waits")
            return True
        if function is aten._to_copy.default and arguments[0].is_meta and options.get("device") == torch.device("cpu"):
            self.count("waits")
            return torch.full(arguments[0].shape, 500, dtype=arguments[0].dtype)
        result: Tensor = function(*arguments, **options)
        given, made = tensors_in((arguments, options)), tensors_in(result)
        if not any(x.is_meta for x in made):
            return result
        if any(x.is_cpu and x.ndim for x in given):
            self.count("waits")
        if not function.is_view and function not in _FREE:
            self.count("operations")
        if flops := flop_registry.get(function.overloadpacket):
            self.count("FLOP", flops(*arguments, out_val=result))
        elif not function.is_view and function not in _FREE:
            most = sum(x.nbytes for x in made) if function in _GATHERS else inf
            self.count("bytes", sum(min(x.nbytes, x.untyped_storage().nbytes(), most) for x in (*given, *made)))
        return result

    def count(self, what: str, amount: float = 1) -> None:
        self.counts[what] += int(amount)


@contextmanager
def counting() -> Iterator[Counter[str]]:
    def copied(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """A list that goes straight to the meta device is not dispatched, so it goes by way of the CPU."""
        return lambda values, *rest, device=None, **named: make(values, *rest, **named).to(device)

    def new_tensor(like: Tensor, values: Any) -> Tensor:
        return torch.tensor(values, dtype=like.dtype, device=like.device)

    def index(x: Tensor, key: Any) -> Tensor:
        parts = key if isinstance(key, tuple) else (key,)
        return own_index(x, tuple(torch.tensor(each) if isinstance(each, list) and each else each for each in parts))

    own_index = Tensor.__getitem__
    # PyTorch writes RMSNorm out on this device. On CUDA it is one operation each way, as this product is.
    with (
        patch("torch.nn.functional.rms_norm", lambda x, _, gain, eps: x * gain),
        patch("edgewise.models.decoder.heads._BY_PRODUCT", ("meta",)),
        patch("torch.tensor", copied(torch.tensor)),
        patch("torch.as_tensor", copied(torch.as_tensor)),
        patch.object(Tensor, "new_tensor", new_tensor),
        patch.object(Tensor, "__getitem__", index),
        Counting() as mode,
    ):
        yield mode.counts


def without_values(source: Any) -> TracedDecoder:
    """Finding a graph takes real numbers. So it is found with weights that share one buffer, which is then dropped."""
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(source.config, dtype=source.dtype)
    noise = torch.empty(max(weight.numel() for weight in model.parameters()), dtype=source.dtype).normal_(std=0.02)
    model.load_state_dict({name: noise[: x.numel()].view_as(x) for name, x in model.state_dict().items()}, assign=True)
    to_meta = {
        Tensor: lambda x, _: x.to("meta"),
        torch.nn.Parameter: lambda x, _: torch.nn.Parameter(x.to("meta"), requires_grad=False),
        torch.device: lambda *_: torch.device("meta"),
    }
    with patch("edgewise.models.copies._FUSING_DEVICES", ("cpu",)):
        traced = trace_decoder(model)
    with patch.dict(copy._deepcopy_dispatch, to_meta):
        return copy.deepcopy(traced)


def grid_counts(traced: TracedDecoder, inner: Any, n: int, method: str) -> dict[str, Counter[str]]:
    """For each stage, those of a subtask of middling length."""
    transformer, task = traced.transformer, addition(digits=8)
    tokenizer = Tokenizer(inner, inner.bos_token_id, frozenset({inner.eos_token_id}), len(inner))
    model = LanguageModel("", None, traced, tokenizer, None)
    engine = LanguageEngine(model, ScoringOptions(method=method, metric="kl"))
    scorer = Scorer(engine, FREE // 2 // transformer.bytes_per_token)
    drawn = draw_examples(scorer, task, next(each for each in task.subtasks if each.name == MIDDLE), range(n), range(n))
    with counting():  # what is done once in a process is no part of each subtask's work
        score_piece(drawn.subset(range(1), range(1)), None, scorer, ignore_progress)
    with counting() as accuracy:
        respond_together(scorer, [drawn], ignore_progress)
    with counting() as both:  # scoring reuses the prompts that grading has run
        score_piece(drawn, None, scorer, ignore_progress)
    stages = {"accuracy": accuracy, method: both - accuracy}
    return stages | {"knockouts": _knockouts(scorer, drawn.known_pairs())} if method == "fisher" else stages


def _knockouts(scorer: Scorer, pairs: Sequence[Pair]) -> Counter[str]:
    """Those of a subtask that is alike its two neighbours in the tree of pairs. Real scores would choose the edges and
    the pairs, so here the edges are random: two searches, three sizes of circuit, and three circuits run alone."""
    rng, n_edges = np.random.default_rng(0), scorer.model.network.graph.n_edges

    def run(intervention: Intervention, n_pairs: int, sizes: Sequence[float]) -> None:
        sets = [rng.choice(n_edges, min(ceil(size), n_edges), replace=False) for size in sizes]
        scorer.measure(pairs[:n_pairs], lambda experiment, _: intervene(experiment, intervention, sets))

    with counting() as counts:
        held_out = len(pairs) // 2
        for _ in range(2):
            run(knocked_out, held_out, [OWN_EDGES] * 5)
        run(run_alone, 8, [share * n_edges for share in (0.02, 0.06, 0.18)])
        run(run_alone, held_out, [0.06 * n_edges] * 3)
    return counts


def grid_rows(source: Any, inner: Any, n: int, method: str) -> Iterator[Row]:
    """`source` is a model on the meta device."""
    traced, units = without_values(source), {"operations": 1e6, "waits": 1e3, "FLOP": 1e15, "bytes": 1e12}
    names = "million operations", "thousand waits", "PFLOP", "TB moved by all but matrix products"
    for stage, counts in grid_counts(traced, inner, n, method).items():
        for (key, unit), name in zip(units.items(), names, strict=True):
            yield Row(f"{SUBTASKS} × {n:,} examples: {stage}", SUBTASKS * counts[key] / unit, name)
