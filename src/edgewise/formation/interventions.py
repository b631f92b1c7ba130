"""The post's follow-ups on a trained Dyck model: ablating the depth direction, and zeroing the positions.

To ablate the unit direction u from the stream x that layer 1 reads is to take away ((x − mean) · u) u. Each control
is a random unit r ⊥ u. One kind takes away ((x − mean) · r) r, which is far less where u is the direction of most
variance. The other takes away ((x − mean) · u) r, a change of the same size. The post's "of equal norm" may be either.
"""

import torch
from torch import Tensor

from edgewise.formation.diagnostics import first_component, probe
from edgewise.formation.held_out import Edit, HeldOut, Observed
from edgewise.formation.languages import Brackets
from edgewise.models.attention_only import AttentionOnly
from edgewise.stats.plain import Json

CONTROLS = 19
"""An effect beyond them all has p = 0.05."""


@torch.no_grad()
def follow_ups(model: AttentionOnly, held_out: HeldOut, observed: Observed) -> Json:
    assert isinstance(held_out.sample, Brackets)
    stream, few = observed.streams[:, 1], held_out.fewer(held_out.language)
    directions = {
        "component": first_component(stream),
        "probe": probe(stream, torch.as_tensor(held_out.sample.depth))[1],
    }
    mean, generator = stream.mean((0, 1)), torch.Generator().manual_seed(0)

    assert isinstance(few.sample, Brackets)
    far = torch.as_tensor(few.sample.distance > 1)  # a bracket that has just opened needs no matching

    def outcome(edit: Edit) -> Json:
        seen = few.observe(model, edit)
        matching = {name: score[-1].tolist() for name, score in seen.scores.items() if "match" in name}
        accuracy = few.closes_rightly(seen.logits)[far].double().mean()
        return {"gap": few.gap(seen.logits), "accuracy": float(accuracy), **matching}

    def without(measured: Tensor, removed: Tensor) -> Json:
        return outcome(lambda layer, x: take_away(x, mean, measured.to(x), removed.to(x)) if layer == 1 else x)

    ablations = {}
    for name, u in directions.items():
        controls = orthogonal_to(u, generator)
        ablations[name] = {
            "ablated": without(u, u),
            "random": [without(r, r) for r in controls],
            "same_size": [without(u, r) for r in controls],
        }
    return {
        "intact": outcome(lambda layer, x: x),
        "depth_directions": ablations,
        "no_positions": outcome(lambda layer, x: x - model.positions.weight if layer == 0 else x),
    }


def take_away(stream: Tensor, mean: Tensor, measured: Tensor, removed: Tensor) -> Tensor:
    return stream - ((stream - mean) @ measured)[..., None] * removed


def orthogonal_to(direction: Tensor, generator: torch.Generator) -> Tensor:
    drawn = torch.randn(CONTROLS, len(direction), generator=generator, dtype=direction.dtype)
    drawn -= (drawn @ direction)[:, None] * direction
    return drawn / drawn.norm(dim=1, keepdim=True)
