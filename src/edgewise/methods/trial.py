"""Each kind of computation that scoring needs, on two tiny models, so that a device can be compared with the CPU."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from transformers import GPT2Config, LlamaConfig

from edgewise.engine.pairs import Pair
from edgewise.methods.exact import patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.methods.faithfulness import run_circuits
from edgewise.methods.scoring import method_sums
from edgewise.models.discovery import discover
from edgewise.models.generation import Request, generate
from edgewise.models.loading import random_model
from edgewise.models.transformer import Transformer
from edgewise.options.groups import ScoringOptions

# They share a prefix and differ in length, so that the cache and the padding are both used.
_PAIRS = (
    Pair(0, (1, 2, 3, 4, 5, 6), (1, 2, 3, 7, 5, 8), (9,), (10,)),
    Pair(1, (1, 2, 11, 12), (1, 2, 13, 12), (14,), (15,)),
)


@torch.inference_mode(False)
def scoring_trial(device: torch.device) -> list[Tensor]:
    # Between them, the two families have both kinds of norm, MLP and position embedding, and grouped heads.
    sizes = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    common = sizes | {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 1}
    configs = GPT2Config(**common), LlamaConfig(**common, intermediate_size=16, num_key_value_heads=1)
    models = (discover(random_model(config, torch.float32, 0), device).transformer for config in configs)
    return [result for model in models for result in _results(model)]


def _results(model: Transformer) -> Iterator[Tensor]:
    divergence, difference = (Experiment(model, _PAIRS, metric, 512) for metric in ("kl", "logit-diff"))
    edges = np.arange(model.graph.n_edges)
    yield from method_sums(divergence, ScoringOptions(method="eap-ig", steps=2), 2)
    yield from method_sums(difference.ablating("mean"), ScoringOptions(method="eap"), 2)
    yield patch_exactly(difference, edges[::5], 1)
    yield run_circuits(divergence, [edges % 4 > 0])
    yield torch.tensor(generate(model, [Request(pair.clean, 2) for pair in _PAIRS])).float()
