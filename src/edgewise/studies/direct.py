"""A model used directly, with no task and no folder.

`attribute` scores its edges on tensors. `inspect` gives its graph, what a study costs, and the checks that it passes.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, starmap
from typing import TYPE_CHECKING, Any, NamedTuple

from edgewise.circuits.compact import scores_bytes
from edgewise.circuits.soft import SoftCircuit, helping_sign
from edgewise.errors import EdgewiseError
from edgewise.models.loading.folders import pinned
from edgewise.options.commands import AttributeOptions, InspectOptions
from edgewise.options.fields import command
from edgewise.options.groups import ModelSpec, ScoringOptions, has_direction
from edgewise.options.loaded import Loaded

if TYPE_CHECKING:
    from edgewise.workers.scorer import Scorer


@command(AttributeOptions)
def attribute(options: AttributeOptions) -> SoftCircuit:
    """Score every edge of a PyTorch `model`: the mean change in the metric when that edge is ablated.

    `clean` and `corrupted` are tensors of one shape, with a row for each example: features, pixels or token ids. For
    an encoder they may also be a tokenizer's output, with its attention mask.
    `metric(output)` gives one number for each example, from that example's row of the model's output, which for a
    Hugging Face model is its logits. Or `metric` is "kl", over the classes or a language model's last position. By
    default `method` is fisher under "kl", and eap under a function. The model is run in evaluation mode, and is left
    as it was found.
    """
    method = options.scoring.method or ("eap" if callable(options.metric) else "fisher")
    given, changeable = options.given, options.declared().keys() - {"metric"}
    scoring, hardware = options.scoring.replace(method=method).resolved("kl", given, changeable), options.hardware

    from torch import nn

    from edgewise.methods.attribute import score_tensors
    from edgewise.workers.scorer import held_model

    clean, corrupted = (x if isinstance(x, Mapping) else {"input_ids": x} for x in (options.clean, options.corrupted))
    model, batch_tokens = options.model, hardware.batch_tokens
    if isinstance(model, Loaded):
        batch_tokens, model = batch_tokens or model._spec.hardware.batch_tokens, held_model(model, hardware)
    elif not isinstance(model, nn.Module):
        raise EdgewiseError(f"`attribute` takes a PyTorch module, not a {type(model).__name__}. Load the model first.")
    graph, scores, nodes = score_tensors(
        model, clean, corrupted, scoring, hardware.device, hardware.dtype, batch_tokens
    )
    edges = scoring.edge_numbers(graph) if scoring.edges else None
    metric_name = scoring.metric_name
    return SoftCircuit(graph, scores, helping_sign(metric_name), edges, nodes, has_direction(method, metric_name))


class Check(NamedTuple):
    claim: str
    error: float
    """Relative to the size of what is compared."""
    tolerance: float


@dataclass(frozen=True, repr=False)
class Inspection:
    """Printed, or shown in a notebook, it is the text that `edgewise inspect` gives."""

    title: str
    layers: list[str]
    """For each layer, its nodes and how they are run."""
    kept_whole: dict[str, str]
    """For each attention sublayer that is not split into heads, why."""
    nodes: int
    edges: int
    memory: dict[str, int]
    """Bytes, by what takes them."""
    checks: list[Check]
    notices: tuple[str, ...]

    def __repr__(self) -> str:
        sections = [self.title, *self.notices], self._graph_lines(), self._memory_lines(), self._check_lines()
        return "\n\n".join("\n".join(lines) for lines in sections)

    def _graph_lines(self) -> Iterator[str]:
        yield f"Graph: {self.nodes:,} nodes and {self.edges:,} edges, from `input` to `logits`."
        for nodes, numbers in _grouped(dict(enumerate(self.layers))).items():
            yield f"  {'layers' if len(numbers) > 1 else 'layer'} {_spans(numbers)}: {nodes}"
        for reason, names in _grouped(self.kept_whole).items():
            yield f"  Kept whole, since {reason}: {', '.join(names)}"
        if any("padded" in nodes for nodes in self.layers):
            yield "  Padded is the plain way to run a batch. It gives the same scores as packed, but more slowly."

    def _memory_lines(self) -> Iterator[str]:
        yield f"Memory: about {_size(sum(self.memory.values()))} beyond PyTorch's own."
        yield from (f"  {_size(size):>10}  {what}" for what, size in self.memory.items())

    def _check_lines(self) -> Iterator[str]:
        width = max(len(check.claim) for check in self.checks)
        yield f"{'Checks':<{width + 2}}    error  tolerance"
        for claim, error, tolerance in self.checks:
            yield f"  {claim:<{width}}  {error:7.1e}  {tolerance:9.1e}{' *' if error > tolerance else ''}"
        if any(check.error > check.tolerance for check in self.checks):
            yield "  * Accepted as rounding, which some sublayers magnify, and which in 16 bits grows from layer to"
            yield "    layer. The check of each sublayer allows for the first, and decides in place of the others."


@command(InspectOptions)
def inspect(options: InspectOptions) -> Inspection:
    """Load a model as a study would, and describe its graph, the memory that a study needs, and each check's result.

    `model` is a hub name, `name@revision`, a folder or a model in memory. Print the result to read it.
    A model that cannot be scored raises an `EdgewiseError`, which names the module at fault.
    """
    from edgewise.workers.scorer import load_scorer  # it imports PyTorch, so any mistake has been reported first

    scorer = load_scorer(ModelSpec(pinned(options.model), options.tokenizer, ScoringOptions(), options.hardware))

    loaded, transformer = scorer.model, scorer.model.network
    graph, devices = transformer.graph, ", ".join(map(str, transformer.devices))
    name = f"{loaded.name.partition('@')[0]}@{loaded.revision}" if loaded.revision else loaded.name
    size = sum(weight.numel() for weight in loaded.source.parameters())
    title = f"{name}: {size:,} parameters, width {graph.d_model}, {loaded.dtype} on {devices}."
    about = scorer.engine.describe()
    sizes, checks = (len(graph.nodes), graph.n_edges, _memory(scorer)), list(starmap(Check, about.checks))
    return Inspection(title, about.layers, about.kept_whole, *sizes, checks, loaded.notices)


def _memory(scorer: "Scorer") -> dict[str, int]:
    from edgewise.models.quantised import stored_bytes

    transformer, blocks = scorer.model.network, scorer.options.blocks
    return {
        "the weights": sum(map(stored_bytes, scorer.model.source.parameters())),
        f"a batch of {scorer.batch_tokens:,} tokens": scorer.batch_tokens * transformer.bytes_per_token,
        f"the scores of each subtask, in {blocks} blocks": scores_bytes(transformer.graph.n_edges, blocks, False),
    }


def _grouped(values: dict[Any, str]) -> dict[str, list[Any]]:
    keys = defaultdict(list)
    for key, value in values.items():
        keys[value].append(key)
    return keys


def _spans(numbers: list[int]) -> str:
    """Such as "0-3, 7"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _size(n_bytes: int) -> str:
    return f"{n_bytes / 2**30:.1f} GiB" if n_bytes >= 2**30 else f"{n_bytes / 2**20:.1f} MiB"
