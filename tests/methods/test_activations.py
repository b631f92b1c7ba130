import numpy as np
import pytest
import torch

from edgewise.engine.pairs import Pair
from edgewise.findings.circuit import highest_head
from edgewise.methods.activations import patch_activations
from edgewise.methods.experiment import Experiment
from tests import tiny

PAIRS = [
    Pair(0, (0, 5, 9, 7, 8, 3), (0, 5, 4, 7, 6, 3), (11,), (12,)),
    Pair(1, (0, 5, 20, 21), (0, 5, 22, 21), (13,), (14,), cluster=1),
    Pair(2, (0, 30, 31, 32, 33), (0, 34, 31, 32, 35), (15,), (11,), cluster=2),
]


@torch.no_grad()
def by_hooks(model, module, pair, places, columns=slice(None)):
    """The logit difference of Hugging Face's corrupted run, with the clean run's input to `module` at `places`."""
    seen = []

    def swap(module, inputs):
        seen.append(inputs[0].clone())
        seen[-1][0, places, columns] = seen[0][0, places, columns]
        return seen[-1], *inputs[1:]

    with module.register_forward_pre_hook(swap):
        logits = [model(torch.tensor([row]), use_cache=False).logits[0, -1] for row in (pair.clean, pair.corrupted)]
    return float(logits[1][pair.answer[0]] - logits[1][pair.wrong[0]])


@pytest.mark.parametrize(
    ("family", "blocks", "out"),
    [
        ("attention-only", "layers", "out"),
        ("gpt2", "transformer.h", "attn.c_proj"),
        ("pythia", "gpt_neox.layers", "attention.dense"),
        ("gemma2", "model.layers", "self_attn.o_proj"),
    ],
)
@pytest.mark.parametrize("batch_tokens", [8, 512])
def test_recoveries_are_those_of_hooks_on_the_model_itself(family, blocks, out, batch_tokens):
    model = tiny.model(family)
    found = patch_activations(Experiment(model.transformer, PAIRS, "logit-diff", batch_tokens), model.tokenizer)
    layers, d_head = model.source.get_submodule(blocks), model.transformer.sublayers[0].d_head

    def metric(module, places, columns=slice(None)):
        return np.array([by_hooks(model.source, module, pair, places(pair), columns) for pair in PAIRS])

    clean, corrupted = metric(layers[0], lambda pair: slice(None)), metric(layers[0], lambda pair: [])
    assert (found.clean, found.corrupted) == pytest.approx((clean.mean(), corrupted.mean()), abs=1e-5)
    assert found.positions == [-4, -3, -2, -1]
    places = {
        "swap": lambda pair: [i for i, token in enumerate(pair.clean) if token != pair.corrupted[i]],
        "prediction": lambda pair: [-1],
    }
    gain = (clean - corrupted).mean()
    stream = [[metric(layer, lambda pair, at=at: [at]) for at in found.positions] for layer in layers]
    np.testing.assert_allclose(np.multiply(found.stream.recovery, gain), (stream - corrupted).mean(-1), atol=1e-5)
    for name, where in places.items():
        columns = [slice(h * d_head, (h + 1) * d_head) for h in range(4)]
        heads = [[metric(layer.get_submodule(out), where, own) for own in columns] for layer in layers]
        ours = np.multiply(found.heads[name].recovery, gain)
        np.testing.assert_allclose(ours, (heads - corrupted).mean(-1), atol=1e-5)


def test_the_one_swapped_token_recovers_everything_with_no_error():
    model = tiny.model("llama")
    pairs = [Pair(i, (0, 5 + i, 9, 7), (0, 20 + i, 9, 7), (11,), (12,), cluster=i) for i in range(4)]
    stream = patch_activations(Experiment(model.transformer, pairs, "logit-diff", 512), model.tokenizer).stream
    np.testing.assert_allclose([stream.recovery[0], stream.error[0]], [[1, 0, 0], [0, 0, 0]], atol=1e-9)
    assert min(stream.error[1]) > 0


def test_the_highest_head_is_found_among_layers_of_unequal_size():
    assert highest_head([[0.1], [0.2, 0.3, 0.9], [0.9, 0.5]]) == (1, 2)
