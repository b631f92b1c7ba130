"""`attribute`: edge scores from tensors, with no task, files or tokenizer."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

from edgewise.circuits.soft import SoftCircuit, has_direction, helping_sign
from edgewise.errors import EdgewiseError
from edgewise.options.commands import AttributeKeywords
from edgewise.options.fields import documented_options, split_options
from edgewise.options.groups import HardwareOptions, ScoringOptions


@documented_options(ScoringOptions, HardwareOptions, only=AttributeKeywords.__optional_keys__)
def attribute(
    model: Any,
    clean: Any,
    corrupted: Any,
    metric: Callable[[Any], Any] | str,
    method: str | None = None,
    **options: Unpack[AttributeKeywords],
) -> SoftCircuit:
    """Score every edge of a PyTorch `model`: the mean change in the metric when that edge is ablated.

    `clean` and `corrupted` are tensors of one shape, with a row for each example: features, pixels or token ids. For
    an encoder they may also be a tokenizer's output, with its attention mask.
    `metric(output)` gives one number for each example, from that example's row of the model's output, which for a
    Hugging Face model is its logits. Or `metric` is "kl", over the classes or a language model's last position. By
    default `method` is fisher under "kl", and eap under a function. The model is run in evaluation mode, and is left
    as it was found.
    """
    if unknown := sorted(options.keys() - AttributeKeywords.__optional_keys__):
        known = ", ".join(sorted(AttributeKeywords.__optional_keys__))
        raise EdgewiseError(f"`attribute` has no option {unknown[0]!r}. There are: {known}.")
    if not callable(metric) and metric != "kl":
        raise EdgewiseError(f"The metric is a function of the model's output, or 'kl', not {metric!r}.")
    method = ("eap" if callable(metric) else "fisher") if method is None else method
    scoring, hardware = split_options({**options, "method": method, "metric": metric}, ScoringOptions, HardwareOptions)

    from edgewise.methods.attribute import score_tensors  # it imports PyTorch

    clean, corrupted = (x if isinstance(x, Mapping) else {"input_ids": x} for x in (clean, corrupted))
    graph, scores, nodes = score_tensors(
        model, clean, corrupted, scoring, hardware.device, hardware.dtype, hardware.batch_tokens
    )
    edges = scoring.edge_numbers(graph) if scoring.edges else None
    metric_name = scoring.metric_name
    return SoftCircuit(graph, scores, helping_sign(metric_name), edges, nodes, has_direction(method, metric_name))
