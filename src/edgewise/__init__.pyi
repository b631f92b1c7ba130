# `python -m tests.stub` writes this file from options/commands.py and the functions' docstrings.
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from .circuits.files import read_mib as read_mib
from .circuits.hard import HardCircuit as HardCircuit
from .circuits.soft import SoftCircuit as SoftCircuit
from .errors import EdgewiseError as EdgewiseError
from .studies.direct import Inspection
from .studies.evaluate import Evaluated as Evaluated
from .studies.evaluate import Pruned as Pruned
from .studies.patchable import PatchableModel as _PatchableModel
from .studies.results import Result as Result
from .studies.results import Run as Run
from .studies.results import load as load
from .tasks.examples import Example as Example
from .tasks.examples import Problem as Problem
from .tasks.prompting import Prompting as Prompting
from .tasks.task import Subtask as Subtask
from .tasks.task import Task as Task

class PatchableModel(_PatchableModel):
    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        device: str | torch.device | None = None,
        device_map: str | None = None,
        dtype: str | torch.dtype | None = None,
        batch_tokens: int | None = None,
        bos: bool = True,
        chat: bool = False,
    ) -> None: ...

def analyze(
    run: Any,
    *,
    save: bool = False,
    margin: float = ...,
    alpha: float = ...,
    similarity: str | Callable[[Any, Any], float] = ...,
    top: int = ...,
    epsilon: float | None = ...,
    pool_by: str | Iterable[str] = ...,
    contrast: str | Iterable[str] = ...,
    seed: int = ...,
) -> Run:
    """Redo a run's statistics with other options, the flags of `edgewise analyze`; the rest stay as they were.

    With `save`, its summary.json and report.html are replaced. Its scores never are."""

def attribute(
    model: Any,
    clean: Any,
    corrupted: Any,
    metric: str | Callable[..., Any],
    method: str | None = None,
    *,
    steps: int = 5,
    probes: int = 2,
    ablation: str = "corrupted",
    edges: str | Iterable[str] = (),
    seed: int = 0,
    layer_nodes: int | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    batch_tokens: int | None = None,
) -> SoftCircuit:
    """Score every edge of a PyTorch `model`: the mean change in the metric when that edge is ablated.

    `clean` and `corrupted` are tensors of one shape, with a row for each example: features, pixels or token ids. For
    an encoder they may also be a tokenizer's output, with its attention mask.
    `metric(output)` gives one number for each example, from that example's row of the model's output, which for a
    Hugging Face model is its logits. Or `metric` is "kl", over the classes or a language model's last position. By
    default `method` is fisher under "kl", and eap under a function. The model is run in evaluation mode, and is left
    as it was found."""

def circuit(
    task: Any,
    model: Any = None,
    *,
    out: str | Path | None = None,
    tokenizer: Any = None,
    progress: bool = True,
    verify: int = 0,
    positions: bool = False,
    by: str | Iterable[str] | None = None,
    column: str | Iterable[str] | Mapping[str, str] | None = None,
    template: str | Iterable[str] | None = None,
    words: str | Iterable[str] | Mapping[Any, str] | None = None,
    random_cells: int | None = None,
    shots: int | None = None,
    prompting: str | None = None,
    worked: str | Path | None = None,
    forced: bool | None = None,
    digits: int | None = None,
    partition: str | None = None,
    operators: str | None = None,
    max_length: int | None = None,
    max_depth: int | None = None,
    corruption: str | None = None,
    k: int | None = None,
    m: int | None = None,
    context: int | None = None,
    symbols: int | None = None,
    periods: str | int | Iterable[int] | None = None,
    n: int | None = None,
    method: str | None = None,
    metric: str | Callable[..., Any] | None = None,
    ablation: str = "corrupted",
    patching: str = "noisy-to-clean",
    steps: int = 5,
    probes: int = 2,
    floor: str | Path | None = None,
    edges: str | Iterable[str] = (),
    refine: int = 0,
    neurons: bool = False,
    samples: int = 1,
    blocks: int = 10,
    seed: int = 0,
    examples: str = "all",
    accuracy_n: int | None = None,
    max_new_tokens: int | None = None,
    unequal: str = "align",
    bos: bool = True,
    chat: bool = False,
    random_weights: bool = False,
    layer_nodes: int | None = None,
    device: str | torch.device | None = None,
    device_map: str | None = None,
    dtype: str | torch.dtype | None = None,
    batch_tokens: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Run:
    """Score every edge of `model` on `task`. `run.circuit()` of the result is the soft circuit.

    `task` is a `Task`, a built-in name, a file, a DataFrame or an iterable of mappings. `model` is a hub name,
    `name@revision`, a folder, or a Hugging Face model, which is left as it was found. `out` is a folder to save the
    run in. With no `model`, it is SmolLM2-135M, or for `dyck` the checkpoint that comes with edgewise. `verify`
    patches that many top edges, and as many random ones, exactly. `positions` also splits the scores by token position,
    for `run.position_scores()`. The other options are the flags of `edgewise circuit`."""

def compare(
    runs: Iterable[Any],
    *,
    out: str | Path | None = None,
    similarity: str | Callable[[Any, Any], float] = "spearman",
    top: int = 200,
    margin: float = 0.2,
    seed: int = 0,
) -> Result:
    """Compare the scores of runs that differ in model, checkpoint, prompting or task. A mapping names them."""

def discover(
    task: Any,
    model: Any = None,
    *,
    out: str | Path | None = None,
    tokenizer: Any = None,
    progress: bool = True,
    n: int | None = None,
    method: str = "fisher",
    metric: str = "kl",
    column: str | Iterable[str] | Mapping[str, str] | None = None,
    template: str | Iterable[str] | None = None,
    words: str | Iterable[str] | Mapping[Any, str] | None = None,
    shots: int | None = None,
    prompting: str | None = None,
    forced: bool | None = None,
    digits: int | None = None,
    partition: str | None = None,
    operators: str | None = None,
    max_length: int | None = None,
    max_depth: int | None = None,
    k: int | None = None,
    m: int | None = None,
    context: int | None = None,
    steps: int = 5,
    probes: int = 2,
    floor: str | Path | None = None,
    seed: int = 0,
    max_new_tokens: int | None = None,
    unequal: str = "align",
    bos: bool = True,
    chat: bool = False,
    random_weights: bool = False,
    layer_nodes: int | None = None,
    device: str | torch.device | None = None,
    device_map: str | None = None,
    dtype: str | torch.dtype | None = None,
    batch_tokens: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    groups: int | None = None,
    margin: float = 0.3,
    alpha: float | None = None,
    top: int | None = None,
) -> Result:
    """Find the groups of prompts that `model` solves with one circuit. `summary["groups"]` has each row's group.

    `task` is a file, a DataFrame, or a list of prompts or of mappings, with or without answers and corrupted prompts.
    It may also be a `Task` or a built-in name, whose subtasks are then mixed. The other arguments are those of
    `circuit`, and the flags of `edgewise discover`."""

def evaluate(
    run: Any,
    top: int | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    task: Any = None,
    metric: str | Callable[..., Any] | None = None,
    subtask: str | None = None,
    progress: bool = True,
    neurons: int | None = None,
    rank: str = "absolute",
    circuit: Any = None,
    knockout: bool = False,
    fresh: bool = False,
    random: int = 3,
    save: bool = False,
    device: str | torch.device | None = None,
    device_map: str | None = None,
    dtype: str | torch.dtype | None = None,
    batch_tokens: int | None = None,
) -> Evaluated:
    """Run the `top` edges of a run's circuit, pruned, or a given `circuit`; with neither, the whole curve.

    `circuit` is a `HardCircuit`, the names of edges, nodes or neurons, or a file of such names or of MIB's JSON. It is
    not pruned. If MIB's JSON has scores and no edge chosen, `top` chooses among them. `neurons` takes that many of the
    run's top neurons. A circuit of neurons alone is run with all of attention.
    With `knockout`, the circuit is ablated and the rest of the model is kept.
    By key, the result is what the command prints. `random` circuits of the same size are run beside each.
    `metric` is what the circuits are judged by, by default the run's own. The run's scores rank the edges under any.
    With `save`, the curve goes into the run's summary.json and report.html.
    For a run from disk that was given its `model`, `tokenizer` or `task` as an object, give that again."""

def explain(
    prompt: str,
    model: Any = None,
    *,
    out: str | Path | None = None,
    contrast: str | None = None,
    answer: str | None = None,
    neurons: bool = False,
    tokenizer: Any = None,
    progress: bool = True,
    bos: bool = True,
    chat: bool = False,
    device: str | torch.device | None = None,
    device_map: str | None = None,
    dtype: str | torch.dtype | None = None,
    batch_tokens: int | None = None,
) -> Result:
    """Find the nodes that carry a language model's prediction on one prompt, each at its token, and test their circuit.

    The prediction is the model's own, or `answer`. It is set against a `contrast` of any length, which by default is
    the prompt with the tokens that decide the answer swapped. The options are the flags of `edgewise explain`."""

def export(
    run: Any, to: str | Path, *, format: str | None = None, subtask: str | None = None, top: int | None = None
) -> None:
    """Write the scores as `csv` or as `mib` JSON; by default, as the name `to` suggests.

    CSV holds each subtask of a stability run, with any neurons after its edges. MIB's format holds one circuit, the
    whole task's or one `subtask`'s, and marks its `top` edges (200 by default), pruned, as `in_graph`."""

def inspect(
    model: Any,
    *,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    device_map: str | None = None,
    dtype: str | torch.dtype | None = None,
    batch_tokens: int | None = None,
) -> Inspection:
    """Load a model as a study would, and describe its graph, the memory that a study needs, and each check's result.

    `model` is a hub name, `name@revision`, a folder or a model in memory. Print the result to read it.
    A model that cannot be scored raises an `EdgewiseError`, which names the module at fault."""

def patch(
    task: Any,
    model: Any = None,
    *,
    out: str | Path | None = None,
    tokenizer: Any = None,
    progress: bool = True,
    subtask: str | None = None,
    metric: str | Callable[..., Any] | None = None,
    by: str | Iterable[str] | None = None,
    column: str | Iterable[str] | Mapping[str, str] | None = None,
    template: str | Iterable[str] | None = None,
    words: str | Iterable[str] | Mapping[Any, str] | None = None,
    random_cells: int | None = None,
    shots: int | None = None,
    prompting: str | None = None,
    worked: str | Path | None = None,
    digits: int | None = None,
    partition: str | None = None,
    operators: str | None = None,
    max_length: int | None = None,
    max_depth: int | None = None,
    corruption: str | None = None,
    k: int | None = None,
    m: int | None = None,
    context: int | None = None,
    symbols: int | None = None,
    periods: str | int | Iterable[int] | None = None,
    n: int | None = None,
    seed: int = 0,
    unequal: str = "align",
    bos: bool = True,
    chat: bool = False,
    device: str | torch.device | None = None,
    device_map: str | None = None,
    dtype: str | torch.dtype | None = None,
    batch_tokens: int | None = None,
) -> Result:
    """Patch clean activations into the corrupted run: the stream by layer and position, and each head.

    Prompts are alike only within a subtask, so one is patched: `subtask`, or else the first. For `dyck` that is the
    post's swapped brackets, and `model` is by default the checkpoint that comes with edgewise. The options are the
    flags of `edgewise patch`."""

def prune(
    run: Any,
    faithfulness: float | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    task: Any = None,
    metric: str | Callable[..., Any] | None = None,
    subtask: str | None = None,
    progress: bool = True,
    edges: int | None = None,
    to: str | Path | None = None,
    device: str | torch.device | None = None,
    device_map: str | None = None,
    dtype: str | torch.dtype | None = None,
    batch_tokens: int | None = None,
    steps: int = 150,
    seeds: int = 2,
    seed: int = 0,
    batch_size: int = 8,
    learning_rate: float = 0.15,
    held_out: int = 128,
) -> Pruned:
    """Find the smallest circuit whose `faithfulness` is at least this (0.9 by default), or the best one of `edges`.

    A mask over the edges is trained from the run's scores, and is kept in the run's folder, so that another size needs
    no training. `to` names a file for the circuit, in MIB's JSON. For a run from disk that was given its `model`,
    `tokenizer`, `task` or `metric` as an object, give that again."""

def reproduce(
    recipe: str,
    model: Any = None,
    *,
    out: str | Path | None = None,
    quick: bool = False,
    tokenizer: Any = None,
    progress: bool = True,
    data: str | Path | None = None,
    seeds: int | None = None,
    training_steps: int | None = None,
    digits: int | None = ...,
    max_length: int | None = ...,
    max_depth: int | None = ...,
    worked: str | Path | None = ...,
    n: int | None = ...,
    method: str | None = ...,
    steps: int = ...,
    probes: int = ...,
    seed: int = ...,
    accuracy_n: int | None = ...,
    max_new_tokens: int | None = ...,
    chat: bool = ...,
    device: str | torch.device | None = ...,
    device_map: str | None = ...,
    dtype: str | torch.dtype | None = ...,
    batch_tokens: int | None = ...,
    workers: int | None = ...,
    scheduler: str | None = ...,
) -> Result:
    """Run `addition`, `boolean`, `chain-of-thought` or `dyck`, and judge each of the publication's claims.

    The options are the flags of `edgewise reproduce`. Each run behind the result is saved in a folder within `out`."""

def stability(
    task: Any,
    model: Any = None,
    *,
    out: str | Path | None = None,
    tokenizer: Any = None,
    progress: bool = True,
    verify: int = 0,
    positions: bool = False,
    knockouts: bool = True,
    transfer: bool = False,
    by: str | Iterable[str] | None = None,
    column: str | Iterable[str] | Mapping[str, str] | None = None,
    template: str | Iterable[str] | None = None,
    words: str | Iterable[str] | Mapping[Any, str] | None = None,
    random_cells: int | None = None,
    shots: int | None = None,
    prompting: str | None = None,
    worked: str | Path | None = None,
    forced: bool | None = None,
    digits: int | None = None,
    partition: str | None = None,
    operators: str | None = None,
    max_length: int | None = None,
    max_depth: int | None = None,
    corruption: str | None = None,
    k: int | None = None,
    m: int | None = None,
    context: int | None = None,
    symbols: int | None = None,
    periods: str | int | Iterable[int] | None = None,
    n: int | None = None,
    method: str | None = None,
    metric: str | Callable[..., Any] | None = None,
    ablation: str = "corrupted",
    patching: str = "noisy-to-clean",
    steps: int = 5,
    probes: int = 2,
    floor: str | Path | None = None,
    edges: str | Iterable[str] = (),
    refine: int = 0,
    neurons: bool = False,
    samples: int = 1,
    blocks: int = 10,
    seed: int = 0,
    examples: str = "all",
    accuracy_n: int | None = None,
    max_new_tokens: int | None = None,
    unequal: str = "align",
    bos: bool = True,
    chat: bool = False,
    random_weights: bool = False,
    layer_nodes: int | None = None,
    device: str | torch.device | None = None,
    device_map: str | None = None,
    dtype: str | torch.dtype | None = None,
    batch_tokens: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    margin: float = 0.3,
    alpha: float = 0.6,
    similarity: str | Callable[[Any, Any], float] = "spearman",
    top: int = 200,
    epsilon: float | None = None,
    pool_by: str | Iterable[str] = (),
    contrast: str | Iterable[str] = (),
) -> Run:
    """Say which subtasks the model solves with the same circuit, and prove it by knocking out edges.

    The arguments are those of `circuit`, and the flags of `edgewise stability`. Without `knockouts` there is
    no verdict, only the likeness of the scores. `transfer` also runs each subtask's hard circuit on fresh examples of
    every subtask."""

def track(
    task: Any,
    model: Iterable[Any] | None = None,
    *,
    out: str | Path | None = None,
    tokenizer: Any = None,
    progress: bool = True,
    checkpoints: str | Path | None = None,
    base: Any = None,
    method: str = "fisher",
    by: str | Iterable[str] | None = None,
    column: str | Iterable[str] | Mapping[str, str] | None = None,
    template: str | Iterable[str] | None = None,
    words: str | Iterable[str] | Mapping[Any, str] | None = None,
    random_cells: int | None = None,
    shots: int | None = None,
    prompting: str | None = None,
    worked: str | Path | None = None,
    forced: bool | None = None,
    digits: int | None = None,
    partition: str | None = None,
    operators: str | None = None,
    max_length: int | None = None,
    max_depth: int | None = None,
    corruption: str | None = None,
    k: int | None = None,
    m: int | None = None,
    context: int | None = None,
    symbols: int | None = None,
    periods: str | int | Iterable[int] | None = None,
    n: int | None = None,
    metric: str | Callable[..., Any] | None = None,
    ablation: str = "corrupted",
    steps: int = 5,
    probes: int = 2,
    floor: str | Path | None = None,
    blocks: int = 10,
    seed: int = 0,
    accuracy_n: int | None = None,
    max_new_tokens: int | None = None,
    unequal: str = "align",
    bos: bool = True,
    chat: bool = False,
    layer_nodes: int | None = None,
    device: str | torch.device | None = None,
    device_map: str | None = None,
    dtype: str | torch.dtype | None = None,
    batch_tokens: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Result:
    """Score the same examples on each of a series of checkpoints, and say what changed and when.

    `checkpoints` is a folder of numbered checkpoints or adapters. Or else `model` lists them: hub names,
    `name@revision`, folders, or models in memory. A mapping gives each a name or a step. `base` is the model that
    training started from, which goes first. The other options are the flags of `edgewise track`."""

def train(
    language: str = "dyck",
    *,
    out: str | Path | None = None,
    target_gap: float = 0.01,
    progress: bool = True,
    k: int | Iterable[int] = 2,
    m: int | Iterable[int] = 8,
    p_open: float = 0.5,
    withhold_depths: int | Iterable[int] = (),
    withhold_distances: int | Iterable[int] = (),
    symbols: int = 32,
    context: int = 64,
    periods: int | Iterable[int] = (),
    layers: int = 2,
    heads: int | Iterable[int] = 3,
    d_head: int = 32,
    d_model: int | None = None,
    norm: bool = True,
    steps: int = 5000,
    batch_size: int = 256,
    learning_rate: float = 0.001,
    weight_decay: float = 0.01,
    seed: int | Iterable[int] = 0,
    checkpoints: int | Iterable[int] = (),
    n: int = 32,
    device: str | torch.device | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Result:
    """Train an attention-only model on `dyck` or `induction`, and measure its heads and circuits as they form.

    The options are the flags of `edgewise train`. A list for `k`, `m`, `heads` or `seed` makes a sweep. Checkpoints are
    kept only in `out`, whose path then serves as a `model` for the other functions."""
