"""`PatchableModel`: one loaded model, whose logits or text can be had with chosen edges or nodes changed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from edgewise.circuits.files import GivenCircuit, read_circuit
from edgewise.circuits.graph import Graph
from edgewise.circuits.hard import Mask, Selection
from edgewise.errors import EdgewiseError
from edgewise.models.loading.folders import pinned
from edgewise.options.commands import PatchableOptions
from edgewise.options.fields import command, whole_number
from edgewise.options.groups import ModelSpec
from edgewise.options.loaded import Loaded
from edgewise.pipeline.plan import is_classifier
from edgewise.stats.estimates import Floats

if TYPE_CHECKING:
    from torch import Tensor

    from edgewise.models.loading.language_model import LanguageModel
    from edgewise.models.tokenizer import Tokens


@dataclass(init=False, eq=False, repr=False)
class PatchableModel(Loaded):
    """A model to intervene on. It is loaded and checked once, and a model in memory is never changed.

    Each call names its own intervention, which acts at every token. A node stands for all the edges out of it.

        ablate   edges or nodes that carry nothing
        scale    a factor for each edge or node, by name
        patch    edges or nodes that carry what they do on the prompt `source`, which may have any length
        keep     a circuit to run alone: every other edge is patched if there is a `source`, and otherwise ablated
    """

    _chat: bool

    @command(PatchableOptions)
    def __init__(self, options: PatchableOptions) -> None:
        from edgewise.workers.scorer import hold  # it imports PyTorch, so any mistake has been reported first

        spec = ModelSpec(pinned(options.model), options.tokenizer, options.scoring, options.hardware, precise=True)
        if is_classifier(spec.source):
            raise EdgewiseError("`PatchableModel` takes a language model. For a classifier, use `evaluate`.")
        self._spec, self._held, self._chat = spec, hold(spec), options.scoring.chat

    @property
    def _model(self) -> "LanguageModel":
        """Read this once in a call, since it looks for changes to a module in memory."""
        return self._held.current()

    def __repr__(self) -> str:
        return f"<PatchableModel: {self._model.name}, {self._model.transformer.graph.n_edges:,} edges>"

    def logits(
        self,
        prompt: str,
        *,
        ablate: GivenCircuit | None = None,
        scale: Mapping[str, float] | None = None,
        patch: GivenCircuit | None = None,
        keep: GivenCircuit | None = None,
        source: str | None = None,
    ) -> "Tensor":
        """As [token, vocab], where the first token is any BOS. The last row predicts what follows the prompt."""
        from edgewise.engine.pairs import counterparts
        from edgewise.models.decoder.generation import Intervention

        own, donated = _weights(self._model.transformer.graph, ablate, scale, patch, keep, source)
        tokens, other = self._tokens(prompt, source)
        intervention = Intervention(own, donated, other, counterparts(tokens, other))
        return intervention.logits(self._model.transformer, tokens, len(tokens))

    def generate(
        self,
        prompt: str,
        max_new_tokens: int = 20,
        *,
        ablate: GivenCircuit | None = None,
        scale: Mapping[str, float] | None = None,
        patch: GivenCircuit | None = None,
        keep: GivenCircuit | None = None,
        source: str | None = None,
    ) -> str:
        """The greedy continuation, up to an end token. `source` goes on with the same tokens as they are chosen."""
        from edgewise.engine.pairs import counterparts
        from edgewise.models.decoder.generation import Intervention

        model, limit = self._model, whole_number("max_new_tokens", max_new_tokens, 1)
        own, donated = _weights(model.transformer.graph, ablate, scale, patch, keep, source)
        tokens, other = self._tokens(prompt, source)
        intervention = Intervention(own, donated, other, counterparts(tokens, other))
        reply = intervention.generate(model.transformer, tokens, limit, model.tokenizer.ends)
        return model.tokenizer.decode(reply, tokens)

    def _tokens(self, prompt: str, source: str | None) -> tuple["Tokens", "Tokens"]:
        tokenizer, rows = self._model.tokenizer, []
        for text in (prompt,) if source is None else (prompt, source):
            if not isinstance(text, str):
                raise EdgewiseError(f"A prompt is one string, not a {type(text).__name__}.")
            rows.append(tokenizer.encode(tokenizer.chat(text) if self._chat else text))
            self._model.transformer.require_room(len(rows[-1]))
        return rows[0], rows[-1]


def _weights(
    graph: Graph, ablate: object, scale: object, patch: object, keep: object, source: str | None
) -> tuple[Floats, Floats]:
    """How much each edge carries of its source's output in this run, and of that in the other prompt's."""

    def outputs(given: object) -> Mask:
        return read_circuit(graph, () if given is None else given).outputs()

    if source is None and patch is not None:
        raise EdgewiseError("`patch` needs a `source`, the prompt whose activations are patched in.")
    if source is not None and patch is None and keep is None:
        raise EdgewiseError("`source` is used only by `patch` and `keep`. Give one of them, or leave it out.")
    replaced = outputs(patch) if keep is None else outputs(patch) | ~read_circuit(graph, keep).circuit()
    factors = _factors(graph, {} if scale is None else scale) * ~outputs(ablate)
    return factors * ~replaced, factors * (replaced & (source is not None))


def _factors(graph: Graph, scale: object) -> Floats:
    """Where several names cover one edge, their factors multiply."""
    if not isinstance(scale, Mapping):
        raise EdgewiseError(f"`scale` maps names to factors, as in {{'m3': 0.5}}, and is not a {type(scale).__name__}.")
    factors = np.ones(graph.n_edges)
    for name, factor in scale.items():
        if not isinstance(factor, Real) or not math.isfinite(factor):
            raise EdgewiseError(f"The factor of {name!r} must be a finite number, not {factor!r}.")
        factors[Selection.named(graph, [name]).outputs()] *= float(factor)
    return factors
