"""Exact patches in the run of one prompt. A site is a node at one token.

What is measured is the answer's log-odds, L = log P − log(1 − P), where P is the probability of all its tokens. It
needs no wrong answer, and unlike P or log P it keeps moving when the model is sure.

A patch changes nothing before its first token. So each patched run is a row that starts there, after a cache of the
earlier tokens, and a patch at the last token costs one token's pass.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from edgewise.engine.batches import chunks
from edgewise.methods.experiment import require_finite
from edgewise.models.decoder.packing import PackedBatch, Prefixes
from edgewise.models.decoder.sublayers import Sublayer
from edgewise.models.decoder.transformer import LONG_ROW, Addition, Recording, Transformer
from edgewise.models.tensors import Embedding, FinalStream, Logits
from edgewise.models.tokenizer import Tokens, common_length

Parts = Mapping[str, Tensor]
"""A tensor for each sublayer, and for `input`, in the form of its output. The first axis is the token."""

_TOKENS_OF_A_SEARCH, _ALWAYS_TRIED = 1500, 6


class Site(NamedTuple):
    source: int
    """The node's number among the graph's sources."""
    token: int
    """Counted from the run's `start`."""


class Patch(NamedTuple):
    """The sites that are marked give the `donor`'s outputs in place of their own."""

    marked: Bool[Tensor, "token source"]
    donor: Parts


def log_odds(logits: Logits, answer: Tokens) -> Tensor:
    """1 − P is summed over the first token at which a reply goes wrong, so that it is precise when P is near 1."""
    log_p, ids = logits.log_softmax(-1), torch.arange(logits.shape[-1], device=logits.device)
    is_answer = ids == ids.new_tensor(answer)[:, None]
    right, wrong = log_p.where(is_answer, 0).sum(-1), log_p.masked_fill(is_answer, -torch.inf).logsumexp(-1)
    return right.sum(-1) - (right.cumsum(-1) - right + wrong).logsumexp(-1)


@dataclass(frozen=True, eq=False)
class PromptRun:
    """The run on a `row` of tokens, whose last ones predict the `answer`. Those before `start` are only cached."""

    model: Transformer
    row: Tokens
    answer: Tokens
    start: int
    batch_tokens: int

    @property
    def n_tokens(self) -> int:
        return len(self.row) - self.start

    @property
    def recording(self) -> Recording:
        return self._differentiated[0]

    @property
    def gradients(self) -> Parts:
        """Of L, at each output. They choose what to patch, and give no figure."""
        return self._differentiated[1]

    @cached_property
    def outputs(self) -> Parts:
        return self.recording.outputs().parts

    @cached_property
    def final(self) -> FinalStream:
        return self.recording.final_stream().detach()

    @cached_property
    def logits(self) -> Logits:
        return require_finite(self.model.logits(self.final), "logits")

    @cached_property
    def log_odds(self) -> float:
        return float(log_odds(self.logits, self.answer))

    def sublayer_of(self, source: int) -> Sublayer:
        return self.model.sublayer_of[self.model.graph.sources[source]]

    def marking(self, sites: Sequence[Site]) -> Bool[Tensor, "token source"]:
        marked = torch.zeros(self.n_tokens, len(self.model.graph.sources), dtype=torch.bool)
        marked[[site.token for site in sites], [site.source for site in sites]] = True
        return marked

    def gradients_from(self, embedding: Embedding) -> Parts:
        return self._differentiate(embedding, self.recording.packed)[1]

    def estimates(self, donor: Parts, gradients: Parts) -> Float[Tensor, "token source"]:
        """To first order, the change in L if one site gave the `donor`'s output."""
        widths = {"input": 1} | {each.name: len(each.nodes) for each in self.model.sublayers}
        products = {name: (donor[name] - self.outputs[name]) * gradients[name] for name in widths}
        return torch.cat([x.reshape(len(x), widths[name], -1).sum(-1).cpu() for name, x in products.items()], 1)

    def change_at(self, site: Site, donor: Parts) -> tuple[Sublayer, Tensor]:
        """The site's sublayer, and what patching the site adds to that one's output."""
        sublayer = self.sublayer_of(site.source)
        marked = self.marking([site])[:, self.model.sources_of[sublayer.number]]
        return sublayer, _change(marked, [donor[sublayer.name]], self.outputs[sublayer.name])

    def change_in_stream(self, site: Site, donor: Parts, depth: int) -> Float[Tensor, "token d_model"]:
        """What patching one site adds to the stream that is read at `depth`, if nothing in between responds."""
        model = self.model
        if site.source:
            return model.arriving(*self.change_at(site, donor), depth)
        change = _change(self.marking([site])[:, :1], [donor["input"]], self.outputs["input"])
        return model.to_depth(model.from_depth(model.stream_of(change), 0), depth)

    def patched(self, patches: Sequence[Patch]) -> FinalStream:
        """The final stream of a run with each patch, as [patch, scored, d_model]."""
        firsts = [min([*patch.marked.any(1).nonzero()[:1, 0].tolist(), self._first_scored]) for patch in patches]

        def additions(chunk: list[int]) -> Iterator[tuple[str, Addition]]:
            marked = torch.cat([patches[i].marked[firsts[i] :] for i in chunk])
            for sublayer, sources in zip(self.model.sublayers, self.model.sources_of, strict=True):
                if (own := marked[:, sources]).any():
                    name = sublayer.name
                    donated = [patches[i].donor.get(name, self.outputs[name])[firsts[i] :] for i in chunk]
                    yield name, partial(_change, own, donated)

        return self._finals([self.row] * len(patches), firsts, additions)

    def rewritten(self, rows: Sequence[Tokens]) -> FinalStream:
        """The final streams of other rows, which are as long as this one and begin with its cached tokens."""
        firsts = [min(common_length(row, self.row) - self.start, self._first_scored) for row in rows]
        return self._finals(rows, firsts, lambda _: ())

    def logits_of(self, finals: FinalStream) -> Iterator[Logits]:
        """Of several runs, a few at a time."""
        at_once = max(int(self.batch_tokens / len(self.answer) / self.model.scored_cost), 1)
        for first in range(0, len(finals), at_once):
            yield require_finite(self.model.logits(finals[first : first + at_once]), "patched logits")

    def log_odds_of(self, finals: FinalStream) -> list[float]:
        return [value for logits in self.logits_of(finals) for value in log_odds(logits, self.answer).tolist()]

    def affordable(self, firsts: Sequence[int]) -> list[int]:
        """Of runs that start at these tokens, best first, those that are made. A long prompt has some skipped."""
        chosen, left = list[int](), _TOKENS_OF_A_SEARCH
        for i, first in enumerate(firsts):
            cost = self.n_tokens - first
            if i < _ALWAYS_TRIED or cost <= max(left, len(self.answer)):
                chosen.append(i)
                left -= cost
        return chosen

    @property
    def _first_scored(self) -> int:
        return self.n_tokens - len(self.answer)

    @cached_property
    def _known(self) -> Prefixes:
        return self.model.prefixes().with_rows([self.row[:-1]])

    @cached_property
    def _differentiated(self) -> tuple[Recording, Parts]:
        packed = self._packed([self.row], [0])
        return self._differentiate(self.model.embed(packed.tokens, packed), packed)

    @torch.enable_grad()
    def _differentiate(self, embedding: Embedding, packed: PackedBatch) -> tuple[Recording, Parts]:
        model, taps = self.model, {"input": embedding.detach().to(self.model.dtype).requires_grad_()}

        def tap(name: str, own: Tensor) -> Tensor:
            return taps.setdefault(name, torch.zeros_like(own, requires_grad=True))

        run = model.record(
            taps["input"], packed, added={each.name: partial(tap, each.name) for each in model.sublayers}
        )
        gradients = torch.autograd.grad(log_odds(model.logits(run.final_stream()), self.answer), list(taps.values()))
        return run, dict(zip(taps, gradients, strict=True))

    def _finals(
        self,
        rows: Sequence[Tokens],
        firsts: Sequence[int],
        additions: Callable[[list[int]], Iterable[tuple[str, Addition]]],
    ) -> FinalStream:
        """Each row is run from its first token on, with the `additions` of the rows that share its batch."""
        model, finals = self.model, self.final.repeat(len(rows), 1, 1)
        for chunk in self._in_batches(firsts):
            packed = self._packed([rows[i] for i in chunk], [firsts[i] for i in chunk])
            final = model.final_stream(model.embed(packed.tokens, packed), packed, added=dict(additions(chunk)))
            finals[chunk] = final.unflatten(0, (len(chunk), -1))
        return finals

    def _in_batches(self, firsts: Sequence[int]) -> Iterator[list[int]]:
        """No gradients are kept, so a batch can be twice as large."""
        length, model = len(self.row), self.model

        def cost(i: int) -> float:
            live = length if model.reruns_whole_rows else self.n_tokens - firsts[i]
            return live * (1 + length / LONG_ROW) + (length - live) * model.cached_cost(length)

        return chunks(sorted(range(len(firsts)), key=firsts.__getitem__), cost, 2 * self.batch_tokens)

    def _packed(self, rows: Sequence[Tokens], firsts: Sequence[int]) -> PackedBatch:
        starts = [self.start + first for first in firsts]
        cache = self._known.cache_of([self.row[:start] for start in starts])
        live = [row[start:] for row, start in zip(rows, starts, strict=True)]
        return PackedBatch(live, starts, cache, [len(self.answer)] * len(rows), self.model.device)


def _change(marked: Bool[Tensor, "token node"], donated: Sequence[Tensor], own: Tensor) -> Tensor:
    change = (torch.cat(list(donated)) - own).reshape(*marked.shape, -1)
    return (change * marked[..., None].to(change)).view_as(own)
