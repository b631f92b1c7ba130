"""The options of `track`. `--help` reads this module, so it imports no PyTorch."""

from dataclasses import dataclass
from pathlib import Path

from edgewise.methods.options import ScoringOptions
from edgewise.methods.table import METHODS
from edgewise.options import Options, option
from edgewise.studies.keywords import ClusterKeywords, PatchKeywords
from edgewise.tasks.registry import TaskOptions
from edgewise.workers.model_spec import HardwareOptions
from edgewise.workers.pool import ClusterOptions


@dataclass(frozen=True, kw_only=True)
class TrackOptions(Options):
    """The scoring options whose default differs from that of the other commands."""

    method: str = option("fisher", "How edges are scored.", choices=tuple(METHODS))


TRACK_OPTIONS = (TrackOptions, TaskOptions, ScoringOptions, HardwareOptions, ClusterOptions)


class TrackKeywords(PatchKeywords, ClusterKeywords, total=False):
    """Those of `circuit`, without the ones that let a model's own responses or scores decide what is scored."""

    method: str
    steps: int
    probes: int
    floor: str | Path | None
    ablation: str
    blocks: int
    forced: bool | None
    accuracy_n: int | None
    max_new_tokens: int | None
    layer_nodes: int | None
