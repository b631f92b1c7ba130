"""Choosing the graph of a network that is not a causal language model, and proving it on a few random inputs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from edgewise.errors import EdgewiseError
from edgewise.models.copies import working_copy
from edgewise.models.discovery import refusing
from edgewise.models.networks.channels import ChannelNetwork
from edgewise.models.networks.encoder import Encoder
from edgewise.models.networks.encoder_tracing import trace_encoder
from edgewise.models.networks.network import Inputs, Network, Patch

TOLERANCE = 1e-3
"""Of the difference between two inputs' results. Rounding in float32 gives about 1e-5, and a missed path about 1."""


@torch.no_grad()
def build_network(
    module: Any, probes: Inputs, device: torch.device | None, dtype: torch.dtype, layer_nodes: int | None
) -> tuple[Network, dict[str, float]]:
    """The network, and the error of each check. `probes` are four inputs. `module` itself is never changed."""
    if next(module.parameters(), None) is None:
        raise EdgewiseError(f"The {type(module).__name__} has no weights, and so no edges.")
    with refusing(f"The {type(module).__name__} cannot be run on inputs of the shape {list(probes.values.shape[1:])}"):
        copied = working_copy(module, "eager", device, dtype).to(dtype)
        probes = placed(probes, next(copied.parameters()))
        traced = trace_encoder(copied, probes[:2])
        if traced and layer_nodes:
            raise EdgewiseError("`layer_nodes` joins the channels of an MLP or a CNN. A transformer's nodes are heads.")
        if not traced and not probes.values.is_floating_point():
            raise EdgewiseError(
                f"In the {type(module).__name__}, no list of blocks was found in which attention adds a linear layer's "
                "output to a residual stream."
            )
        network = Encoder(copied, probes[:2], *traced) if traced else ChannelNetwork(copied, probes[:2], layer_nodes)
        checks = dict(_checks(network, probes[:2], probes[2:]))
    for claim, error in checks.items():
        if not error <= TOLERANCE:
            raise EdgewiseError(
                f"The {type(module).__name__} fails a check, by {error:.2g} where rounding explains {TOLERANCE:g}, so "
                f"its scores would be wrong. This is not so: {claim[0].lower()}{claim[1:]}."
            )
    return network, checks


def placed(inputs: Inputs, like: Tensor) -> Inputs:
    """On the device of `like`, and where they are not whole numbers, in its dtype."""

    def moved(x: Tensor) -> Tensor:
        return x.detach().to(like.device, like.dtype if x.is_floating_point() else None, copy=True)

    keywords = {name: moved(x) for name, x in inputs.keywords.items()}
    return Inputs(moved(inputs.values), keywords, None if inputs.scored is None else moved(inputs.scored))


def _checks(network: Network, clean: Inputs, corrupted: Inputs) -> Iterator[tuple[str, float]]:
    own, other = (network.own_logits(each[[0, 1]]) for each in (clean, corrupted))
    yield (
        "An example gives the same output alone as beside another",
        _error(network.own_logits(clean[[0]]), own[:1], other[:1]),
    )
    ablated, from_embedding = network.run(network.embed(corrupted), clean)
    yield "The input reaches the output only through the node `input`", _error(from_embedding, other, own)

    with torch.enable_grad():
        run = network.record(network.embed(clean).detach().requires_grad_(), clean)
    intact = run.outputs()
    n_tokens = len(clean.values) if clean.values.is_floating_point() else clean.values.numel()
    network.values_per_token = sum(x.numel() for x in (*run.taps.values(), *intact.parts.values())) / n_tokens
    yield "With an input for each destination, the output is the network's own", _error(run.logits, own, other)

    patched = network.record(network.embed(clean), clean, Patch(network.zeros(network.graph.n_edges), ablated))
    yield "Patching every edge gives the corrupted output", _error(patched.logits, other, own)
    if isinstance(network, Encoder):  # in a graph of channels, the tracer has seen every path
        outputs = patched.outputs().parts
        errors = {name: _error(outputs[name], ablated.parts[name], intact.parts[name]) for name in list(outputs)[1:]}
        worst = max(errors, key=errors.__getitem__)
        yield f"It also gives each node's corrupted output (worst: {worst})", errors[worst]


def _error(value: Tensor, right: Tensor, other: Tensor) -> float:
    """Against the distance to `other`, unless that is so small that rounding would pass for an error."""
    scale = torch.maximum((right - other).norm(), 0.01 * right.norm()).clamp(min=1e-30)
    return float((value.detach() - right).norm() / scale)
