"""CUDA against the CPU in float64, which the other tests hold against the slow twin."""

from functools import cache

import pytest
import torch
from accelerate import dispatch_model

import edgewise
from edgewise.engine.responses import along_samples
from edgewise.methods.experiment import Experiment
from edgewise.methods.fisher import Probes
from edgewise.models.decoder import kernels
from edgewise.models.decoder.generation import Request, generate
from edgewise.models.loading.language_model import load_model
from tests import tiny, twin
from tests.computations import METHODS, attribute, experiment, fisher

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
    pytest.mark.usefixtures("visible_gpu"),
]

LIMITS = {"float64": 1e-12, "float32": 1e-5, "bfloat16": 0.1}
# In bfloat16 a near tie may go the other way, and Fisher's random probes move with the logits. Either gives another
# draw, which is no error. So in that dtype these methods have tests of their own, on the same draws.
CHOOSING = ("generation", "joint-kl", "fisher")


@cache
def on_cuda(family, dtype):
    return load_model(tiny.hugging_face(family).cuda(), tiny.tokenizer(), dtype=dtype).transformer


@cache
def expected(family, method):
    return METHODS[method](tiny.model(family).transformer).double()


def error(found, right):
    return float((found - right).norm() / right.norm())


@pytest.mark.parametrize("dtype", LIMITS)
def test_every_method_agrees_with_the_cpu(family, dtype):
    chosen = [method for method in METHODS if dtype != "bfloat16" or method not in CHOOSING]
    errors = {method: error(METHODS[method](on_cuda(family, dtype)), expected(family, method)) for method in chosen}
    assert not {method: value for method, value in errors.items() if not value < LIMITS[dtype]}


def test_bfloat16_chooses_a_likeliest_token_and_scores_its_samples(family):
    model, right = on_cuda(family, "bfloat16"), tiny.model(family).transformer
    prompts, source = [pair.clean for pair in tiny.pairs()], tiny.model(family).source
    for prompt, reply in zip(prompts, generate(model, [Request(prompt, 4) for prompt in prompts]), strict=True):
        logits = twin.run(source, twin.embed(source, prompt + reply[:-1]))[0][-4:]
        assert (logits.amax(-1) - logits[range(4), reply]).max() < LIMITS["bfloat16"] * logits.std()
    pairs = along_samples(model, tiny.pairs(), 2, "0", 512)
    assert error(*(attribute(Experiment(m, pairs, "joint-kl", 512), 2, 2) for m in (model, right))) < LIMITS["bfloat16"]


def test_bfloat16_gives_the_fisher_scores_of_the_same_probes(family, monkeypatch):
    def scores(model):
        return fisher(experiment(model, "kl"), 2, 2)[0]

    probes, draw = [], Probes.from_signs
    monkeypatch.setattr(Probes, "from_signs", lambda *arguments: probes.append(draw(*arguments)) or probes[-1])
    right = scores(tiny.model(family).transformer)
    monkeypatch.setattr(Probes, "from_signs", lambda own, _: probes.pop(0).to(own.p))
    assert error(scores(on_cuda(family, "bfloat16")), right) < LIMITS["bfloat16"]
    assert not probes


@pytest.mark.parametrize("d_head", [8, 64, 80, 128, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fused_attention_passes_its_trial(dtype, d_head):
    assert kernels.is_fused(torch.zeros(d_head, dtype=dtype, device="cuda"), [], 1, 1)


def test_fused_attention_is_as_near_to_the_cpu_as_the_written_out(family, monkeypatch):
    def errors():
        model = on_cuda(family, "bfloat16")
        return torch.tensor([error(METHODS[name](model), expected(family, name)) for name in ("circuits", "knockouts")])

    fused = errors()
    monkeypatch.setattr(kernels, "_FUSED", set())
    assert (fused < 3 * errors()).all()


def test_a_draft_changes_no_reply(family):
    model, prompts = on_cuda(family, "float64"), [pair.clean for pair in tiny.pairs()]
    replies = generate(tiny.model(family).transformer, [Request(prompt, 5) for prompt in prompts])
    requests = [Request(prompt, 5, draft=(*replies[i][:i], 9, 9)) for i, prompt in enumerate(prompts)]
    assert generate(model, requests) == replies


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_same_work_gives_the_same_bits(family, dtype):
    assert torch.equal(*(METHODS["eap-ig"](on_cuda(family, dtype)) for _ in range(2)))


@pytest.mark.parametrize("hooks", [False, True])
@pytest.mark.parametrize("rest", ["cpu", "cuda:0"])
@pytest.mark.parametrize(
    ("family", "middle"), [("gemma2", "model.layers.1"), ("gpt2", "transformer.h.1"), ("pythia", "gpt_neox.layers.2")]
)
def test_a_model_split_between_cuda_and_the_cpu_agrees_with_the_cpu(family, middle, rest, hooks):
    source, other = tiny.hugging_face(family).to(rest), "cuda:0" if rest == "cpu" else "cpu"
    source.get_submodule(middle).to(other)
    if hooks:  # with the CPU as its main device, accelerate runs layers there rather than offloading them
        parts = {name: str(w.device) for name, module in source.named_modules() for w in module.parameters(False)}
        parts = {name: device for name, device in parts.items() if not name.startswith(middle)} | {middle: other}
        parts |= {name: rest for name, _ in source.named_modules() if name.endswith("rotary_emb")}
        dispatch_model(source, parts, main_device="cpu")
    model = load_model(source, tiny.tokenizer(), dtype="float64")
    assert (len(model.transformer.devices), model.fingerprint) == (2, tiny.model(family).fingerprint)
    for method, run in METHODS.items():
        assert error(run(model.transformer), expected(family, method)) < LIMITS["float64"], method
    assert load_model(source, tiny.tokenizer(), random_seed=0).transformer.devices == model.transformer.devices


def test_layers_that_a_device_map_offloads_to_the_cpu_are_refused(saved):
    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], 0)
    with pytest.raises(edgewise.EdgewiseError, match="offloaded"):
        load_model(saved("mistral"), device_map=device_map | {"model.layers": "cpu"})


@pytest.mark.parametrize("method", ["eap-ig", "fisher"])
@pytest.mark.parametrize("place", [{"device": "cuda"}, {"device_map": "auto"}])
@pytest.mark.parametrize(("family", "dtype"), [("gemma2", "bfloat16"), ("gpt2", "float32")])
def test_a_study_on_cuda_is_the_study_on_the_cpu(saved, family, dtype, place, method):
    ours, right = (
        edgewise.circuit("addition", saved(family), digits=2, n=8, method=method, progress=False, **options)
        for options in (place, {"device": "cpu", "dtype": "float64"})
    )
    model = ours.summary["model"]
    assert (model["device"], model["dtype"]) == ("cuda:0", dtype)
    assert model["fingerprint"] == right.summary["model"]["fingerprint"]
    assert error(*(torch.tensor(run.circuit().scores.to_numpy()) for run in (ours, right))) < LIMITS[dtype]
