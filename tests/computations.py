"""Everything that the engine computes from a model, so that one placement or dtype can be held against another."""

from dataclasses import replace

import numpy as np
import torch

from edgewise.engine.responses import along_samples
from edgewise.methods.activations import patch_activations
from edgewise.methods.exact import patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.methods.interventions import intervene, knocked_out, run_circuits
from edgewise.methods.scoring import method_sums
from edgewise.models.decoder.generation import Request, generate
from edgewise.options.groups import ScoringOptions
from tests import tiny
from tests.tiny import log_likelihood, pairs_for


def experiment(model, metric, ablation="corrupted", batch_tokens=512):
    return Experiment(model, pairs_for(metric), metric, batch_tokens).ablating(ablation)


def in_blocks(experiment, n_blocks):
    return replace(experiment, pairs=tiny.in_blocks(experiment.pairs, n_blocks))


def attribute(experiment, steps, n_blocks):
    """The sums of `eap-ig`, or with no `steps`, of `eap`."""
    options = ScoringOptions(method="eap-ig", steps=steps) if steps else ScoringOptions(method="eap")
    return method_sums(in_blocks(experiment, n_blocks), options)[0]


def fisher(experiment, probes, n_blocks):
    """The sums of the scores and of the profiles."""
    return method_sums(in_blocks(experiment, n_blocks), ScoringOptions(method="fisher", probes=probes))


def exact(model):
    """An edge into a k and into the MLP or a v of each layer, and one into the logits."""
    destinations = [f"a{layer}.h2<k>" for layer in range(3)]
    destinations += [f"m{layer}" if f"m{layer}" in model.graph.sources else f"a{layer}.h3<v>" for layer in range(3)]
    edges = model.graph.edge_numbers(f"input->{destination}" for destination in [*destinations, "logits"])
    return patch_exactly(in_blocks(experiment(model, "kl"), 2), edges)


def circuits(model, metric, ablation):
    masks = [np.random.default_rng(0).random(model.graph.n_edges) < share for share in (0, 0.12, 0.6)]
    return run_circuits(experiment(model, metric, ablation), masks)


def knockouts(model):
    """The distances alone, since rounding can change a grade."""
    sets = [np.arange(first, model.graph.n_edges, 11) for first in range(3)]
    return intervene(experiment(model, "kl"), knocked_out, sets)[:, 0]


def activations(model):
    """Recoveries are ratios, so each is scaled back to the change in the metric that it stands for."""
    found = patch_activations(experiment(model, "kl"), tiny.model("gpt2").tokenizer)
    parts = [part.recovery for part in (found.stream, *found.heads.values())]
    return torch.from_numpy(np.hstack(parts) * (found.clean - found.corrupted))


def generation(model):
    requests = [Request(pair.clean, 1 + pair.index) for pair in tiny.pairs()]
    requests[1] = replace(requests[1], allowed=(7, 8, 9))
    requests[2:] = [replace(each, draft=(7, 8), is_enough=lambda reply: len(reply) == 4) for each in requests[2:]]
    return torch.tensor([token for reply in generate(model, requests) for token in reply])


def joint_kl(model):
    return attribute(Experiment(model, along_samples(model, tiny.pairs(), 2, "0", 512), "joint-kl", 512), 1, 2)


METHODS = {
    "eap": lambda model: attribute(experiment(model, "logit-diff"), None, 2),
    "eap, mean ablation": lambda model: attribute(experiment(model, "prob-diff", "mean"), None, 2),
    "eap-ig": lambda model: attribute(experiment(model, "kl", batch_tokens=40), 2, 2),
    "eap-ig, a function": lambda model: attribute(experiment(model, log_likelihood), 1, 2),
    "fisher": lambda model: fisher(experiment(model, "kl", batch_tokens=40), 2, 2)[0],
    "exact": exact,
    "circuits": lambda model: circuits(model, "kl", "corrupted"),
    "circuits, mean ablation": lambda model: circuits(model, "logit-diff", "mean"),
    "knockouts": knockouts,
    "activations": activations,
    "generation": generation,
    "joint-kl": joint_kl,
}
