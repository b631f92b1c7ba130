"""What the benchmarks share: their pairs, the plain forward pass that is their unit, and the table's rows."""

import resource
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

if TYPE_CHECKING:  # the peers' environments import this module, and lack edgewise's dependencies
    from edgewise import Task

GPT2 = "openai-community/gpt2"


@dataclass(frozen=True)
class Row:
    name: str
    value: float
    unit: str
    most: float | None = None
    least: float | None = None

    @property
    def passes(self) -> bool:
        return (self.most is None or self.value <= self.most) and (self.least is None or self.value >= self.least)

    def __str__(self) -> str:
        limits = {"least": self.least, "most": self.most}
        wanted = ", ".join(f"at {side} {limit:g}" for side, limit in limits.items() if limit is not None)
        target = wanted and f"({wanted}){'' if self.passes else '  MISSED'}"
        return f"{self.name:<62}{self.value:>8.2f} {self.unit:<9}{target}"


def pairs(name: str, n: int) -> "Task":
    """One subtask of `n` pairs: IOI over all its templates, or 3-shot addition of two-digit numbers."""
    from edgewise import Subtask, Task
    from edgewise.tasks.builtin.completions import ioi
    from edgewise.tasks.builtin.reasoning import addition

    task = ioi() if name == "ioi" else addition(digits=2)
    subtasks = task.subtasks if name == "ioi" else task.subtasks[-1:]
    examples = [next(task.candidates(subtasks[i % len(subtasks)], i, seed=0, blocks=1)) for i in range(n)]
    return Task(name, [Subtask("all", examples)], metric=task.metric)


def gpt2() -> tuple[Any, Any]:
    """With PyTorch's fused GELU, as edgewise uses, so that the unit is not flattered by the written-out one."""
    options = {"dtype": torch.float32, "activation_function": "gelu_pytorch_tanh"}
    return AutoModelForCausalLM.from_pretrained(GPT2, **options), AutoTokenizer.from_pretrained(GPT2)


@torch.no_grad()
def plain_pass(model: Any, tokenizer: Any, task: "Task") -> float:
    """Seconds for Hugging Face's base model over the clean prompts, with the faster of two batchings by length."""
    examples: Any = task.subtasks[0].source
    rows = sorted(([tokenizer.bos_token_id, *tokenizer.encode(e.clean)] for e in examples), key=len)

    def run(batches: Sequence[Sequence[list[int]]]) -> None:
        for batch in batches:  # padding on the right needs no mask
            padded = [row + [0] * (len(batch[-1]) - len(row)) for row in batch]
            model.transformer(torch.tensor(padded), use_cache=False)

    equal = [list(group) for _, group in groupby(rows, len)]
    sixteens = [rows[i : i + 16] for i in range(0, len(rows), 16)]
    return min(seconds(lambda batches=batches: run(batches)) for batches in (equal, sixteens) for _ in range(2))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
