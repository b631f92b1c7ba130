"""The arguments of a `PatchableModel`'s calls."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from edgewise.options.fields import Command, Names, group, option
from edgewise.options.groups import METRICS, Metric, ScoringOptions, TaskOptions

_PROMPTS = option(accepts=str | Iterable[str])


class InterventionOptions(Command):
    """What every call takes. engine/naming.py reads them, since that needs the model."""

    positional: ClassVar[Names] = ("prompt",)

    prompt: Any = option(accepts=str)
    ablate: Any = option(None)
    scale: Any = option(None, accepts=Mapping[str, float] | None)
    patch: Any = option(None)
    keep: Any = option(None)
    add: Any = option(None, accepts=Mapping[str, Any] | None)
    source: Any = option(None, accepts=str | Iterable[str] | None)
    at: Any = option(None, accepts=int | str | slice | Iterable[int | str | slice] | None)

    def refusals(self) -> Mapping[str, bool]:
        changes = self.ablate, self.scale, self.patch, self.keep, self.add
        return {
            "`patch` needs a `source`, the prompt whose activations are patched in.": (
                self.source is None and self.patch is not None
            ),
            "`source` is used only by `patch` and `keep`. Give one of them, or leave it out.": (
                self.source is not None and self.patch is None and self.keep is None
            ),
            "`at` says where an intervention acts, and this call has none. To read one token, index the result.": (
                self.at is not None and all(each is None for each in changes)
            ),
        }


class LogitsOptions(InterventionOptions):
    name = "logits"

    prompt: Any = _PROMPTS
    last: int | None = option(None, ge=1)


class GenerateOptions(InterventionOptions):
    name, positional = "generate", ("prompt", "max_new_tokens")

    prompt: Any = _PROMPTS
    max_new_tokens: int = option(20, ge=1)


class TopTokensOptions(InterventionOptions):
    name, positional = "top_tokens", ("prompt", "k")

    k: int = option(10, ge=1)


class ActivationsOptions(InterventionOptions):
    name, positional = "activations", ("prompt", "names")

    prompt: Any = _PROMPTS
    names: Any = option("*", accepts=str | Iterable[str])


class AttentionOptions(InterventionOptions):
    name, positional = "attention", ("prompt", "heads")

    heads: Any = option("*", accepts=str | Iterable[str])


class FeatureOptions(Command):
    name, positional = "score_features", ("task",)

    task: Any = option()
    subtask: str | None = option(None)
    metric: Metric | None = option(None, choices=METRICS)
    progress: bool = option(True)
    task_options: TaskOptions = group(without=("forced",))
    scoring: ScoringOptions = group("n", "metric", "probes", "seed", "unequal")
