"""`PatchableModel`: one loaded model for a notebook, whose activations can be read and changed.

engine/naming.py and engine/prompts.py read a call's arguments, and engine/edits.py runs it. They import PyTorch, so
each is imported only once there is a model.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from edgewise.errors import EdgewiseError
from edgewise.models.loading.folders import pinned
from edgewise.options.commands import PatchableOptions
from edgewise.options.fields import checked, command
from edgewise.options.groups import ModelSpec
from edgewise.options.interventions import (
    ActivationsOptions,
    AttentionOptions,
    FeatureOptions,
    GenerateOptions,
    InterventionOptions,
    LogitsOptions,
    TopTokensOptions,
)
from edgewise.options.loaded import Loaded
from edgewise.pipeline.plan import is_classifier
from edgewise.studies.features import FeatureScores, score_features
from edgewise.studies.results import frame

if TYPE_CHECKING:
    from edgewise.engine.edits import EditedRun, Edits, Prompt
    from edgewise.engine.naming import Names
    from edgewise.models.features import Dictionary
    from edgewise.models.loading.language_model import LanguageModel


class _Call(NamedTuple):
    model: "LanguageModel"
    names: "Names"
    edits: "Edits"
    prompts: "list[Prompt]"


@dataclass(init=False, eq=False, repr=False)
class PatchableModel(Loaded):
    """A model to read and to intervene on. It is loaded and checked once, and a model in memory is never changed.

    Each call names its own intervention, on edges, on nodes, on the stream (`resid3`), on neurons (`m3.n5`) or on
    features (`m3.f5`). A node stands for all the edges out of it.

        ablate   what carries nothing
        scale    a factor for each name
        patch    what carries its value on the prompt `source`, which may have any length
        keep     a circuit to run alone: every other edge is patched if there is a `source`, and otherwise ablated
        add      for each name, a vector to add to it, or a number for one neuron or feature
        at       the tokens to change, by default all: indices, slices, or pieces of the prompt's text
    """

    _chat: bool
    _dictionaries: "Mapping[str, Dictionary]"

    @command(PatchableOptions)
    def __init__(self, options: PatchableOptions) -> None:
        from edgewise.workers.scorer import hold  # it imports PyTorch, so any mistake has been reported first

        spec = ModelSpec(pinned(options.model), options.tokenizer, options.scoring, options.hardware, precise=True)
        if is_classifier(spec.source):
            raise EdgewiseError("`PatchableModel` takes a language model. For a classifier, use `evaluate`.")
        self._spec, self._held, self._chat = spec, hold(spec), options.scoring.chat
        self._dictionaries = {}

    @property
    def _model(self) -> "LanguageModel":
        """Read this once in a call, since it looks for changes to a module in memory."""
        return self._held.current()

    def __repr__(self) -> str:
        model, features = self._model, "".join(f", features at {place}" for place in self._dictionaries)
        return f"<PatchableModel: {model.name}, {model.transformer.graph.n_edges:,} edges{features}>"

    @checked
    def tokens(self, prompt: str) -> list[str]:
        """The text of each token that the model is given, with any BOS first. Rows and `at` count these."""
        from edgewise.engine.prompts import tokens_of

        model = self._model
        return model.tokenizer.spellings(tokens_of(model, self._chat, prompt))

    @command(LogitsOptions)
    def logits(self, options: LogitsOptions) -> Any:
        """As [token, vocab], or only the `last` few rows, which is faster. The last predicts what follows the prompt.

        A list of prompts gives a list.
        """
        runs = self._runs(self._read(options), options.last)
        return _as_given(options, [rows for run in runs for rows in run.logits().split(run.n_scored)])

    @command(TopTokensOptions)
    def top_tokens(self, options: TopTokensOptions) -> Any:
        """A DataFrame of the `k` likeliest next tokens: each one's text, probability, logit and id."""
        call = self._read(options, takes_list=False)
        logits = next(self._runs(call, 1)).logits()[0].cpu()
        best, ids = logits.topk(min(options.k, len(logits)))
        texts = [call.model.tokenizer.spelling(token) for token in ids.tolist()]
        columns = {"probability": logits.softmax(-1)[ids], "logit": best, "id": ids}
        return frame({"token": texts} | {name: values.tolist() for name, values in columns.items()})

    @command(GenerateOptions)
    def generate(self, options: GenerateOptions) -> Any:
        """The greedy continuation, up to an end token. A list of prompts gives a list.

        Generated tokens are changed too, unless `at` is given and has no slice with an open end. `source` goes on with
        the same tokens as they are chosen.
        """
        from edgewise.engine.edits import generate_edited

        model, _, edits, prompts = self._read(options)
        tokenizer, limit = model.tokenizer, options.max_new_tokens
        replies = ((generate_edited(model.transformer, edits, each, limit, tokenizer.ends), each) for each in prompts)
        return _as_given(options, [tokenizer.decode(reply, prompt.tokens) for reply, prompt in replies])

    @command(ActivationsOptions)
    def activations(self, options: ActivationsOptions) -> Any:
        """For one name a tensor with a row for each token, and for a list or a pattern a dict of them.

        A node or the stream gives [token, d_model], a neuron or a feature [token], and `m3.n*` or `m3.f*` all of
        them side by side. By default it gives every node. A list of prompts gives a list.
        """
        call, results = self._read(options), []
        parts = call.names.parts(options.names, "`names`")
        for run in self._runs(call):
            by_part = {part: x.split(run.n_scored) for part, x in run.read(set(parts.values())).items()}
            results += [{name: by_part[part][i] for name, part in parts.items()} for i in range(len(run.n_scored))]
        return _as_given(options, [_as_named(options.names, each) for each in results])

    @command(AttentionOptions)
    def attention(self, options: AttentionOptions) -> Any:
        """For one head a DataFrame with a row for each query token and a column for each key.

        For a list or a pattern, it is a dict of them. By default it gives every head.
        """
        call = self._read(options, takes_list=False)
        heads, labels = call.names.heads(options.heads), call.model.tokenizer.spellings(call.prompts[0].tokens)
        patterns = next(self._runs(call, 1)).attention(set(heads.values()))
        tables = {name: frame(patterns[head].numpy(), index=labels, columns=labels) for name, head in heads.items()}
        named = {name: table.rename_axis(index="query", columns="key") for name, table in tables.items()}
        return _as_named(options.heads, named)

    def with_features(self, autoencoders: Mapping[str, Any], *, centred: bool | None = None) -> Self:
        """This model with an autoencoder at each named node or place on the stream. It shares the weights.

        Each needs `encode` and `decode`. At `m3`, its features are `m3.f0` and so on, and what they leave out is
        `m3.error`, so nothing changes until one of those is intervened on. With `centred`, it is given each vector
        less its mean, as TransformerLens gives GPT-2's. By default that is so if an SAELens object says it was.
        """
        from edgewise.engine.naming import Names

        spliced = copy.copy(self)
        added = Names(self._model.transformer, {}).dictionaries_of(autoencoders, centred)
        spliced._dictionaries = {**self._dictionaries, **added}
        return spliced

    @command(FeatureOptions)
    def score_features(self, options: FeatureOptions) -> FeatureScores:
        """Score every feature and error on the pairs of `task`, which is anything that `circuit` takes, or a `Run`.

        A score estimates the change in the metric when that feature alone is patched from the corrupted prompt: by the
        gradient, or under a KL divergence by Fisher's `probes`. `evaluate` on the result patches the top ones exactly.
        """
        if not self._dictionaries:
            raise EdgewiseError("This model has no features to score. `with_features` gives one that has.")
        return score_features(self, self._dictionaries, options)

    def _read(self, options: InterventionOptions, takes_list: bool = True) -> _Call:
        from edgewise.engine.naming import Names
        from edgewise.engine.prompts import read_prompts

        model = self._model
        names = Names(model.transformer, self._dictionaries)
        return _Call(model, names, names.edits(options), read_prompts(model, self._chat, options, takes_list))

    def _runs(self, call: _Call, n_scored: int | None = None) -> "Iterator[EditedRun]":
        from edgewise.engine.batches import chunks, default_batch_tokens
        from edgewise.engine.edits import EditedRun

        budget = self._spec.hardware.batch_tokens or default_batch_tokens(call.model.transformer)
        for some in chunks(call.prompts, lambda prompt: max(len(prompt.tokens), len(prompt.source)), budget):
            yield EditedRun(call.model.transformer, call.edits, some, n_scored)


def _as_given(options: InterventionOptions, results: list[Any]) -> Any:
    return results[0] if isinstance(options.prompt, str) else results


def _as_named(names: object, by_name: dict[str, Any]) -> Any:
    """A pattern is never among the keys."""
    return by_name[names] if isinstance(names, str) and names in by_name else by_name
