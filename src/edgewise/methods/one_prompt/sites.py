"""What each site does for the answer, between a prompt and its contrast, and the circuit that the sites make.

    lost       = L(prompt) − L(prompt, with the site's output from the contrast)
    restored   = L(contrast, with the site's output from the prompt) − L(contrast)
    effect     = ½ (lost + restored)

Either half alone misleads. Little is lost with a head whose backups take over, and nothing is restored by a head that
only says where others should look. A token that has no counterpart of its own in the contrast has only `lost`.

A circuit runs alone on the prompt's embeddings, with every other site's output from the contrast. Integrated gradients
choose which sites are patched and which join the circuit, and give no figure.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from edgewise.engine.pairs import Pair
from edgewise.methods.one_prompt.runs import Parts, Patch, PromptRun, Site
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.tensors import FinalStream

FAITHFUL = 0.8
"""A circuit grows until it keeps this share of the difference between the two prompts, and overshoots by no more."""
SMALLEST_DIFFERENCE = 0.1
"""In log-odds. Of a smaller difference between the two prompts, no shares are given."""
_STEPS, _GROWTH = 4, 1.5


class Effect(NamedTuple):
    lost: float
    restored: float | None

    @property
    def mean(self) -> float:
        return self.lost if self.restored is None else (self.lost + self.restored) / 2


class Tested(NamedTuple):
    """The answer's log-odds with the first `size` sites run alone, and with them knocked out."""

    size: int
    alone: float
    knocked_out: float


class Change(NamedTuple):
    """A patch of a site, or of something that acts only through that site, such as an edge into it or a neuron."""

    site: Site
    outputs: "Mapping[Side, Tensor] | None" = None
    """On each side that can be patched, its sublayer's new output at its token. By default it is the other run's."""


@dataclass(frozen=True, eq=False)
class Side:
    """One of the two runs, as a place to patch. Sites are given at the prompt's tokens."""

    run: PromptRun
    other: PromptRun
    counterparts: list[int]
    """The other run's token for each of this one's."""
    places: dict[int, int]
    """This run's token for each of the prompt's that can be patched here."""

    @cached_property
    def donor(self) -> Parts:
        """The other run's outputs, at this one's tokens."""
        return {name: x[self.counterparts] for name, x in self.other.outputs.items()}

    def at(self, site: Site) -> Site:
        return Site(site.source, self.places[site.token])

    def takes(self, change: Change) -> bool:
        return change.site.token in self.places if change.outputs is None else self in change.outputs

    def patched(self, changes: Sequence[Change]) -> FinalStream:
        return self.run.patched([Patch(self.run.marking([self.at(x.site)]), self._donor_of(x)) for x in changes])

    def direct(self, changes: Sequence[Change]) -> FinalStream:
        """The runs in which only the logits read each change."""
        run, finals = self.run, self.run.final.repeat(len(changes), 1, 1)
        for final, change in zip(finals, changes, strict=True):
            final.copy_(run.recording.with_direct(*run.change_at(self.at(change.site), self._donor_of(change))))
        return finals

    def _donor_of(self, change: Change) -> Parts:
        if change.outputs is None:
            return self.donor
        name = self.run.sublayer_of(change.site.source).name
        return {name: change.outputs[self].expand_as(self.run.outputs[name])}


@dataclass(frozen=True, eq=False)
class Contrasted:
    pair: Pair
    prompt: Side
    contrast: Side

    @staticmethod
    def of(model: Transformer, pair: Pair, batch_tokens: int) -> "Contrasted":
        start = min(pair.start, len(pair.corrupted) - len(pair.answer))
        ours, theirs = (PromptRun(model, row, pair.answer, start, batch_tokens) for row in (pair.clean, pair.corrupted))
        places = [place - start for place in pair.counterparts[start:]]
        owners = {place: token for token, place in enumerate(places)}  # of tokens that share one, the last
        back = [owners.get(place, 0) for place in range(theirs.n_tokens)]
        return Contrasted(
            pair,
            Side(ours, theirs, places, {token: token for token in range(len(places))}),
            Side(theirs, ours, back, {token: place for place, token in owners.items()}),
        )

    @property
    def difference(self) -> float:
        return self.prompt.run.log_odds - self.contrast.run.log_odds

    @cached_property
    def gradients(self) -> Parts:
        """At the prompt's tokens, their mean along the line between the two embeddings, by the trapezoid rule."""
        side, run = self.prompt, self.prompt.run
        total = {name: (x + side.other.gradients[name][side.counterparts]) / 2 for name, x in run.gradients.items()}
        for step in range(1, _STEPS):
            for name, x in run.gradients_from(side.donor["input"].lerp(run.outputs["input"], step / _STEPS)).items():
                total[name] += x
        return {name: x / _STEPS for name, x in total.items()}

    @cached_property
    def estimates(self) -> Float[Tensor, "token source"]:
        """Of the size of each site's effect."""
        return self.prompt.run.estimates(self.prompt.donor, self.gradients).abs()

    @cached_property
    def ranked(self) -> list[Site]:
        """Every site of a head, an MLP or a mixer that can matter, the most promising first."""
        sizes = self.estimates[:, 1:]
        order = sizes.flatten().argsort(descending=True, stable=True)[: int(sizes.count_nonzero())].tolist()
        return [Site(1 + i % sizes.shape[1], i // sizes.shape[1]) for i in order]

    def effects(self, changes: Sequence[Change], *, direct: bool = False) -> tuple[list[Effect], FinalStream]:
        """With the final stream of the prompt's run under each change."""
        ours, theirs, finals = self.prompt.run, self.contrast.run, Side.direct if direct else Side.patched
        possible = [i for i, change in enumerate(changes) if self.contrast.takes(change)]
        back = theirs.log_odds_of(finals(self.contrast, [changes[i] for i in possible]))
        restored = {i: value - theirs.log_odds for i, value in zip(possible, back, strict=True)}
        without = finals(self.prompt, changes)
        return [Effect(ours.log_odds - x, restored.get(i)) for i, x in enumerate(ours.log_odds_of(without))], without

    def share_kept(self, log_odds: float) -> float | None:
        """Of the difference between the two prompts."""
        is_defined = abs(self.difference) >= SMALLEST_DIFFERENCE
        return (log_odds - self.contrast.run.log_odds) / self.difference if is_defined else None

    def grown(self, sites: Sequence[Site], size: int) -> Iterator[Tested]:
        """Circuits of the first `size` sites, and then of ever more, until one is faithful or all are in."""
        run, donor = self.prompt.run, self.prompt.donor
        while True:
            marked = run.marking(sites[:size])
            tested = Tested(size, *run.log_odds_of(run.patched([Patch(~marked, donor), Patch(marked, donor)])))
            yield tested
            kept = self.share_kept(tested.alone)
            if kept is None or abs(1 - kept) <= 1 - FAITHFUL or size == len(sites):
                return
            size = min(max(round(size * _GROWTH), size + 1), len(sites))
