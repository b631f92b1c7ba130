"""The edges between some sites, each patched exactly.

To patch an edge, its target alone reads the other run's output of its source. A head takes that into its query, key
and value at once. The target's new output, at its own token, then goes on through the whole model.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from edgewise.engine.batches import chunks
from edgewise.methods.one_prompt.runs import Site
from edgewise.methods.one_prompt.sites import Change, Contrasted, Effect, Side
from edgewise.models.decoder.heads import SplitAttention
from edgewise.models.decoder.sublayers import Sublayer
from edgewise.models.decoder.transformer import LONG_ROW


class Link(NamedTuple):
    source: Site
    target: Site


def strongest_links(
    both: Contrasted, sources: Sequence[Site], targets: Sequence[Site], most: int
) -> dict[Link, Effect]:
    """The likeliest edge into each target and out of each source, and then the likeliest of the rest."""
    run = both.prompt.run
    links = [Link(a, b) for b in targets for a in sources if _can_read(both.prompt, b, a)]
    outputs = {side: _new_outputs(side, links) for side in (both.prompt, both.contrast)}

    def estimate(link: Link) -> float:
        lost, restored = (_estimate(side, link, own) for side, own in outputs.items())
        return abs(restored - lost)

    links.sort(key=estimate, reverse=True)
    best = {*{x.source: x for x in reversed(links)}.values(), *{x.target: x for x in reversed(links)}.values()}
    links = sorted(links, key=lambda link: link not in best)[:most]
    links = [links[i] for i in run.affordable([link.target.token for link in links])]
    changes = [Change(link.target, {side: own[link] for side, own in outputs.items() if link in own}) for link in links]
    return dict(zip(links, both.effects(changes)[0], strict=True))


def _can_read(side: Side, target: Site, source: Site) -> bool:
    reader = side.run.sublayer_of(target.source)
    is_earlier = source.source < side.run.model.sources_of[reader.n_read].start
    return is_earlier and (source.token == target.token or (reader.layout is not None and source.token < target.token))


def _new_outputs(side: Side, links: Sequence[Link]) -> dict[Link, Tensor]:
    """For each edge, what its target's sublayer gives at the target's token when the edge is patched."""
    into = defaultdict[Sublayer, list[Link]](list)
    for link in (link for link in links if all(end.token in side.places for end in link)):
        into[side.run.sublayer_of(link.target.source)].append(link)
    found: dict[Link, Tensor] = {}
    for sublayer, own in into.items():
        for source, output in _rerun(side, sublayer, list(dict.fromkeys(link.source for link in own))):
            found |= {link: output[side.places[link.target.token]].clone() for link in own if link.source == source}
    return found


def _rerun(side: Side, sublayer: Sublayer, sources: Sequence[Site]) -> Iterator[tuple[Site, Tensor]]:
    """The sublayer's output when it reads each source patched."""
    run, own = side.run, side.run.recording.activations[sublayer.number]
    cost = len(run.row) * (1 + len(run.row) / LONG_ROW)
    for some in chunks(sources, lambda _: cost, 4 * run.batch_tokens):
        changes = torch.stack(
            [run.change_in_stream(side.at(x), side.donor, sublayer.n_read).to(own.read.device) for x in some]
        )
        beside = None if own.beside is None else torch.stack([_beside(side, sublayer, own.beside, x) for x in some])
        activations = sublayer((own.read + changes).to(own.read.dtype), run.recording.packed, beside)
        yield from zip(some, sublayer.output(activations), strict=True)


def _beside(side: Side, sublayer: Sublayer, own: Tensor, source: Site) -> Tensor:
    """What the sublayer takes beside the stream: an earlier layer's stream for its keys, or an embedding of its own."""
    run, site = side.run, side.at(source)
    if isinstance(sublayer, SplitAttention) and sublayer.keys_from:
        depth = sublayer.keys_from.n_read
        is_earlier = source.source < run.model.sources_of[depth].start
        return own + run.change_in_stream(site, side.donor, depth).to(own) if is_earlier else own
    patched = own.clone()
    if source.source == 0:
        patched[site.token] = side.donor["input"][site.token, sublayer.columns].to(own)
    return patched


def _estimate(side: Side, link: Link, outputs: dict[Link, Tensor]) -> float:
    """To first order, what the target's new output adds to L."""
    if link not in outputs:
        return 0.0
    run, token = side.run, side.places[link.target.token]
    sublayer = run.sublayer_of(link.target.source)
    products = (outputs[link] - run.outputs[sublayer.name][token]) * run.gradients[sublayer.name][token]
    node = run.model.sources_of[sublayer.number].index(link.target.source)
    return float(products.view(len(sublayer.nodes), -1)[node].sum())
