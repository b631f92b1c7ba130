"""A model as a list of sublayers on a residual stream, so that each source's output is in reach.

Every number is computed by the model's own modules, which tracing.py found. They may lie on several devices: each
sublayer moves the stream to its own, and what it computes stays there.

Where a model scales its stream, a source's output reaches a destination times every carry between them. With level(d)
the product of the first d carries, that is level(the destination's depth) / level(the depth just after the source).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import torch
from jaxtyping import Float, Int
from torch import Tensor

from edgewise.circuits.graph import Graph, Indices
from edgewise.errors import EdgewiseError
from edgewise.models.decoder.heads import SplitAttention
from edgewise.models.decoder.layouts import EMBEDDING, Layout, Padded
from edgewise.models.decoder.packing import CachedState, KeptPrefixes, KVCache, KVSegment, PackedBatch, Prefixes
from edgewise.models.decoder.sublayers import Activations, Held, Sublayer, Unembedding
from edgewise.models.tensors import (
    Embedding,
    FinalStream,
    Logits,
    Outputs,
    Stream,
    large_empty,
    logits_cost,
    widen,
)
from edgewise.models.tokenizer import Tokens

LONG_ROW = 1000
"""In a row of so many tokens, a token's attention patterns take as much memory as all its other activations."""
_MOST_CACHED_COST = 1 / 8
"""A token that is only cached takes at most an eighth of the memory of one that gradients pass through."""

Addition = Tensor | Callable[[Tensor], Tensor]
"""What goes into the stream with a sublayer's output, in the form of that output. A function is given the output of
this run, so `lambda own: other - own` patches it. Leading axes make variants of the rest of the run."""


@dataclass(frozen=True, eq=False)
class Transformer:
    embedder: Layout
    sublayers: tuple[Sublayer, ...]
    unembedding: Unembedding
    d_model: int
    vocab: int
    context: int
    dtype: torch.dtype
    device: torch.device
    """Where tokens go in, and where the sublayers' results are gathered."""
    kept: KeptPrefixes = field(default_factory=KeptPrefixes, init=False)

    @cached_property
    def graph(self) -> Graph:
        n_sources = [*(sources.start for sources in self.sources_of), self.sources_of[-1].stop]
        destinations = (*(name for sublayer in self.sublayers for name in sublayer.destinations), "logits")
        sources = ("input", *(node for sublayer in self.sublayers for node in sublayer.nodes))
        reads = tuple(range(n_sources[depth]) for depth in self.depths)
        kinds = {each.name: each.kind for each in self.sublayers if each.kind}
        return Graph(sources, destinations, reads, self.d_model, kinds=kinds)

    @cached_property
    def depths(self) -> list[int]:
        """For each destination, how many sublayers have written to the stream that it reads."""
        depths = [each.depth_of(place) for each in self.sublayers for place in range(len(each.destinations))]
        return [*depths, len(self.sublayers)]

    @cached_property
    def held_depths(self) -> set[int]:
        """The depths at which later layers' keys and values read the stream."""
        return {each.keys_from.n_read for each in self.sublayers if isinstance(each, SplitAttention) and each.keys_from}

    @cached_property
    def levels(self) -> Float[Tensor, "depth channel"] | None:
        """None if the stream is never scaled. Only their ratios matter, so they are centred on 1 to suit float32."""
        if all(each.carry is None for each in self.sublayers):
            return None
        one = torch.ones(self.d_model, dtype=torch.float64)
        carries = (one if each.carry is None else one * each.carry.cpu() for each in self.sublayers)
        levels = torch.stack([one, *carries]).cumprod(0)
        smallest, largest = levels.abs().clamp(min=1e-100).aminmax(dim=0)
        return (levels / (smallest * largest).sqrt()).to(self.zeros())

    def to_depth(self, x: Tensor, depth: int) -> Tensor:
        """A vector at level 1, as it arrives at `depth`. This also takes a gradient the other way."""
        return x if self.levels is None else x * self.levels[depth].to(x.device)

    def from_depth(self, x: Tensor, depth: int) -> Tensor:
        return x if self.levels is None else x / self.levels[depth].to(x.device)

    def arriving(self, sublayer: Sublayer, change: Tensor, depth: int) -> Stream:
        """What a `change` in the sublayer's output adds to the stream at `depth`, if nothing in between responds."""
        return self.to_depth(self.from_depth(sublayer.in_stream(change), sublayer.number + 1), depth)

    def stream_of(self, embedding: Embedding) -> Stream:
        return embedding if embedding.shape[-1] == self.d_model else embedding[..., : self.d_model]

    @cached_property
    def sources_of(self) -> list[range]:
        """The numbers of each sublayer's nodes among the graph's sources."""
        starts = list(accumulate((len(sublayer.nodes) for sublayer in self.sublayers), initial=1))
        return list(map(range, starts, starts[1:]))

    @cached_property
    def sublayer_of(self) -> dict[str, Sublayer]:
        """By the name of one of its nodes."""
        return {node: each for each in self.sublayers for node in each.nodes}

    @property
    def devices(self) -> list[torch.device]:
        """Every device that holds a part, in the order of computation."""
        return list(dict.fromkeys([self.device, *(each.device for each in self.sublayers), self.unembedding.device]))

    @property
    def has_norm_after_attention(self) -> bool:
        return any(isinstance(each, SplitAttention) and each.post_norm.scaled for each in self.sublayers)

    @property
    def embeds_positions(self) -> bool:
        packed = PackedBatch([(0, 0)], [0], (), [0], self.device)
        return not torch.equal(*self.stream_of(self.embed(packed.tokens, packed)))

    @property
    def reruns_whole_rows(self) -> bool:
        """Whether some sublayer runs over the cached tokens again, as a state-space mixer does."""
        return any(isinstance(each.layout, Padded) for each in self.sublayers)

    @cached_property
    @torch.no_grad()
    def cache_bytes(self) -> int:
        """What the cache holds for one token."""
        segment, _ = self.extend_cache(PackedBatch([(0,)], [0], (), [1], self.device))
        return sum(x.nbytes for state in segment.states.values() for x in state)

    @property
    def bytes_per_token(self) -> int:
        """A layer holds about 30 streams' worth in the model's dtype, and 10 in float32."""
        return (30 * self.dtype.itemsize + 40) * self.graph.n_layers * self.graph.d_model

    @property
    def scored_cost(self) -> float:
        return logits_cost(self.vocab, self.bytes_per_token)

    def cost_of(self, n_tokens: int) -> float:
        """How many tokens of a batch an input counts as."""
        return n_tokens

    def cached_cost(self, row_length: int) -> float:
        """How many tokens of a batch a token counts as if it is only cached, and no gradient passes through it.

        Its keys and values are held up to three times: as they are computed, among the kept prefixes, and in the batch.
        Computing them takes about half of one layer's activations.
        """
        if self.reruns_whole_rows:
            return _MOST_CACHED_COST
        one_layer = (1 + row_length / LONG_ROW) / self.graph.n_layers
        return min(3 * self.cache_bytes / self.bytes_per_token + one_layer / 2, _MOST_CACHED_COST)

    def kept_cost(self, n_tokens: int, n_cached: int, n_scored: int) -> float:
        """Of an input whose run is kept. A cached token keeps only its keys and values, and a scored one its logits."""
        return n_tokens - n_cached * 0.7 + n_scored * self.scored_cost

    def keeping_prefixes(self, room: Callable[[], int]) -> AbstractContextManager[None]:
        """Within this, the prompts that are answered stay cached, in up to `room()` bytes."""
        return self.kept.keeping(room)

    def zeros(self, *shape: int) -> Tensor:
        """A tensor to sum into: on `device`, in float32 or wider."""
        return torch.zeros(shape, dtype=torch.promote_types(self.dtype, torch.float32), device=self.device)

    def require_room(self, length: int) -> None:
        if length == 0:
            raise EdgewiseError("The prompt is empty, and there is no BOS to predict the answer from.")
        if length > self.context:
            raise EdgewiseError(f"The input has {length:,} tokens, past the model's context of {self.context:,}.")

    def embed(self, tokens: Int[Tensor, " token"], packed: PackedBatch) -> Embedding:
        return self.embedder.embed(tokens, packed)

    def run(self, embedding: Embedding, packed: PackedBatch) -> tuple[Outputs, FinalStream]:
        """The sources' outputs and the final stream. Each sublayer's other activations are freed as it finishes."""
        parts = {"input": widen(embedding.detach())}
        for sublayer, activations, stream in self._steps(embedding, packed):  # noqa: B007  (the last stream is used)
            parts[sublayer.name] = sublayer.output(activations)
        return Outputs(parts), packed.at_scored(stream)

    def record(self, embedding: Embedding, packed: PackedBatch, *, added: Mapping[str, Addition] = {}) -> "Recording":
        _, activations, streams = zip(*self._steps(embedding, packed, added=added), strict=True)
        return Recording(self, packed, embedding, activations, streams[-1])

    def run_lined_up(
        self, embedding: Embedding, own: PackedBatch, line_up: Callable[[Tensor], Tensor], packed: PackedBatch
    ) -> tuple[Outputs, FinalStream]:
        """`run` on the batch `own`, with the outputs brought by `line_up` to the tokens of `packed`."""
        parts, unmatched = {"input": line_up(widen(embedding))}, {}
        for sublayer, activations, stream in self._steps(embedding, own):  # noqa: B007  (the last stream is used)
            parts[sublayer.name], read = line_up(sublayer.output(activations)), line_up(activations.read)
            if isinstance(sublayer, SplitAttention) and activations.qkv is not None:
                here = sublayer.from_qkv(read, line_up(activations.qkv), packed, per_head=False)
            elif sublayer.layout:
                here = sublayer(read, packed, None if activations.beside is None else line_up(activations.beside))
            else:
                continue
            unmatched[sublayer.name] = parts[sublayer.name] - sublayer.output(here)
        return Outputs(parts, unmatched), own.at_scored(stream)

    def unmatched_edges(self, sublayer: Sublayer) -> Indices:
        """For each of the sublayer's nodes, the edge that carries what is `unmatched` of its output."""
        stop = self.graph.first_destinations[self.sources_of[sublayer.number].start] + len(sublayer.destinations)
        return self.graph.first_edge[stop - len(sublayer.nodes) : stop]

    def final_stream(
        self,
        stream: Stream,
        packed: PackedBatch,
        start: int = 0,
        held: Held | None = None,
        added: Mapping[str, Addition] = {},
    ) -> FinalStream:
        """Run the model from the embedding, or from the `stream` that sublayer `start` reads and what is `held`."""
        for _, _, later in self._steps(stream, packed, start, added, held):
            stream = later
        return packed.at_scored(stream)

    def logits(self, final: FinalStream) -> Logits:
        return self.unembedding(final)

    def logits_of(self, final: FinalStream, tokens: Int[Tensor, "scored k"]) -> Float[Tensor, "... scored k"]:
        return self.unembedding.only(final, tokens)

    def expand(
        self, outputs: Outputs, out: Float[Tensor, "source token d_model"] | None = None
    ) -> Float[Tensor, "source token d_model"]:
        """Each source's output as a vector in the stream, on `device`. They are written into `out`, if it is given.

        They are at level 1, so `to_depth` gives them as a destination gets them.
        """
        embedding = self.stream_of(outputs.parts["input"])
        shape = len(self.graph.sources), *embedding.shape
        sources = large_empty(shape, embedding.dtype, embedding.device) if out is None else out
        sources[0] = self.from_depth(embedding, 0)
        for sublayer, own in zip(self.sublayers, self.sources_of, strict=True):
            sublayer.expand(outputs.parts[sublayer.name], sources[own.start : own.stop])
            if self.levels is not None:
                sources[own.start : own.stop] /= self.levels[sublayer.number + 1]
        return sources

    def extend_cache(self, packed: PackedBatch) -> tuple[KVSegment, FinalStream]:
        """Run a batch's tokens, for what later tokens need of them, and for the final stream."""
        states: dict[int, CachedState] = {EMBEDDING: (packed.to_rows(packed.tokens[None, :, None])[0],)}
        for sublayer, activations, stream in self._steps(self.embed(packed.tokens, packed), packed):  # noqa: B007
            states[sublayer.number] = tuple(x.contiguous() for x in activations.state)
        return KVSegment(packed.grid_positions, states), packed.at_scored(stream)

    def prefixes(self) -> Prefixes:
        """The tokens that need not be run again. Outside `kept.keeping` there are none."""
        return self.kept.get() or Prefixes(lambda packed: self.extend_cache(packed)[0], self.device)

    def prefill(self, rows: Sequence[Tokens]) -> KVCache:
        """Cache `rows`, computing once whatever two or more of them start with."""
        return self.prefixes().cache_of(rows)

    def _steps(
        self,
        stream: Stream,
        packed: PackedBatch,
        start: int = 0,
        added: Mapping[str, Addition] = {},
        held: Held | None = None,
    ) -> Iterator[tuple[Sublayer, Activations, Stream]]:
        """Each sublayer, what it computed, and the stream after it."""
        kept, stream = dict(held or {EMBEDDING: stream}), self.stream_of(stream)
        for sublayer in self.sublayers[start:]:
            if sublayer.n_read == sublayer.number:  # otherwise it reads what the sublayer before it read
                read = stream
            if sublayer.number in self.held_depths:
                kept[sublayer.number] = read
            activations = sublayer(read, packed, sublayer.beside(kept))
            stream = sublayer.carried(stream) + activations.write
            if (change := added.get(sublayer.name)) is not None:
                change = change if isinstance(change, Tensor) else change(sublayer.output(activations))
                stream = stream + sublayer.in_stream(change).to(stream.dtype)
            yield sublayer, activations, stream


@dataclass(frozen=True, eq=False)
class Recording:
    """A forward pass with all its activations kept, so that it can be differentiated or patched."""

    model: Transformer
    packed: PackedBatch
    embedding: Embedding
    activations: Sequence[Activations]
    last_stream: Stream

    def final_stream(self) -> FinalStream:
        return self.packed.at_scored(self.last_stream)

    @property
    def held(self) -> Held:
        return {EMBEDDING: self.embedding} | {depth: self.activations[depth].read for depth in self.model.held_depths}

    def outputs(self) -> Outputs:
        both = zip(self.model.sublayers, self.activations, strict=True)
        return Outputs({"input": widen(self.embedding.detach())} | {each.name: each.output(own) for each, own in both})

    def write_again(self, sublayer: Sublayer) -> Stream:
        """One sublayer alone, on what it read here. That is worth running while its neurons are read or edited."""
        own = self.activations[sublayer.number]
        return sublayer(own.read.detach(), self.packed, own.beside).write

    def with_direct(self, sublayer: Sublayer, change: Tensor) -> FinalStream:
        """The final stream if only the logits read this `change` in the sublayer's output."""
        final, arriving = self.final_stream(), self.model.arriving(sublayer, change, len(self.model.sublayers))
        return final + self.packed.at_scored(arriving).to(final)

    def with_write(self, sublayer: Sublayer, write: Stream) -> FinalStream:
        """The final stream if `sublayer` had written this instead. Only the sublayers that read it run again."""
        parallel = [other.number for other in self.model.sublayers if other.n_read == sublayer.n_read]
        stream = self.activations[sublayer.number].read
        for number in parallel:
            own = write if number == sublayer.number else self.activations[number].write
            stream = self.model.sublayers[number].carried(stream) + own
        return self.model.final_stream(stream, self.packed, parallel[-1] + 1, self.held)

    def with_added(self, added: Mapping[str, Addition]) -> FinalStream:
        """The final stream if this were `added`. The run starts where the first of those sublayers reads."""
        start = min(each.n_read for each in self.model.sublayers if each.name in added)
        return self.model.final_stream(self.activations[start].read, self.packed, start, self.held, added)
