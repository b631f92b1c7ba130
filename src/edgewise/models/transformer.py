"""A model as a list of sublayers on a residual stream, so that each source's output is in reach.

Every number is computed by the model's own modules, which discovery.py found. They may lie on several devices: each
sublayer moves the stream to its own, and what it computes stays there.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import torch
from jaxtyping import Float, Int
from torch import Tensor

from edgewise.circuits.graph import Graph, Indices
from edgewise.errors import EdgewiseError
from edgewise.models.heads import SplitAttention
from edgewise.models.layouts import EMBEDDING, Layout, Padded
from edgewise.models.packing import CachedState, KVCache, KVSegment, PackedBatch
from edgewise.models.prefixes import KeptPrefixes, Prefixes
from edgewise.models.sublayers import Activations, Sublayer
from edgewise.models.tensors import FinalStream, Logits, Stream, large_empty, widen
from edgewise.models.tokenizer import Tokens
from edgewise.models.unembedding import Unembedding


@dataclass(frozen=True, eq=False)
class Outputs:
    """What each source adds to the stream. Every tensor's first axis is the token."""

    parts: dict[str, Tensor]
    """By name, such as `input` or `m3`. `a3` has a layer's heads in head space, which is `n_heads` times smaller."""
    unmatched: dict[str, Tensor] = field(default_factory=dict)
    """For the outputs of an input of another length, which were taken at each clean token's counterpart.

    A head there also read tokens that are no counterpart, and read the others at other distances. So it gave more than
    it gives here with all of its inputs ablated, and this is the difference. It came from the input, and so is added to
    the head's output when the edge from `input` to its v is ablated. A head with no edge in then gives its corrupted
    output, and a run with no edge from `input` is the corrupted run. A mixer that is one node has one too.
    """

    def map(self, function: Callable[..., Tensor], *others: "Outputs") -> "Outputs":
        """With `others`, the function is of their parts too, and the result has nothing `unmatched`."""
        parts = {name: function(x, *(other.parts[name] for other in others)) for name, x in self.parts.items()}
        return Outputs(parts, {} if others else {name: function(x) for name, x in self.unmatched.items()})

    def __sub__(self, other: "Outputs") -> "Outputs":
        return Outputs(self.map(torch.sub, other).parts, self.unmatched)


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
        reads = {name: range(n_sources[each.n_read]) for each in self.sublayers for name in each.destinations}
        reads["logits"] = range(n_sources[-1])
        sources = ("input", *(node for sublayer in self.sublayers for node in sublayer.nodes))
        return Graph(sources, tuple(reads), tuple(reads.values()), self.d_model)

    @cached_property
    def sources_of(self) -> list[range]:
        """The numbers of each sublayer's nodes among the graph's sources."""
        starts = list(accumulate((len(sublayer.nodes) for sublayer in self.sublayers), initial=1))
        return list(map(range, starts, starts[1:]))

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
        return not torch.equal(*self.embed(packed.tokens, packed))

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

    def zeros(self, *shape: int) -> Tensor:
        """A tensor to sum into: on `device`, in float32 or wider."""
        return torch.zeros(shape, dtype=torch.promote_types(self.dtype, torch.float32), device=self.device)

    def require_room(self, length: int) -> None:
        if length == 0:
            raise EdgewiseError("The prompt is empty, and there is no BOS to predict the answer from.")
        if length > self.context:
            raise EdgewiseError(f"The input has {length:,} tokens, past the model's context of {self.context:,}.")

    def embed(self, tokens: Int[Tensor, " token"], packed: PackedBatch) -> Stream:
        return self.embedder.embed(tokens, packed)

    def run(self, embedding: Stream, packed: PackedBatch) -> tuple[Outputs, FinalStream]:
        """The sources' outputs and the final stream. Each sublayer's other activations are freed as it finishes."""
        parts = {"input": widen(embedding.detach())}
        for sublayer, activations, stream in self._steps(embedding, packed):  # noqa: B007  (the last stream is used)
            parts[sublayer.name] = sublayer.output(activations)
        return Outputs(parts), packed.at_scored(stream)

    def record(self, embedding: Stream, packed: PackedBatch, *, added: Mapping[str, Tensor] = {}) -> "Recording":
        """What is `added` under a sublayer's name, in the form of its output, goes into the stream with that."""
        _, activations, streams = zip(*self._steps(embedding, packed, added=added), strict=True)
        return Recording(self, packed, embedding, activations, streams[-1])

    def run_lined_up(
        self, embedding: Stream, own: PackedBatch, line_up: Callable[[Tensor], Tensor], packed: PackedBatch
    ) -> tuple[Outputs, FinalStream]:
        """`run` on the batch `own`, with the outputs brought by `line_up` to the tokens of `packed`."""
        parts, unmatched = {"input": line_up(widen(embedding))}, {}
        for sublayer, activations, stream in self._steps(embedding, own):  # noqa: B007  (the last stream is used)
            parts[sublayer.name], read = line_up(sublayer.output(activations)), line_up(activations.read)
            if isinstance(sublayer, SplitAttention) and activations.qkv is not None:
                here = sublayer.from_qkv(read, line_up(activations.qkv), packed, per_head=False)
            elif sublayer.layout:
                here = sublayer(read, packed)
            else:
                continue
            unmatched[sublayer.name] = parts[sublayer.name] - sublayer.output(here)
        return Outputs(parts, unmatched), own.at_scored(stream)

    def unmatched_edges(self, sublayer: Sublayer) -> Indices:
        """For each of the sublayer's nodes, the edge that carries what is `unmatched` of its output."""
        stop = self.graph.first_destinations[self.sources_of[sublayer.number].start] + len(sublayer.destinations)
        return self.graph.first_edge[stop - len(sublayer.nodes) : stop]

    def final_stream(self, stream: Stream, packed: PackedBatch, start: int = 0) -> FinalStream:
        """Run the model from the `stream` that sublayer `start` reads."""
        for _, _, later in self._steps(stream, packed, start):
            stream = later
        return packed.at_scored(stream)

    def logits(self, final: FinalStream) -> Logits:
        return self.unembedding(final)

    def logits_of(self, final: FinalStream, tokens: Int[Tensor, "scored k"]) -> Float[Tensor, "... scored k"]:
        return self.unembedding.only(final, tokens)

    def expand(
        self, outputs: Outputs, out: Float[Tensor, "source token d_model"] | None = None
    ) -> Float[Tensor, "source token d_model"]:
        """Each source's output as a vector in the stream, on `device`. They are written into `out`, if it is given."""
        embedding = outputs.parts["input"]
        shape = len(self.graph.sources), *embedding.shape
        sources = large_empty(shape, embedding.dtype, embedding.device) if out is None else out
        sources[0] = embedding
        for sublayer, own in zip(self.sublayers, self.sources_of, strict=True):
            sublayer.expand(outputs.parts[sublayer.name], sources[own.start : own.stop])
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
        self, stream: Stream, packed: PackedBatch, start: int = 0, added: Mapping[str, Tensor] = {}
    ) -> Iterator[tuple[Sublayer, Activations, Stream]]:
        """Each sublayer, what it computed, and the stream after it."""
        for sublayer in self.sublayers[start:]:
            if sublayer.n_read == sublayer.number:  # otherwise it reads what the sublayer before it read
                read = stream
            activations = sublayer(read, packed)
            stream = stream.to(sublayer.device) + activations.write
            if sublayer.name in added:
                stream = stream + sublayer.in_stream(added[sublayer.name]).to(stream.dtype)
            yield sublayer, activations, stream


@dataclass(frozen=True, eq=False)
class Recording:
    """A forward pass with all its activations kept, so that it can be differentiated or patched."""

    model: Transformer
    packed: PackedBatch
    embedding: Stream
    activations: Sequence[Activations]
    last_stream: Stream

    def final_stream(self) -> FinalStream:
        return self.packed.at_scored(self.last_stream)

    def outputs(self) -> Outputs:
        both = zip(self.model.sublayers, self.activations, strict=True)
        return Outputs({"input": widen(self.embedding.detach())} | {each.name: each.output(own) for each, own in both})

    def with_write(self, sublayer: Sublayer, write: Stream) -> FinalStream:
        """The final stream if `sublayer` had written this instead. Only the sublayers that read it run again."""
        parallel = [other.number for other in self.model.sublayers if other.n_read == sublayer.n_read]
        stream = self.activations[sublayer.number].read
        for number in parallel:
            stream = stream + (write if number == sublayer.number else self.activations[number].write).to(stream.device)
        return self.model.final_stream(stream, self.packed, parallel[-1] + 1)
