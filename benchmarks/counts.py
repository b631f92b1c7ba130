"""What the addition grid asks of a GPU, counted with none: the engine runs on tensors that have only shapes."""

import copy
from collections import Counter
from typing import Any
from unittest.mock import patch

import torch
from accelerate import init_empty_weights
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from transformers import AutoModelForCausalLM

from benchmarks.measuring import Row
from edgewise.engine.language import LanguageEngine
from edgewise.models.decoder.tracing import TracedDecoder, trace_decoder
from edgewise.models.loading.language_model import LanguageModel
from edgewise.models.tokenizer import Tokenizer
from edgewise.options.groups import ScoringOptions
from edgewise.pipeline.examples import draw_examples
from edgewise.pipeline.pieces import score_piece
from edgewise.progress import ignore_progress
from edgewise.tasks.builtin.reasoning import addition
from edgewise.workers.scorer import Scorer

FREE = 78 * 10**9  # bytes of an H100 80GB, beside gemma-2-2b
SUBTASKS, MIDDLE = 64, "5+4"
aten = torch.ops.aten


class Counting(TorchDispatchMode):
    """Where the host would read a value, every check passes and every token is a plain word."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function is aten._local_scalar_dense.default and arguments[0].is_meta:
            return True
        if function is aten._to_copy.default and arguments[0].is_meta and options.get("device") == torch.device("cpu"):
            return torch.full(arguments[0].shape, 500, dtype=arguments[0].dtype)
        result: Tensor = function(*arguments, **options)
        self.counts["operations"] += not function.is_view
        if flops := flop_registry.get(function.overloadpacket):
            self.counts["FLOP"] += flops(*arguments, out_val=result)
        return result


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


def grid_counts(source: Any, inner: Any, n: int) -> list[Row]:
    """Those of a subtask of middling length, times 64. `source` is a model on the meta device."""
    traced = without_values(source)
    transformer = traced.transformer
    tokenizer = Tokenizer(inner, inner.bos_token_id, frozenset({inner.eos_token_id}), len(inner))
    batch_tokens, task = FREE // 2 // transformer.bytes_per_token, addition(digits=8)
    options = ScoringOptions(method="eap-ig", metric="kl")
    scorer = Scorer(LanguageEngine(LanguageModel("", None, traced, tokenizer, source), options), batch_tokens)
    drawn = draw_examples(scorer, task, next(each for each in task.subtasks if each.name == MIDDLE), range(n), range(n))
    # PyTorch writes RMSNorm out on this device. On CUDA it is one operation each way, as this product is.
    with patch("torch.nn.functional.rms_norm", lambda x, _, gain, eps: x * gain), Counting() as counting:
        score_piece(drawn, None, scorer, ignore_progress)
    return [
        Row(f"{SUBTASKS} × {n:,} examples: drawing and tokenising, on this CPU", SUBTASKS * drawn.seconds, "s"),
        Row("  accuracy and EAP-IG: matrix products", SUBTASKS * counting.counts["FLOP"] / 1e15, "PFLOP"),
        Row("  accuracy and EAP-IG: PyTorch's operations", SUBTASKS * counting.counts["operations"] / 1e6, "million"),
    ]
