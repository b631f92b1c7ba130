import hashlib
import json
from dataclasses import replace

import pytest
import torch

from edgewise import EdgewiseError
from edgewise.engine.batches import default_batch_tokens
from edgewise.models.decoder.tracing import trace_decoder
from edgewise.models.loading import digests
from edgewise.models.loading.language_model import load_model
from tests import tiny
from tests.computations import METHODS
from tests.elsewhere import CPU, ELSEWHERE, simulated

pytestmark = pytest.mark.unchecked_shapes

# The devices of the embedding, three blocks and the unembedding. Between them, every neighbouring pair differs.
SPLITS = {"gemma2": (CPU, ELSEWHERE, CPU, ELSEWHERE, CPU), "pythia": (ELSEWHERE, ELSEWHERE, CPU, CPU, ELSEWHERE)}
SPLITS["attention-only"] = (CPU, CPU, CPU, ELSEWHERE, ELSEWHERE)


PARTS = {
    "gemma2": ["model.embed_tokens", "model.layers", "model.norm", "model.rotary_emb"],
    "pythia": ["gpt_neox.embed_in", "gpt_neox.layers", "gpt_neox.final_layer_norm", "gpt_neox.rotary_emb"],
    "attention-only": ["embedding", "layers", "final_norm", "positions"],
}


def split(family):
    """A tiny model in float64, with its parts on two devices."""
    source, (first, *middle, last) = tiny.hugging_face(family), SPLITS[family]
    for weight in source.parameters():
        weight.data = weight.data.double()
    source.lm_head.weight = torch.nn.Parameter(source.lm_head.weight.detach().clone())
    embedding, layers, norm, positions = map(source.get_submodule, PARTS[family])
    modules = [embedding, positions, *layers, norm, source.lm_head]
    for module, device in zip(modules, [first, first, *middle, last, last], strict=True):
        module.to(device)
    return source


@pytest.mark.parametrize("family", SPLITS)
def test_a_model_on_two_devices_gives_what_it_gives_on_one(family):
    with simulated():
        model = trace_decoder(split(family)).transformer
        found = {name: method(model) for name, method in METHODS.items()}
    first, *middle, last = SPLITS[family]
    assert [each.device for each in model.sublayers if each.name.startswith("a")] == middle
    assert (model.device, model.unembedding.device, model.graph) == (first, last, tiny.model(family).transformer.graph)
    for name, method in METHODS.items():
        torch.testing.assert_close(found[name], method(tiny.model(family).transformer), atol=1e-12, rtol=0)


def test_the_simulated_device_does_not_mix_with_the_cpu():
    with simulated():
        near, far = torch.arange(3), torch.arange(3).to(ELSEWHERE)
        assert (far[near] * 2).cpu().tolist() == [0, 2, 4]
        for mixed in (lambda: near + far), (lambda: near[far]), (lambda: far.index_select(0, near)):
            with pytest.raises(RuntimeError, match=r"same device|indices should be"):
                mixed()


def test_a_model_that_was_split_by_hand_keeps_no_hook():
    with simulated():
        trace_decoder(source := split("gemma2"))
        with pytest.raises(RuntimeError, match="same device"):
            source(torch.tensor([[2, 3]]))


def test_the_batch_size_is_the_fullest_cards_and_counts_what_pytorch_has_kept(monkeypatch):
    model, cards = tiny.model("llama").transformer, [torch.device("cuda", i) for i in range(2)]

    def budget(free, kept=0):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda card: (free[card.index], 2**30))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda card: 2**20 + kept)
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda card: 2**20)
        return default_batch_tokens(model)

    monkeypatch.setattr(type(model), "devices", [CPU, *cards])
    assert budget([2**26, 2**25]) == budget([2**25, 2**27]) == budget([2**24, 2**24], 2**24) < budget([2**26, 2**26])


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("device_map", ["auto", "sequential"])
def test_a_device_map_gives_the_same_model(saved, device_map, seed):
    mapped, plain = (
        load_model(saved("gemma2"), dtype="float32", random_seed=seed, **place)
        for place in ({"device_map": device_map}, {"device": "cpu"})
    )
    assert mapped.fingerprint == plain.fingerprint
    torch.testing.assert_close(*(METHODS["eap"](model.transformer) for model in (mapped, plain)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", [None, 0])
def test_offloaded_weights_are_refused(saved, seed):
    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    with pytest.raises(EdgewiseError, match=r"such as model\.layers.* are offloaded"):
        load_model(saved("mistral"), device_map=device_map | {"model.layers": "disk"}, random_seed=seed)


def test_a_device_map_is_refused_beside_a_device_or_a_model_in_memory(saved):
    with pytest.raises(EdgewiseError, match="only one of them"):
        load_model(saved("llama"), device="cpu", device_map="auto")
    with pytest.raises(EdgewiseError, match="Give `device_map` to `from_pretrained`"):
        load_model(tiny.hugging_face("llama"), tiny.tokenizer(), device_map="auto")


def test_the_fingerprint_sees_every_weight_and_not_the_dtype(saved, monkeypatch):
    wide, narrow = (load_model(saved("gpt2"), dtype=dtype, device="cpu") for dtype in ("float32", "bfloat16"))
    assert wide.fingerprint == narrow.fingerprint
    assert narrow.checksum == narrow.fingerprint != wide.checksum
    monkeypatch.setattr(digests, "_PIECE", 500)
    whole = [weight.detach().flatten().view(torch.uint8).numpy().tobytes() for weight in narrow.source.parameters()]
    hashes = [hashlib.sha256(each[i : i + 1000]).digest() for each in whole for i in range(0, len(each), 1000)]
    layers = [[[4, 6**-0.5 / layer, None, None, False], None, -0.1588] for layer in (1, 2, 3)]
    settings = json.dumps([[1.0, None, 1e-5], *(part for layer in layers for part in layer)]).encode()
    assert replace(wide).fingerprint == hashlib.sha256(b"".join(hashes) + settings).hexdigest()
