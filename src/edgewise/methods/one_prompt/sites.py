"""What each site does for the answer, between a prompt and its contrast, and the circuit that the sites make.

    lost       = L(prompt) − L(prompt, with the site's output from the contrast)
    restored   = L(contrast, with the site's output from the prompt) − L(contrast)
    effect     = ½ (lost + restored)

Either half alone misleads. Little is lost with a head whose backups take over, and nothing is restored by a head that
only says where others should look. A token that has no counterpart of its own in the contrast has only `lost`.

A circuit runs alone on the prompt's embeddings, with every other site's output from the contrast. Integrated gradients
choose which sites are patched and which join the circuit, and give no figure.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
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


@dataclass(frozen=True, eq=False)
class Side:
    """One of the two runs, as a place to patch. Sites are given at the prompt's tokens."""

    run: PromptRun
    donor: Parts
    """The other run's outputs, at this one's tokens."""
    places: dict[int, int]
    """This run's token for each of the prompt's that can be patched here."""

    def has(self, *sites: Site) -> bool:
        return all(site.token in self.places for site in sites)

    def at(self, site: Site) -> Site:
        return Site(site.source, self.places[site.token])

    def patch(self, site: Site, donor: Parts | None = None) -> Patch:
        return Patch(self.run.marking([self.at(site)]), donor or self.donor)

    def direct(self, site: Site) -> FinalStream:
        """The run in which only the output reads the patched site."""
        run = self.run
        change = run.change_in_stream(self.at(site), self.donor, len(run.model.sublayers))
        return run.final + run.recording.packed.at_scored(change).to(run.final)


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
            Side(ours, {name: x[places] for name, x in theirs.outputs.items()}, dict(enumerate(range(len(places))))),
            Side(theirs, {name: x[back] for name, x in ours.outputs.items()}, {t: p for p, t in owners.items()}),
        )

    @property
    def difference(self) -> float:
        return self.prompt.run.log_odds - self.contrast.run.log_odds

    @cached_property
    def estimates(self) -> Float[Tensor, "token source"]:
        """Of each site's effect: the trapezoid rule along the line between the two prompts' embeddings."""
        (run, donor), other = (self.prompt.run, self.prompt.donor), self.contrast.run
        places = [place - run.start for place in self.pair.counterparts[run.start :]]
        ends = run.gradients, {name: x[places] for name, x in other.gradients.items()}
        total = sum(run.estimates(donor, gradients) for gradients in ends) / 2
        for step in range(1, _STEPS):
            total += run.estimates(donor, run.gradients_from(donor["input"].lerp(run.outputs["input"], step / _STEPS)))
        return -torch.as_tensor(total) / _STEPS

    @cached_property
    def ranked(self) -> list[Site]:
        """Every site of a head, an MLP or a mixer that can matter, by the size of its estimate."""
        sizes = self.estimates[:, 1:].abs()
        order = sizes.flatten().argsort(descending=True, stable=True)[: int(sizes.count_nonzero())].tolist()
        return [Site(1 + i % sizes.shape[1], i // sizes.shape[1]) for i in order]

    def effects(
        self, needed: Sequence[Sequence[Site]], finals: Callable[[Side, list[int]], FinalStream]
    ) -> tuple[list[Effect], FinalStream]:
        """Of some patches, each of which `needed` some sites. `finals` runs those with the given numbers on one side.

        The final streams are those of the prompt's side.
        """
        ours, theirs, everything = self.prompt.run, self.contrast.run, list(range(len(needed)))
        possible = [i for i in everything if self.contrast.has(*needed[i])]
        knocked_out = finals(self.prompt, everything)
        back = theirs.log_odds_of(finals(self.contrast, possible)) if possible else []
        restored = {i: value - theirs.log_odds for i, value in zip(possible, back, strict=True)}
        lost = [ours.log_odds - value for value in ours.log_odds_of(knocked_out)]
        return [Effect(lost[i], restored.get(i)) for i in everything], knocked_out

    def total_effects(self, sites: Sequence[Site]) -> tuple[list[Effect], FinalStream]:
        needed = [[site] for site in sites]
        return self.effects(needed, lambda side, some: side.run.patched([side.patch(sites[i]) for i in some]))

    def direct_effects(self, sites: Sequence[Site]) -> tuple[list[Effect], FinalStream]:
        needed = [[site] for site in sites]
        return self.effects(needed, lambda side, some: torch.stack([side.direct(sites[i]) for i in some]))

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
