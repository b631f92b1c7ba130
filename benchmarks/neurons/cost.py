"""What `--neurons` costs, and whether the neurons that it finds carry subject-verb agreement."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import edgewise
from benchmarks.ground_truth.tasks import agreement
from benchmarks.measuring import GPT2, Row, peak_gib, seconds
from edgewise import Subtask, Task
from edgewise.options.groups import DEFAULT_MODEL
from edgewise.tasks.builtin.completions import look_alikes

AGREEMENT = Task("agreement", [Subtask("agreement", agreement)])
MOST = 1.15


def neurons() -> list[Row]:
    """Whole calls with default settings. Loading the model and scoring the floor, which add to both, are left out."""
    model, whole = edgewise.PatchableModel(DEFAULT_MODEL, device="cpu"), look_alikes()
    run = edgewise.circuit(AGREEMENT, model, neurons=True, progress=False)
    left = edgewise.evaluate(run, neurons=100, knockout=True, metric="logit-diff", fresh=True, random=0, progress=False)
    # One pair's neurons are knocked out however many subtasks there are, so two subtasks are the dearest case.
    two = replace(whole, subtasks=[each for each in whole.subtasks if each.name in ("add", "first operand")])
    on_circuit, on_stability = partial(edgewise.circuit, AGREEMENT, model), partial(edgewise.stability, two, model)
    return [
        Row("agreement that the top 100 neurons move, SmolLM2-135M", 1 - left.faithfulness, "", least=0.9),
        Row("circuit with --neurons over without, on that task", _cost(on_circuit, turns=8), "×", MOST),
        Row("  the same for stability, on adding and copying", _cost(on_stability, turns=1), "×", MOST),
    ]


def _cost(study: Callable[..., object], turns: int) -> float:
    """The median ratio of calls made in turn, since the machine's speed drifts by as much as the cost."""
    taken = [[seconds(partial(study, neurons=x, progress=False)) for x in (False, True)] for _ in range(turns)]
    return median(with_neurons / without for without, with_neurons in taken)


def neurons_memory(n: int = 40) -> list[Row]:
    """On a narrow random model with many neurons, a row of their scores for each example would add a sixth."""
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_head=2, n_layer=2, n_inner=2**15)).eval()
    options, peaks = {"tokenizer": AutoTokenizer.from_pretrained(GPT2), "device": "cpu", "progress": False}, []
    for size in n, 10 * n:
        edgewise.circuit(AGREEMENT, model, n=size, neurons=True, accuracy_n=0, **options)
        peaks.append(peak_gib())
    return [Row(f"peak memory with 65,536 neurons, {10 * n:,} pairs over {n}", peaks[1] / peaks[0], "×", 1.1)]
