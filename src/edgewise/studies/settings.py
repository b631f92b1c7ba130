"""The settings of a study, which are also its flags. `--help` reads this module, so it imports nothing slow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from edgewise.errors import EdgewiseError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_N = 32
DEFAULT_TOP = 200
DIVERGENCES = ("kl", "joint-kl")
METRICS = (*DIVERGENCES, "logit-diff", "prob-diff")
RECIPE_OPTIONS = (
    *("n", "accuracy_n", "digits", "max_length", "max_depth", "worked", "max_new_tokens", "chat"),
    *("steps", "seed", "device", "dtype", "batch_tokens"),
)
"""What can be changed about a recipe. The rest is the paper's."""


def _setting(default: Any, help: str, *, choices: tuple[str, ...] = (), least: int | None = None) -> Any:
    listed = f" One of: {', '.join(choices)}." if choices else ""
    return field(default=default, metadata={"help": help + listed, "choices": choices, "least": least})


class _Checked:
    def __post_init__(self) -> None:
        for setting in fields(self):  # type: ignore[arg-type]
            name, value = setting.name, getattr(self, setting.name)
            choices, least = setting.metadata["choices"], setting.metadata["least"]
            if value is None and setting.default is None:
                continue
            if choices and value not in choices and not (name == "metric" and callable(value)):
                raise EdgewiseError(f"Unknown {name} {value!r}. Choose from {', '.join(choices)}.")
            if least is not None and (type(value) is not int or value < least):
                raise EdgewiseError(f"{name} must be a whole number, {least} or more, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Hardware(_Checked):
    """Where and how the model runs."""

    device: str | None = _setting(None, "Such as cpu or cuda:1. By default CUDA, else MPS, else the CPU.")
    dtype: str | None = _setting(
        None,
        "By default float32; on CUDA, bfloat16 where that is safe.",
        choices=("float32", "bfloat16", "float16", "float64"),
    )
    batch_tokens: int | None = _setting(
        None, "Tokens in a batch; fewer take less memory. By default 512, or on CUDA, what fits.", least=1
    )


@dataclass(frozen=True, kw_only=True)
class Scoring(_Checked):
    """Everything, beside the task and the model, that decides the scores."""

    n: int | None = _setting(None, f"Examples per subtask. By default {DEFAULT_N}, or the whole of a file.", least=1)
    method: str = _setting("eap-ig", "How edges are scored.", choices=("eap-ig", "eap", "exact"))
    steps: int = _setting(5, "Integration steps of eap-ig.", least=1)
    metric: str | Callable[..., Any] | None = _setting(None, "By default the task's own, or kl.", choices=METRICS)
    ablation: str = _setting("corrupted", "What an ablated edge is given.", choices=("corrupted", "zero", "mean"))
    patching: str = _setting(
        "noisy-to-clean",
        "Against another problem, or the model's own response against padding.",
        choices=("noisy-to-clean", "clean-to-clean"),
    )
    edges: tuple[str, ...] = _setting((), "With the method exact: patch only this edge. Repeat it for more.")
    samples: int = _setting(1, "Continuations that joint-kl samples for each example.", least=1)
    blocks: int = _setting(10, "Disjoint blocks of examples per subtask, from which noise is judged.", least=1)
    seed: int = _setting(0, "The seed of examples, samples and statistics.", least=0)
    examples: str = _setting(
        "all", "Score all examples, or go by the model's answer.", choices=("all", "correct", "wrong")
    )
    accuracy_n: int | None = _setting(None, "Examples per subtask for accuracy; 0 for none. By default n.", least=0)
    max_new_tokens: int | None = _setting(
        None, "The longest response. By default 128 for reasoning, chat or clean-to-clean, else the answer's.", least=1
    )
    unequal: str = _setting("align", "What to do with a pair of unequal lengths.", choices=("align", "skip", "error"))
    bos: bool = _setting(True, "Put the tokenizer's BOS first, if it has one.")
    chat: bool = _setting(False, "Send each prompt as a user's turn, in the model's chat template.")
    random_weights: bool = _setting(False, "Draw the weights afresh, for the floor that the architecture alone gives.")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(
            self, "edges", (self.edges,) if isinstance(self.edges, str) else tuple(dict.fromkeys(self.edges))
        )
        refusals = {
            f"The method eap cannot score {self.metric}: a KL divergence has no gradient on the clean run, so "
            "every score would be zero. Use the method eap-ig, or the metric logit-diff.": (
                self.method == "eap" and self.metric in DIVERGENCES
            ),
            f"The method eap-ig integrates toward the corrupted run, so it has no {self.ablation} ablation. "
            "Use the method eap or exact.": self.method == "eap-ig" and self.ablation != "corrupted",
            f"Clean-to-clean patching scores the model's own response, which {self.metric} cannot. Use kl.": (
                self.is_own_response and self.metric in METRICS and self.metric != "kl"
            ),
            "Only the method exact scores chosen edges; the others give all at once.": (
                bool(self.edges) and self.method != "exact"
            ),
            "Only the metric joint-kl takes samples.": self.samples > 1 and self.metric not in (None, "joint-kl"),
        }
        for message, applies in refusals.items():
            if applies:
                raise EdgewiseError(message)

    @property
    def is_own_response(self) -> bool:
        return self.patching == "clean-to-clean"

    @property
    def metric_name(self) -> str:
        metric = self.metric
        return f"function {getattr(metric, '__name__', type(metric).__name__)}" if callable(metric) else str(metric)


def deal(options: Mapping[str, Any], *kinds: type) -> list[Any]:
    """One object of each of the dataclasses `kinds`, from the `options` that are its fields."""
    names = [{setting.name for setting in fields(kind)} for kind in kinds]
    known = sorted(set().union(*names))
    for option in options:
        if option not in known:
            near = get_close_matches(option, known, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"There are: {', '.join(known)}."
            raise EdgewiseError(f"There is no option {option!r} here. {hint}")
    return [kind(**{k: v for k, v in options.items() if k in own}) for kind, own in zip(kinds, names, strict=True)]


def own_fields(kind: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {setting.name: arguments[setting.name] for setting in fields(kind) if setting.name in arguments}
