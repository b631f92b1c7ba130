"""The options of `discover`. `--help` reads this module, so it imports nothing slow."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from edgewise.errors import EdgewiseError
from edgewise.methods.options import DEFAULT_N, ScoringOptions
from edgewise.methods.table import METHODS
from edgewise.options import Options, option
from edgewise.stats.settings import AnalysisOptions
from edgewise.studies.keywords import ClusterKeywords, HardwareKeywords, Names
from edgewise.tasks.registry import TaskOptions
from edgewise.workers.model_spec import HardwareOptions
from edgewise.workers.pool import ClusterOptions

_MOST_GROUPS_ASKED = 64


@dataclass(frozen=True, kw_only=True)
class DiscoveryOptions(Options):
    """`n`, `method` and `metric` stand in for those of `ScoringOptions`, since their defaults differ."""

    groups: int | None = option(None, "Find this many groups. By default, as many as are distinct.", least=1)
    margin: float = option(AnalysisOptions.margin, "Groups are distinct if their dissociation D is surely above this.")
    alpha: float | None = option(None, "Also merge groups whose scores may be at least this alike.")
    top: int | None = option(
        None, "The edges in each group's circuit. By default, enough for a faithfulness of 0.8.", least=1
    )
    n: int | None = option(
        None, f"Use a file's first n rows. For a built-in task, n of each subtask (default {DEFAULT_N}).", least=1
    )
    method: str = option("fisher", "How edges are scored. The others are far noisier.", choices=tuple(METHODS))
    metric: str = option("kl", "What the scores are of.", choices=("kl", "logit-diff", "prob-diff"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.margin, Real) or not 0 < self.margin < 1:
            raise EdgewiseError(f"margin must lie strictly between 0 and 1, and is {self.margin!r}.")
        if self.alpha is not None and (not isinstance(self.alpha, Real) or not 0 < self.alpha <= 1):
            raise EdgewiseError(f"alpha must be above 0 and at most 1, and is {self.alpha!r}.")
        if self.groups and self.groups > _MOST_GROUPS_ASKED:
            raise EdgewiseError(f"groups can be at most {_MOST_GROUPS_ASKED}, and is {self.groups}.")


class DiscoverKeywords(HardwareKeywords, ClusterKeywords, total=False):
    groups: int | None
    margin: float
    alpha: float | None
    top: int | None
    n: int | None
    method: str
    metric: str
    column: Names | Mapping[str, str] | None
    digits: int | None
    partition: str | None
    shots: int | None
    prompting: str | None
    forced: bool | None
    operators: str | None
    max_length: int | None
    max_depth: int | None
    k: int | None
    m: int | None
    context: int | None
    steps: int
    probes: int
    floor: str | Path | None
    seed: int
    max_new_tokens: int | None
    unequal: str
    bos: bool
    chat: bool
    random_weights: bool
    layer_nodes: int | None


DISCOVERY_OPTIONS = (DiscoveryOptions, TaskOptions, ScoringOptions, HardwareOptions, ClusterOptions)
