"""Weights and activations are freed when their last user is done, and do not wait for Python's garbage collector."""

import gc

import pytest
import torch

import edgewise
from edgewise.models.loading.language_model import load_model
from tests import tiny


@pytest.mark.parametrize(("family", "method"), [("gpt2", "eap-ig"), ("gemma2", "fisher")])
def test_a_study_leaves_no_tensor_in_a_cycle(family, method, saved):
    def study():
        edgewise.circuit("addition", saved(family), method=method, n=2, digits=1, shots=0, verify=1, progress=False)

    study()  # the first one imports modules, which leaves cycles of its own
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        study()
        gc.collect()
        assert not [x.shape for x in gc.garbage if isinstance(x, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_loaded_model_keeps_no_activation_of_its_check(has_hook):
    """The check crosses the sliding window by 8 tokens. With a hook, the fingerprint is of the check's logits too."""
    source, length = tiny.hugging_face("gemma3", sliding_window=93), 101
    if has_hook:
        source.model.layers[0].mlp.register_forward_hook(lambda _, __, y: 2 * y)
    model = load_model(source, tiny.tokenizer())
    gc.collect()
    sizes = {x.untyped_storage().nbytes() for x in gc.get_objects() if type(x) is torch.Tensor and x.is_cpu}
    assert 4 * length * length in sizes  # a mask, which shows that the check had this length
    assert not sizes & {4 * length * width for width in (model.transformer.d_model, model.transformer.vocab)}
