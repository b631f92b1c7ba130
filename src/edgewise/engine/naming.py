"""From the names and numbers that a user gives, to the edits that engine/edits.py runs."""

import math
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from numbers import Real
from typing import Any, cast

import numpy as np
import torch

from edgewise.circuits.files import listed_names, read_circuit
from edgewise.circuits.hard import Mask, Selection
from edgewise.engine.edits import Basis, Edits, Kind, Mix, Part
from edgewise.errors import EdgewiseError
from edgewise.models.decoder.attention import head_names
from edgewise.models.decoder.hooks import stream_depths
from edgewise.models.decoder.neurons import every_neuron, neurons_of
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.features import Dictionary, dictionary_at
from edgewise.options.fields import checked_value
from edgewise.options.interventions import InterventionOptions
from edgewise.stats.estimates import Floats
from edgewise.text import listed

_WITHIN_A_PLACE = re.compile(r"(.+)\.(?:([nf])([0-9]{1,18}|\*)|error)")


@dataclass(frozen=True, eq=False)
class Names:
    """The names of one model, with the autoencoders that are in it."""

    model: Transformer
    dictionaries: Mapping[str, Dictionary]

    def parts(self, given: object, argument: str) -> dict[str, Part]:
        """What is to be read. A pattern gives each part under its own name, and any other name stays as written."""
        parts: dict[str, Part] = {}
        for name in texts_in(given, argument):
            found = self._outside_graph(name) or self._nodes(Selection.named(self.model.graph, [name]))
            if not found:
                raise EdgewiseError(f"{name!r} has no output of its own to read. Name a node, such as 'm0'.")
            parts |= {part.name: part for part in found} if _is_pattern(name) else {name: found[0]}
        return parts

    def edits(self, options: InterventionOptions) -> Edits:
        """Where several names cover one thing, their factors multiply."""
        graph, mixes = self.model.graph, dict[Basis, Mix]()
        factors, replaced, has_edges = np.ones(1), np.zeros(1, bool), False

        def mix_of(part: Part) -> tuple[Mix, Any]:
            if part.basis not in mixes:
                size = self.size(part.basis)
                mixes[part.basis] = Mix(np.ones(size), np.zeros(size), np.zeros(size))
            return mixes[part.basis], slice(None) if part.number is None else part.number

        parts, edges = self._changed(options.patch)
        for mix, index in map(mix_of, parts):
            mix.own[index], mix.donated[index] = 0, 1
        if edges is not None:
            replaced, has_edges = edges, True
        if options.keep is not None:
            replaced, has_edges = replaced | ~self._kept(options.keep), True
        for given, factor in (options.ablate, 0.0), *_factors(options.scale):
            parts, edges = self._changed(given)
            for mix, index in map(mix_of, parts):
                mix.own[index] *= factor
                mix.donated[index] *= factor
            if edges is not None:
                factors, has_edges = factors * np.where(edges, factor, 1), True
        for name, value in _mapping(options.add, "`add` maps names to vectors, as in {'resid3': vector}").items():
            for part in self.parts([name], "Each key of `add`").values():
                mix, index = mix_of(part)
                mix.added[index] += self._addition(part, value)
        if not has_edges:
            return Edits(self.dictionaries, mixes)
        of_nodes = (mixes.get((node, "whole")) for node in graph.sources)
        scaled = np.array([mix.own[0] + mix.donated[0] if mix else 1.0 for mix in of_nodes])[graph.edge_sources]
        donated = factors * scaled * (replaced & (options.source is not None))
        return Edits(self.dictionaries, mixes, (factors * ~replaced, donated))

    def size(self, basis: Basis) -> int:
        model, (place, kind) = self.model, basis
        if kind == "n":
            return neurons_of(model).names.sizes[place]
        if kind == "f":
            return self.dictionaries[place].size
        own = [each.columns.stop for each in model.sublayers if each.columns] if place == "input" else []
        return max([model.d_model, *own])

    def _changed(self, given: object) -> tuple[list[Part], Mask | None]:
        """The parts that a circuit or some names stand for, and any edges."""
        if given is None:
            return [], None
        chosen, parts = self._split(given)
        if chosen.nodes[-1]:
            chosen.outputs()  # which refuses `logits` alone
        return list(dict.fromkeys([*parts, *self._nodes(chosen)])), chosen.edges if chosen.edges.any() else None

    def _kept(self, given: object) -> Mask:
        chosen, parts = self._split(given)
        if parts:
            raise EdgewiseError(f"`keep` takes edges and nodes, and {parts[0].name} is neither. Use `patch` on others.")
        return chosen.circuit()

    def _split(self, given: object) -> tuple[Selection, list[Part]]:
        """What is in the graph, and what is not."""
        if (names := listed_names(given)) is None:
            return read_circuit(self.model.graph, given), []
        found = list(map(self._outside_graph, names))
        in_graph = [name for name, parts in zip(names, found, strict=True) if not parts]
        return Selection.named(self.model.graph, in_graph), [part for parts in found for part in parts]

    def _nodes(self, chosen: Selection) -> list[Part]:
        return [Part(self.model.graph.sources[node]) for node in np.flatnonzero(chosen.nodes[:-1])]

    def _outside_graph(self, name: object) -> list[Part]:
        """There are none for what may be a node or an edge."""
        if not isinstance(name, str) or "->" in name:
            return []
        if found := _WITHIN_A_PLACE.fullmatch(name):
            number = None if found[3] in (None, "*") else int(found[3])
            return self._within(name, found[1], cast("Kind", found[2] or "error"), number)
        if name.startswith("resid"):
            if not (streams := _matching(name, stream_depths(self.model))):
                raise EdgewiseError(
                    f"{name[:80]!r} is not a place on this model's stream, which runs from 'resid0' to "
                    f"'resid{self.model.graph.n_layers}'. 'resid0.mid' is what m0 reads, if that comes after attention."
                )
            return [Part(place) for place in streams if ".mid" not in place or ".mid" in name]
        return [Part(name)] if name in self._split_layers else []

    def _within(self, name: str, pattern: str, kind: Kind, number: int | None) -> list[Part]:
        places = _matching(pattern, neurons_of(self.model).names.sizes if kind == "n" else self.dictionaries)
        if kind == "n":
            known = neurons_of(self.model).names if places == [pattern] else every_neuron(self.model)
            known.numbers([f"{mlp}.n{number or 0}" for mlp in places] or [name])
        elif not places:
            others = f" There are autoencoders at {listed(list(self.dictionaries))}." if self.dictionaries else ""
            raise EdgewiseError(f"{name[:80]!r} needs an autoencoder there, which `with_features` puts in.{others}")
        elif (number or 0) >= (size := min(self.dictionaries[place].size for place in places)):
            raise EdgewiseError(f"{name!r} is not a feature. They run from {pattern}.f0 to {pattern}.f{size - 1}.")
        return [Part(place, kind, number) for place in places]

    @cached_property
    def _split_layers(self) -> set[str]:
        return {each.name for each in self.model.sublayers if each.name not in each.nodes}

    def _addition(self, part: Part, given: Any) -> Floats:
        if part.kind == "n" and _has_expert(self.model, part):
            raise EdgewiseError(f"An expert has no one value to add to, as {part.name} asks. Add to {part.place!r}.")
        shape = () if part.number is not None else (self.size(part.basis),)
        try:
            value = np.asarray(given.detach().cpu().double() if isinstance(given, torch.Tensor) else given, np.float64)
        except (TypeError, ValueError):
            value = np.array(np.nan)
        if value.shape != shape or not np.isfinite(value).all():
            wanted = f"a vector of {shape[0]:,} finite numbers" if shape else "a finite number"
            found = f"of shape {list(value.shape)}" if value.ndim and value.shape != shape else reprlib.repr(given)
            raise EdgewiseError(f"What is added to {part.name} must be {wanted}, and is {found}.")
        return value

    def heads(self, given: object) -> dict[str, str]:
        """Their own names, by those that the result has. A pattern or a layer leaves out what is no head."""
        known, heads = set(head_names(self.model)), dict[str, str]()
        for name in texts_in(given, "`heads`"):
            pattern = f"{name}.*" if name in self._split_layers else name
            found = {key: part.name for key, part in self.parts([pattern], "`heads`").items() if part.name in known}
            if not found:
                raise EdgewiseError(
                    f"{name!r} is no attention head. `inspect` says which layers of this model are split into heads."
                )
            heads |= found
        return heads

    def dictionaries_of(self, autoencoders: object, centred: object) -> dict[str, Dictionary]:
        rule = "`autoencoders` maps places to objects with `encode` and `decode`, as in {'resid6': sae}"
        if not (given := _mapping(autoencoders, rule)):
            raise EdgewiseError(f"{rule}, and is {autoencoders!r}.")
        is_centred, dictionaries = checked_value("centred", centred, bool | None), {}
        for name, coder in given.items():
            part = self.parts([name], "A place").get(name)
            if part is None or part.kind != "whole":
                raise EdgewiseError(f"An autoencoder goes at one node or on the stream, as at 'm0', not at {name!r}.")
            trial = torch.randn(3, self.size(part.basis), generator=torch.Generator().manual_seed(0))
            dictionaries[part.place] = dictionary_at(part.place, coder, trial.to(self.model.zeros()), is_centred)
        return dictionaries


def _is_pattern(name: str) -> bool:
    """`m3.n*` is none, since it stands for one tensor."""
    found = _WITHIN_A_PLACE.fullmatch(name)
    return bool(set(found[1] if found else name) & set("*?["))


def _matching(pattern: str, places: Mapping[str, object]) -> list[str]:
    return [pattern] if pattern in places else [place for place in places if fnmatchcase(place, pattern)]


def _has_expert(model: Transformer, part: Part) -> bool:
    neurons = neurons_of(model)
    return neurons.locate(f"{part.place}.n{part.number or 0}")[0].has_experts


def texts_in(given: object, argument: str) -> list[str]:
    texts = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not texts or not all(isinstance(text, str) for text in texts):
        raise EdgewiseError(f"{argument} is a string or a list of strings, not {reprlib.repr(given)}.")
    return cast("list[str]", texts)


def _mapping(given: object, rule: str) -> Mapping[Any, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise EdgewiseError(f"{rule}, and is not a {type(given).__name__}.")
    return given or {}


def _factors(scale: object) -> Iterator[tuple[list[object], float]]:
    for name, factor in _mapping(scale, "`scale` maps names to factors, as in {'m3': 0.5}").items():
        if not isinstance(factor, Real) or not math.isfinite(factor):
            raise EdgewiseError(f"The factor of {name!r} must be a finite number, not {factor!r}.")
        yield [name], float(factor)
