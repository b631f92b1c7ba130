"""Which model a study loads, and how. `--help` reads this module, so it imports no PyTorch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgewise.methods.options import ScoringOptions
from edgewise.options import Options, option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"


@dataclass(frozen=True, kw_only=True)
class HardwareOptions(Options):
    """Where and how the model runs."""

    device: str | None = option(None, "Such as cpu or cuda:1. By default CUDA, else MPS, else the CPU.")
    device_map: str | None = option(
        None, "Split the model's layers over the GPUs.", choices=("auto", "balanced", "sequential")
    )
    dtype: str | None = option(
        None,
        "By default float32; on CUDA, bfloat16 where that is safe.",
        choices=("float32", "bfloat16", "float16", "float64"),
    )
    batch_tokens: int | None = option(
        None, "Tokens in a batch; fewer take less memory. By default 512, or on CUDA, what fits.", least=1
    )


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """All that a process needs in order to load the model and score with it."""

    source: Any
    """A hub name, a folder, or a Hugging Face model in memory. So is the tokenizer, or None for the model's own."""
    tokenizer: Any
    scoring: ScoringOptions
    hardware: HardwareOptions
    precise: bool = False
    """Whether single edges or activations will be patched. Their effects are too small for 16 bits."""
    sample: str | None = None
    """The name of one of the task's images or tensors, which shows a plain network's input shape."""
    drawn_in: str | None = None
    """The dtype in which random weights are drawn, if they then run in another."""

    @property
    def is_named(self) -> bool:
        return isinstance(self.source, str | Path)
