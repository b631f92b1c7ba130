"""The keyword options of the public functions, so that an editor completes them and mypy catches a wrong one.

Each class has the names of an options class, whose fields hold the defaults and the help. A test keeps them in step.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

Names = str | Iterable[str]
Numbers = int | Iterable[int]
Metric = str | Callable[..., Any]


class HardwareKeywords(TypedDict, total=False):
    device: str | None
    device_map: str | None
    dtype: str | None
    batch_tokens: int | None


class InspectKeywords(HardwareKeywords):
    pass


class EvaluateKeywords(HardwareKeywords, total=False):
    model: Any
    tokenizer: Any
    task: Any


class ClusterKeywords(TypedDict, total=False):
    workers: int | None
    scheduler: str | None


class _ModelKeywords(HardwareKeywords, total=False):
    """What every command takes that runs a model on a task."""

    digits: int | None
    max_length: int | None
    max_depth: int | None
    worked: str | Path | None
    n: int | None
    seed: int
    chat: bool


class _MethodKeywords(ClusterKeywords, total=False):
    method: str | None
    steps: int
    probes: int
    accuracy_n: int | None
    max_new_tokens: int | None


class PatchKeywords(_ModelKeywords, total=False):
    column: Names | Mapping[str, str] | None
    by: Names | None
    random_cells: int | None
    partition: str | None
    shots: int | None
    prompting: str | None
    operators: str | None
    corruption: str | None
    k: int | None
    m: int | None
    context: int | None
    symbols: int | None
    periods: str | Numbers | None
    metric: Metric | None
    unequal: str
    bos: bool


class CircuitKeywords(PatchKeywords, _MethodKeywords, total=False):
    forced: bool | None
    refine: int
    floor: str | Path | None
    ablation: str
    patching: str
    edges: Names
    samples: int
    blocks: int
    examples: str
    random_weights: bool
    layer_nodes: int | None


class AttributeKeywords(TypedDict, total=False):
    steps: int
    probes: int
    ablation: str
    edges: Names
    seed: int
    layer_nodes: int | None
    device: str | None
    dtype: str | None
    batch_tokens: int | None


class CompareKeywords(TypedDict, total=False):
    similarity: str | Callable[[Any, Any], float]
    top: int
    margin: float
    seed: int


class AnalyzeKeywords(CompareKeywords, total=False):
    alpha: float
    epsilon: float | None
    pool_by: Names
    contrast: Names


class StabilityKeywords(CircuitKeywords, AnalyzeKeywords):
    pass


class ReproduceKeywords(_ModelKeywords, _MethodKeywords, total=False):
    data: str | Path | None
    seeds: int | None
    training_steps: int | None


class TrainKeywords(ClusterKeywords, total=False):
    k: Numbers
    m: Numbers
    heads: Numbers
    seed: Numbers
    p_open: float
    withhold_depths: Numbers
    withhold_distances: Numbers
    symbols: int
    periods: Numbers
    context: int
    layers: int
    d_head: int
    d_model: int | None
    norm: bool
    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    checkpoints: Numbers
    n: int
    target_gap: float
    device: str | None
