"""A loaded model, with the options by which it is scored. This is what each worker holds."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from transformers import GPT2Config, LlamaConfig

from edgewise.circuits.graph import Graph
from edgewise.engine.batches import default_batch_tokens
from edgewise.engine.labelled import ClassifierEngine
from edgewise.engine.language import LanguageEngine
from edgewise.engine.pairs import Pair
from edgewise.engine.protocol import Engine
from edgewise.errors import EdgewiseError
from edgewise.methods.exact import patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.methods.interventions import run_circuits
from edgewise.methods.scoring import method_sums
from edgewise.models.classifiers.classifier import Classifier
from edgewise.models.decoder.generation import Request, generate
from edgewise.models.decoder.tracing import trace_decoder
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.devices import checked_device, device_of, within_memory
from edgewise.models.loading.folders import classifier_kind, located
from edgewise.models.loading.held import Held
from edgewise.models.loading.language_model import LanguageModel, random_model
from edgewise.models.tensors import Outputs
from edgewise.options.groups import HardwareOptions, ModelSpec, ScoringOptions
from edgewise.options.loaded import Loaded, origin_of
from edgewise.progress import ProgressCallback, ignore_progress
from edgewise.store.summaries import ModelRecord

T = TypeVar("T")

# They share a prefix and differ in length, so that the cache and the padding are both used.
_TRIAL_PAIRS = (
    Pair(0, (1, 2, 3, 4, 5, 6), (1, 2, 3, 7, 5, 8), (9,), (10,)),
    Pair(1, (1, 2, 11, 12), (1, 2, 13, 12), (14,), (15,), block=1),
)


@dataclass(eq=False)
class Scorer:
    engine: Engine
    batch_tokens: int
    """Tokens in a batch. It is halved when memory runs out."""
    lasting: dict[str, tuple[Hashable, Any]] | None = None
    """The cache of a model that stays loaded after this call."""
    _cache: dict[str, tuple[Hashable, Any]] = field(default_factory=dict, init=False, repr=False)

    @property
    def model(self) -> LanguageModel | Classifier:
        return self.engine.model

    @property
    def options(self) -> ScoringOptions:
        return self.engine.options

    def with_options(self, **changes: Any) -> "Scorer":
        return replace(self, engine=replace(self.engine, options=self.options.replace(**changes)))

    def measure(
        self,
        pairs: Sequence[Pair],
        work: Callable[[Experiment, ProgressCallback], T],
        on_progress: ProgressCallback = ignore_progress,
        mean: Outputs | None = None,
    ) -> T:
        """Do `work` on the experiment of these pairs. Mean ablation uses their mean, unless another is given."""

        def attempt(some: Sequence[Pair], on_progress: ProgressCallback) -> T:
            assert self.options.metric is not None
            experiment = Experiment(self.model.network, some, self.options.metric, self.batch_tokens, mean)
            return work(experiment if mean else experiment.ablating(self.options.ablation), on_progress)

        return self.within_memory(pairs, attempt, on_progress)

    def within_memory(
        self,
        pairs: Sequence[Pair],
        work: Callable[[Sequence[Pair], ProgressCallback], T],
        on_progress: ProgressCallback = ignore_progress,
    ) -> T:
        """Do `work` on these pairs, and do it again in smaller batches if memory runs out."""

        def name(pair: Pair) -> str:
            return f"Example {pair.index + 1} of subtask {pair.subtask!r}, with {len(pair.clean):,} tokens,"

        return within_memory(self, work, pairs, lambda pair: len(pair.clean) - pair.start, name, on_progress)

    def keeping_prefixes(self) -> AbstractContextManager[None]:
        """Within this, the prompts that are answered stay cached, in up to a quarter of one batch's memory.

        Adding to them copies them, but that is done before a batch's activations take their room.
        It should span one job and no more, so that a job's rounding does not depend on which jobs came before it.
        """
        model = self.model.network
        return model.keeping_prefixes(lambda: self.batch_tokens * model.bytes_per_token // 4)

    def cached(self, name: str, key: Hashable, compute: Callable[[], T]) -> T:
        """For something costly that several jobs need. Under each name, only the latest key's value is kept."""
        return _latest(self._cache, name, key, compute)

    def cached_between_calls(self, name: str, key: Hashable, compute: Callable[[], T]) -> T:
        return compute() if self.lasting is None else _latest(self.lasting, name, key, compute)


def _latest(cache: dict[str, tuple[Hashable, Any]], name: str, key: Hashable, compute: Callable[[], T]) -> T:
    if name not in cache or cache[name][0] != key:
        cache[name] = key, compute()
    return cache[name][1]


def load_scorer(spec: ModelSpec) -> Scorer:
    if isinstance(spec.source, Loaded):
        return _scorer_of_held(spec)
    hardware, device = spec.hardware, spec.hardware.device
    if device is None and not spec.is_named:  # a model in memory stays where it is
        device = "mps" if str(getattr(spec.source, "device", "")).startswith("mps") else "cpu"
    usable, fallback_notices = checked_device(device, scoring_trial, may_fall_back=not hardware.device_map)
    kind = ClassifierEngine if classifier_kind(spec.source) else LanguageEngine
    model = kind.load(spec, str(usable) if fallback_notices else hardware.device)
    model = replace(model, notices=(*fallback_notices, *model.notices))
    return Scorer(kind(model, spec.scoring), hardware.batch_tokens or default_batch_tokens(model.network))


def hold(spec: ModelSpec) -> Held:
    """Load a language model for a `PatchableModel` to keep."""
    bos, chat = spec.scoring.bos, spec.scoring.chat
    return Held(origin_of(spec.source), lambda: cast("LanguageModel", load_scorer(spec).model), bos, chat)


def held_model(loaded: Loaded, hardware: HardwareOptions) -> LanguageModel:
    """A model is not moved or converted for one call, since a second copy of it may not fit in memory."""
    model, device_map = loaded._held.current(), loaded._spec.hardware.device_map
    conflicts = {
        f"in {model.dtype}, not {hardware.dtype}": hardware.dtype not in (None, model.dtype),
        f"with device_map={device_map!r}, not {hardware.device_map!r}": hardware.device_map not in (None, device_map),
        f"on {', '.join(map(str, model.network.devices))}, not {hardware.device}": (
            hardware.device and [device_of(hardware.device)] != model.network.devices
        ),
    }
    if how := next((how for how, applies in conflicts.items() if applies), None):
        raise EdgewiseError(
            f"This PatchableModel was loaded {how}. Leave that option out, or give as `model` what it was loaded from."
        )
    return model


def _scorer_of_held(spec: ModelSpec) -> Scorer:
    model, own, scoring = held_model(spec.source, spec.hardware), spec.source._spec, spec.scoring
    batch_tokens = spec.hardware.batch_tokens or own.hardware.batch_tokens
    tokenizer = None if spec.tokenizer == own.tokenizer else spec.tokenizer
    if scoring.random_weights or scoring.layer_nodes:  # loading draws the first, and refuses the second
        hardware = own.hardware.replace(dtype=model.dtype, batch_tokens=batch_tokens)
        tokenizer = model.tokenizer.inner if tokenizer is None else tokenizer
        return load_scorer(replace(spec, source=origin_of(spec.source), tokenizer=tokenizer, hardware=hardware))
    if tokenizer is not None or (scoring.bos, scoring.chat) != (own.scoring.bos, own.scoring.chat):
        model = spec.source._held.with_tokenizer(model, tokenizer, scoring.bos, scoring.chat)
    batch_tokens = batch_tokens or default_batch_tokens(model.network)
    return Scorer(LanguageEngine(model, scoring), batch_tokens, spec.source._held.results)


@dataclass(frozen=True)
class ModelInfo:
    """What a study needs to know of a model that may be loaded on another machine."""

    record: ModelRecord
    checksum: str
    graph: Graph
    n_parameters: int
    """Or more, so that it is about the multiplications that one token or one image takes."""
    notices: list[str]

    def named_as_in(self, spec: ModelSpec) -> "ModelInfo":
        """With the name that the user gave. A worker was sent a folder's absolute path instead."""
        source = origin_of(spec.source)
        names = {"name": str(source), "source": str(located(source))} if isinstance(source, str | Path) else {}
        return replace(self, record=self.record.model_copy(update=names))


def describe_model(precise: bool, scorer: Scorer, _: ProgressCallback = ignore_progress) -> ModelInfo:
    model, about = scorer.model, scorer.engine.describe(precise)
    record = ModelRecord(
        name=model.name,
        source=None,
        revision=model.revision,
        fingerprint=model.fingerprint,
        device=str(model.network.device),
        dtype=model.dtype,
        chat_date=about.chat_date,
        classifier=about.is_classifier or None,
    )
    return ModelInfo(record, model.checksum, model.network.graph, about.work, [*model.notices, *about.notices])


@torch.inference_mode(False)
def scoring_trial(device: torch.device) -> list[Tensor]:
    """Each kind of computation that scoring needs, on two tiny models, so that a device can be held to the CPU."""
    # Between them, the two families have both kinds of norm, MLP and position embedding, and grouped heads.
    sizes = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    common = sizes | {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 1}
    configs = GPT2Config(**common), LlamaConfig(**common, intermediate_size=16, num_key_value_heads=1)
    models = (trace_decoder(random_model(config, torch.float32, 0), device).transformer for config in configs)
    return [result for model in models for result in _trial_results(model)]


def _trial_results(model: Transformer) -> Iterator[Tensor]:
    divergence, difference = (Experiment(model, _TRIAL_PAIRS, metric, 512) for metric in ("kl", "logit-diff"))
    edges = np.arange(model.graph.n_edges)
    yield from method_sums(divergence, ScoringOptions(method="eap-ig", steps=2))
    yield from method_sums(difference.ablating("mean"), ScoringOptions(method="eap"))
    yield patch_exactly(difference, edges[::5])
    yield run_circuits(divergence, [edges % 4 > 0])
    yield torch.tensor(generate(model, [Request(pair.clean, 2) for pair in _TRIAL_PAIRS])).float()
