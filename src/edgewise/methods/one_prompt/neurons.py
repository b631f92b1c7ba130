"""The neurons, or experts, that are worth patching on one prompt, each at one token."""

import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.methods.one_prompt.runs import Site
from edgewise.methods.one_prompt.sites import Change, Contrasted, Side
from edgewise.models.decoder import neurons
from edgewise.models.decoder.neurons import Activity, editing, neurons_of, output_with, reading


def promising_neurons(both: Contrasted, most: int) -> tuple[list[str], list[Change]]:
    """Their names and their patches, by the size of their integrated gradients."""
    run, sides = both.prompt.run, (both.prompt, both.contrast)
    found = neurons_of(run.model)
    donors = {side: {group: _donated(side, group) for group in found.sites} for side in sides}
    sizes = torch.cat([_estimates(both, group, donors[both.prompt][group]).abs().cpu() for group in found.sites], 1)
    top = sizes.flatten().topk(min(most, int(sizes.count_nonzero()))).indices.tolist()
    names, changes = list[str](), list[Change]()
    for token, number in (divmod(top[i], sizes.shape[1]) for i in run.affordable([x // sizes.shape[1] for x in top])):
        names.append(found.names.name(number))
        group, place = found.locate(names[-1])
        outputs = {
            side: output_with(side.run.recording, group, donors[side][group], place)[side.places[token]].clone()
            for side in sides
            if token in side.places
        }
        changes.append(Change(Site(run.model.graph.sources.index(group.mlp), token), outputs))
    return names, changes


def _donated(side: Side, group: neurons.Site) -> Activity:
    """The other run's values, at this one's tokens."""
    with reading(side.run.model, side.other.recording.packed, [group]) as seen:
        side.other.recording.write_again(side.run.model.sublayer_of[group.mlp])
    return seen[group].at_tokens(lambda x: x[side.counterparts])


@torch.enable_grad()
def _estimates(both: Contrasted, group: neurons.Site, donor: Activity) -> Float[Tensor, "token neuron"]:
    run, tapped = both.prompt.run, list[Activity]()

    def tap(own: Activity) -> Activity:
        tapped.append(Activity(own.values.detach().requires_grad_(), own.experts))
        return tapped[0]

    with editing(run.model, run.recording.packed, {group: tap}):
        write = run.recording.write_again(run.model.sublayer_of[group.mlp])
    (gradient,) = torch.autograd.grad(write, tapped[0].values, both.gradients[group.mlp].to(write))
    return (donor - tapped[0]).products(gradient, group.size)
