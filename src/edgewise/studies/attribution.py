"""`attribute`: edge scores from tensors, with no task, files or tokenizer."""

from collections.abc import Mapping

from edgewise.circuits.soft import SoftCircuit, has_direction, helping_sign
from edgewise.options.commands import AttributeOptions
from edgewise.options.fields import command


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

    from edgewise.methods.attribute import score_tensors  # it imports PyTorch

    clean, corrupted = (x if isinstance(x, Mapping) else {"input_ids": x} for x in (options.clean, options.corrupted))
    graph, scores, nodes = score_tensors(
        options.model, clean, corrupted, scoring, hardware.device, hardware.dtype, hardware.batch_tokens
    )
    edges = scoring.edge_numbers(graph) if scoring.edges else None
    metric_name = scoring.metric_name
    return SoftCircuit(graph, scores, helping_sign(metric_name), edges, nodes, has_direction(method, metric_name))
