"""Reading and replacing neurons, against plain hooks on the model as transformers runs it."""

from contextlib import ExitStack

import pytest
import torch

from benchmarks.census.tiny_models import tiny_model
from edgewise import EdgewiseError
from edgewise.models.decoder.neurons import neurons_of, reading, replacing
from edgewise.models.decoder.packing import PackedBatch
from edgewise.models.loading.language_model import load_model
from tests import tiny
from tests.neurons.hooks import BUILDERS, hooked, loaded, units_of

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
