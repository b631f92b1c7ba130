"""Prompts that are run with activations changed, read, or both.

Whatever is changed, a node, a neuron or a feature, becomes at the chosen tokens

    own · its value in this run + donated · its value on the source prompt + added

A place's vector is changed first, and an autoencoder there encodes the result. Its error is all that the features do
not give, so patching every feature and the error patches the place, even if the autoencoder normalises its input.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgewise.errors import EdgewiseError
from edgewise.models.decoder.attention import layer_patterns
from edgewise.models.decoder.heads import SplitAttention
from edgewise.models.decoder.hooks import Hook, Rewiring, place_depths, run_hooked
from edgewise.models.decoder.layouts import EMBEDDING
from edgewise.models.decoder.neurons import Activity, Site, editing, neurons_of, reading
from edgewise.models.decoder.packing import CachedState, KVCache, KVSegment, PackedBatch
from edgewise.models.decoder.sublayers import Activations, Sublayer
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.features import Dictionary
from edgewise.models.tensors import FinalStream, Logits, Outputs, widen
from edgewise.models.tokenizer import Tokens
from edgewise.stats.estimates import Floats

Kind = Literal["whole", "n", "f", "error"]
"""The vector at a place, an MLP's neurons, an autoencoder's features, or its error."""
Basis = tuple[str, Kind]


class Part(NamedTuple):
    """What one name stands for."""

    place: str
    kind: Kind = "whole"
    number: int | None = None
    """One neuron or feature. None is all of them."""

    @property
    def basis(self) -> Basis:
        return self.place, self.kind

    @property
    def name(self) -> str:
        unit = f".{self.kind}{'*' if self.number is None else self.number}"
        return self.place + {"whole": "", "error": ".error"}.get(self.kind, unit)


class Mix(NamedTuple):
    """Each has a number for every channel, neuron or feature."""

    own: Floats
    donated: Floats
    added: Floats

    def of(self, x: Tensor, donor: Callable[[], Tensor], at: Tensor) -> Tensor:
        own, donated, added = (torch.from_numpy(each).to(x) for each in self)
        mixed = torch.addcmul(added, x, own)
        if self.donated.any():
            mixed = mixed.addcmul_(donor().to(x), donated)
        return mixed.where(at.to(x.device), x)

    def of_neurons(self, own: Activity, donor: Activity | None, at: Tensor) -> Activity:
        """A token goes to its own experts and to the donor's, each with its factor."""
        if own.experts is None:
            return Activity(self.of(own.values, lambda: (donor or own).values, at))
        factors, at = torch.from_numpy(np.stack(self[:2])).to(own.values), at.to(own.values.device)
        values = own.values * factors[0, own.experts].where(at, 1)[..., None]
        if donor is None or donor.experts is None:
            return Activity(values, own.experts)
        donated = donor.values * (factors[1, donor.experts] * at)[..., None]
        return Activity(torch.cat([values, donated], -2), torch.cat([own.experts, donor.experts], -1))


@dataclass(frozen=True, eq=False)
class Edits:
    dictionaries: Mapping[str, Dictionary]
    mixes: Mapping[Basis, Mix] = field(default_factory=dict)
    edges: tuple[Floats, Floats] | None = None
    """Each edge's `own` and `donated`, if any edge is changed by itself."""

    @property
    def patched(self) -> list[Basis]:
        return [basis for basis, mix in self.mixes.items() if mix.donated.any()]

    def hooks(
        self, donors: Mapping[str, Tensor], at: Tensor, wanted: Mapping[Basis, list[Tensor]] = {}
    ) -> dict[str, Hook]:
        """For all but neurons. `donors` are the source's vectors by place. What is `wanted` is added to its list."""

        def hook(place: str, x: Tensor) -> Tensor:
            whole, of_features, of_error = (self.mixes.get((place, kind)) for kind in ("whole", "f", "error"))
            values: dict[Basis, Tensor] = {}
            if whole:
                x = whole.of(x, lambda: donors[place], at)
            if of_features or of_error or (place, "f") in wanted or (place, "error") in wanted:
                coder = self.dictionaries[place]
                features = values[place, "f"] = coder.encode(x)
            if of_features or of_error or (place, "error") in wanted:
                rebuilt = coder.decode(features, x)
                error, change = x - rebuilt, torch.zeros_like(x)
                if of_features:
                    values[place, "f"] = of_features.of(features, lambda: coder.encode(donors[place]), at)
                    change += coder.decode(values[place, "f"], x) - rebuilt
                values[place, "error"] = error
                if of_error:
                    theirs = partial(_error_beside, coder, donors.get(place, x), x)
                    values[place, "error"] = of_error.of(error, theirs, at)
                    change += values[place, "error"] - error
                x = x + change
            values[place, "whole"] = x
            for basis in values.keys() & wanted.keys():
                wanted[basis].append(values[basis])
            return x

        return {place: partial(hook, place) for place, kind in (*self.mixes, *wanted) if kind != "n"}


def _error_beside(coder: Dictionary, donor: Tensor, x: Tensor) -> Tensor:
    """What the donor's features lack of it, when they are decoded in place of those of `x`."""
    return donor - coder.decode(coder.encode(donor), x)


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    at: tuple[bool, ...]
    """For each token, whether it is changed."""
    onset: int | None
    """The position from which generated tokens are changed too, if any are."""
    source: Tokens = ()
    places: tuple[int, ...] = ()
    """For each token, its counterpart's position in the source."""

    @property
    def goes_on(self) -> bool:
        return self.onset is not None

    def followed_by(self, token: int) -> "Prompt":
        """The source goes on with the same token."""
        is_changed = self.onset is not None and self.onset <= len(self.tokens)
        longer = replace(self, tokens=(*self.tokens, token), at=(*self.at, is_changed))
        if not self.source:
            return longer
        return replace(longer, source=(*self.source, token), places=(*self.places, len(self.source)))


class EditedRun:
    """Some prompts in one batch, of which the last `n_scored` tokens are scored, or else all.

    After a `cache` of the rest of them, only their last tokens are run. They then have no source.
    """

    def __init__(
        self,
        model: Transformer,
        edits: Edits,
        prompts: Sequence[Prompt],
        n_scored: int | None = None,
        cache: KVCache = (),
    ) -> None:
        self._model, self._edits, self._prompts = model, edits, prompts
        starts = [len(prompt.tokens) - 1 if cache else 0 for prompt in prompts]
        rows = [prompt.tokens[start:] for prompt, start in zip(prompts, starts, strict=True)]
        self.n_scored = [min(n_scored or len(row), len(row)) for row in rows]
        self.packed = PackedBatch(rows, starts, cache, self.n_scored, model.device)
        at = [is_changed for prompt, start in zip(prompts, starts, strict=True) for is_changed in prompt.at[start:]]
        self._at = torch.tensor(at, device=model.device)[:, None]

    def logits(self, on_sublayer: Callable[[Sublayer, Activations], object] = lambda *_: None) -> Logits:
        logits = self._model.logits(self.run(on_sublayer=on_sublayer)[0])
        if not logits.sum().isfinite():
            raise EdgewiseError("The model's logits are NaN or infinite. Check its weights, or use float32.")
        return logits

    def read(self, parts: Collection[Part]) -> dict[Part, Tensor]:
        """Their values, with a row for each token. No later layer than the last of them is run."""
        model, seen, depths = self._model, {part.basis: list[Tensor]() for part in parts}, place_depths(self._model)
        _, neurons = self.run(max(depths[part.place] for part in parts), wanted=seen)

        def value_of(part: Part) -> Tensor:
            if part.kind != "n":
                return seen[part.basis][0] if part.number is None else seen[part.basis][0][:, part.number].clone()
            if part.number is None:
                return torch.cat([_sizes(neurons[site], site) for site in _sites(model, [part.basis])], -1)
            site, number = neurons_of(model).locate(part.name)
            return widen(neurons[site].of(number)).clone()

        return {part: value_of(part) for part in parts}

    def attention(self, heads: Collection[str]) -> dict[str, Tensor]:
        """Each head's pattern as [query, key], on the CPU."""
        patterns, positions, depths = dict[str, Tensor](), self.packed.positions, place_depths(self._model)

        def note(sublayer: Sublayer, own: Activations) -> None:
            if isinstance(sublayer, SplitAttention) and own.qkv is not None and set(heads) & set(sublayer.nodes):
                queries, per_head = torch.arange(len(positions)), bool(self._edits.edges)
                of_layer = layer_patterns(sublayer, own.qkv, self.packed, queries, positions, per_head)
                patterns.update(zip(sublayer.nodes, of_layer.unbind(1), strict=True))

        self.run(max(depths[head] for head in heads), note)
        return patterns

    @torch.no_grad()
    def run(
        self,
        stop: int | None = None,
        on_sublayer: Callable[[Sublayer, Activations], object] = lambda *_: None,
        wanted: Mapping[Basis, list[Tensor]] = {},
    ) -> tuple[FinalStream, dict[Site, Activity]]:
        """Through the first `stop` sublayers, or all. Gives the `wanted` neurons, and adds the rest to their lists."""
        model, packed, edits, at = self._model, self.packed, self._edits, self._at
        donors, donated_neurons, outputs = self._source(stop)
        of_neurons = {
            site: partial(_mix_at(model, edits, site).of_neurons, donor=donated_neurons.get(site), at=at)
            for site in _sites(model, edits.mixes)
        }
        with editing(model, packed, of_neurons), reading(model, packed, _sites(model, wanted)) as activities:
            final = run_hooked(
                model,
                packed,
                model.embed(packed.tokens, packed),
                edits.hooks(donors, at, wanted),
                rewiring=edits.edges and Rewiring(*edits.edges, outputs if edits.edges[1].any() else None, at),
                unmatched=self._unmatched(outputs) if outputs else {},
                stop=stop,
                on_sublayer=on_sublayer,
            )
        return final, activities

    def _source(self, stop: int | None) -> tuple[dict[str, Tensor], dict[Site, Activity], Outputs | None]:
        """At each token's counterpart: the patched places' vectors, the patched neurons, and if needed all outputs."""
        model, prompts, edges, depths = self._model, self._prompts, self._edits.edges, place_depths(self._model)
        patched = [basis for basis in self._edits.patched if stop is None or depths[basis[0]] <= stop]
        is_resized = any(len(prompt.source) != len(prompt.tokens) for prompt in prompts)
        needs_outputs = (edges and edges[1].any()) or (is_resized and ("input", "whole") in patched)
        if not (patched or needs_outputs):
            return {}, {}, None
        sources, vectors = [prompt.source for prompt in prompts], dict[str, Tensor]()
        n_scored = [len(each.source) - min(each.places[-n:]) for each, n in zip(prompts, self.n_scored, strict=True)]
        packed = PackedBatch(sources, [0] * len(sources), (), n_scored, model.device)
        firsts = accumulate(map(len, sources[:-1]), initial=0)
        places = [first + place for prompt, first in zip(prompts, firsts, strict=True) for place in prompt.places]
        embedding, outputs = model.embed(packed.tokens, packed), None

        def lined_up(x: Tensor) -> Tensor:
            return x[places] if is_resized else x

        def note(place: str, x: Tensor) -> Tensor:
            vectors[place] = lined_up(x)
            return x

        with reading(model, packed, _sites(model, patched)) as activities:
            hooks = {place: partial(note, place) for place, kind in patched if kind != "n"}
            run_hooked(model, packed, embedding, hooks, stop=max((depths[place] for place, _ in patched), default=0))
        if needs_outputs and is_resized:
            outputs = model.run_lined_up(embedding, packed, lined_up, self.packed)[0]
        elif needs_outputs:
            outputs = model.run(embedding, packed)[0]
        return vectors, {site: own.at_tokens(lined_up) for site, own in activities.items()}, outputs

    def _unmatched(self, outputs: Outputs) -> dict[str, Tensor]:
        """What a source of another length adds beyond its counterparts, as far as the edges from `input` carry it."""
        model, of_input, added = self._model, self._edits.mixes.get(("input", "whole")), {}
        for sublayer in (each for each in model.sublayers if each.name in outputs.unmatched):
            edges = model.unmatched_edges(sublayer)
            amounts = np.full(len(edges), of_input.donated[0] if of_input else 0.0)
            if self._edits.edges:
                amounts = amounts * self._edits.edges[0][edges] + self._edits.edges[1][edges]
            share = sublayer.share_of(outputs.unmatched[sublayer.name], torch.from_numpy(amounts))
            added[sublayer.name] = share * self._at.to(share).view(-1, *[1] * (share.ndim - 1))
        return added


def _sites(model: Transformer, bases: Collection[Basis]) -> list[Site]:
    mlps = {place for place, kind in bases if kind == "n"}
    return [site for site in neurons_of(model).sites if site.mlp in mlps] if mlps else []


def _mix_at(model: Transformer, edits: Edits, site: Site) -> Mix:
    first = site.span.start - neurons_of(model).names.spans[site.mlp].start
    return Mix(*(each[first : first + site.size] for each in edits.mixes[site.mlp, "n"]))


def _sizes(activity: Activity, site: Site) -> Tensor:
    """As [token, neuron]. For an expert it is the length of its output, which is 0 at a token that goes elsewhere."""
    if activity.experts is None:
        return widen(activity.values)
    return torch.stack([widen(activity.of(number)).norm(dim=-1) for number in range(site.size)], -1)


@torch.no_grad()
def generate_edited(model: Transformer, edits: Edits, prompt: Prompt, limit: int, ends: Collection[int]) -> Tokens:
    """Greedily, over a cache.

    The whole row runs again for each token if an edge is changed, since a cache has no room for each head's own k and
    v, or if generated tokens are patched.
    """
    length, room = len(prompt.tokens), model.context - max(len(prompt.source) - len(prompt.tokens), 0)
    is_cached, cache = not (edits.edges or (prompt.goes_on and edits.patched)), KVCache()
    while len(prompt.tokens) - length < limit and len(prompt.tokens) <= room:
        run = EditedRun(model, Edits({}) if cache and not prompt.goes_on else edits, [prompt], 1, cache)
        states: dict[int, CachedState] = {EMBEDDING: (run.packed.to_rows(run.packed.tokens[None, :, None])[0],)}
        token = int(run.logits(partial(_note_state, states))[0].argmax())
        if is_cached:
            segment = KVSegment(run.packed.grid_positions, states)
            cache = (cache[0].followed_by(segment) if cache else segment,)
        prompt = prompt.followed_by(token)
        if token in ends:
            break
    return prompt.tokens[length:]


def _note_state(states: dict[int, CachedState], sublayer: Sublayer, activations: Activations) -> None:
    states[sublayer.number] = activations.state
