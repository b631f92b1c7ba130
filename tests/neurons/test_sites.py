"""Reading and replacing neurons, against plain hooks on the model as transformers runs it."""

from contextlib import ExitStack

import pytest
import torch

import edgewise
from benchmarks.census.tiny_models import tiny_model
from edgewise import EdgewiseError
from edgewise.models.decoder.neurons import neurons_of, reading, replacing
from edgewise.models.decoder.packing import PackedBatch
from edgewise.models.loading.language_model import load_model
from tests import tiny
from tests.neurons.hooks import BUILDERS, ROWS, hooked, loaded, units_of

pytestmark = pytest.mark.unchecked_shapes

CLEAN, CORRUPTED = (0, 40, 41, 42, 43, 44), (0, 50, 51, 52, 53, 44)


@pytest.mark.parametrize("kind", BUILDERS)
@torch.no_grad()
def test_replacing_neurons_at_some_tokens_equals_plain_hooks(kind):
    source, model = loaded(kind).source, loaded(kind).transformer
    neurons, units = neurons_of(model), units_of(source)
    assert neurons.names.all() == list(units)
    where = torch.rand(2, len(CLEAN), len(units), generator=torch.Generator().manual_seed(0)) < 0.4
    packed = PackedBatch([CLEAN], [0], (), [2], model.device)
    with reading(model, packed, neurons.sites) as donor:
        model.run(model.embed(torch.tensor(CORRUPTED), packed), packed)
    clean = model.embed(packed.tokens, packed).expand(2, -1, -1)
    with ExitStack() as contexts:
        for half in torch.arange(len(units)) % 2 == 0, torch.arange(len(units)) % 2 == 1:
            masks = {site: (where & half)[..., site.span] for site in neurons.sites}
            contexts.enter_context(replacing(model, packed, donor, masks))
        ours = model.logits(model.final_stream(clean, packed))
    untouched, values = hooked(source, CLEAN)[0][-2:], hooked(source, CORRUPTED)[1]
    for variant, mask in zip(ours, where, strict=True):
        expected = hooked(source, CLEAN, values, mask)[0][-2:]
        torch.testing.assert_close(variant, expected, atol=1e-4, rtol=1e-4)
        assert (expected - untouched).abs().max() > 1e-2
    for name in list(units)[::7]:
        site, number = neurons.locate(name)
        torch.testing.assert_close(donor[site].of(number)[-2:], values[name][-2:], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.logits(model.final_stream(clean[0], packed)), untouched, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "mend"), [("m1.n96", "m1.n0 to m1.n95"), ("m2.n0", "m0.n0 to m1.n95"), ("m1.n01", "m1.n0 to m1.n95")]
)
def test_a_name_that_is_no_neuron_is_refused(name, mend):
    with pytest.raises(EdgewiseError, match=mend):
        neurons_of(loaded("dense").transformer).locate(name)


def test_a_gate_has_no_neurons():
    """Here a linear module mixes the MLP's input, so the shared expert's gate reads another one's output."""
    source = tiny_model("qwen4_exp_text")
    names = neurons_of(load_model(source, tiny.tokenizer(), dtype="float32").transformer).names
    assert names.all() == list(units_of(source))


@pytest.mark.parametrize(("family", "weights"), [("llama4_text", "experts.down_proj"), ("dbrx", "experts.mlp.w2")])
def test_experts_that_are_called_or_stored_in_another_way_are_neurons_too(family, weights):
    source = tiny_model(family)
    model, close = edgewise.PatchableModel(source, tokenizer=tiny.tokenizer()), {"atol": 1e-4, "rtol": 1e-4}
    by_node, by_neuron = (model.logits("abcd", patch=name, source="axyzw") for name in ("m0", "m0.n*"))
    torch.testing.assert_close(by_neuron, by_node, **close)

    run = edgewise.circuit(ROWS[:4], model, metric="logit-diff", method="eap", neurons=True, progress=False)
    scores = run.circuit()
    for mlp in "m0", "m1":
        of_edges = scores.scores.filter(regex=f"^{mlp}->").sum()
        assert scores.neuron_scores.filter(like=f"{mlp}.").sum() == pytest.approx(of_edges, rel=1e-3)

    whole, ablated = model.logits("abcdefgh"), model.logits("abcdefgh", ablate="m0.n1")
    path, weight = next(each for each in source.named_parameters() if each[0].endswith(weights))
    n_experts = source.get_submodule(path[: path.index("experts")] + "experts").num_experts
    weight.data.view(n_experts, -1)[1] = 0
    expected = source(torch.tensor([[0, *tiny.tokenizer().encode("abcdefgh")]])).logits[0].detach()
    torch.testing.assert_close(ablated, expected, **close)
    assert (ablated - whole).abs().max() > 1e-2


def test_neurons_that_were_not_found_are_never_passed_over():
    model = edgewise.PatchableModel(tiny_model("jetmoe"), tokenizer=tiny.tokenizer())
    for call in lambda: model.logits("a", ablate="m*.n*"), lambda: edgewise.explain("a", model, neurons=True):
        with pytest.raises(EdgewiseError, match="were not found"):
            call()
