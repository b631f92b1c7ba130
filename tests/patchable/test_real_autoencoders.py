"""Small, untrained autoencoders of SAELens and of sparsify (eai-sparsify). Each test skips without its library.

Neither is a dependency, so install them in an environment of their own. The hooks call only their own methods.
"""

import numpy as np
import pytest
import torch

import edgewise
from edgewise import EdgewiseError
from tests import tiny
from tests.patchable.hooks import PROMPT, SOURCE, assert_close, both, hooked, only_at, tokens_of

pytestmark = [pytest.mark.unchecked_shapes, pytest.mark.filterwarnings("ignore")]

WIDTH, SIZE = 24, 32


def of_saelens(kind, **settings):
    library = pytest.importorskip("sae_lens")
    config = getattr(library, f"{kind}Config")(d_in=WIDTH, d_sae=SIZE, **settings)
    return tiny.randomised(getattr(library, kind)(config))


def of_sparsify(**settings):
    library = pytest.importorskip("sparsify")
    return tiny.randomised(library.SparseCoder(WIDTH, library.SparseCoderConfig(num_latents=SIZE, k=8, **settings)))


BUILDERS = {
    "standard": lambda: of_saelens("StandardSAE"),
    "layer norm": lambda: of_saelens("StandardSAE", normalize_activations="layer_norm"),
    "rescaled": lambda: of_saelens("StandardSAE", normalize_activations="constant_norm_rescale"),
    "gated": lambda: of_saelens("GatedSAE"),
    "jump": lambda: of_saelens("JumpReLUSAE"),
    "top k": lambda: of_saelens("TopKSAE", k=8, normalize_activations="layer_norm"),
    "sparsify": of_sparsify,
    "sparsify by groups": lambda: of_sparsify(activation="groupmax"),
}


def encoded(coder, x):
    found = coder.encode(x)
    return found if torch.is_tensor(found) else torch.zeros(len(x), SIZE).scatter(1, found.top_indices, found.top_acts)


def decoded(coder, x, change):
    """What the features of `x` give once they are changed."""
    features = change(encoded(coder, x))
    is_sparsify = hasattr(coder, "num_latents")
    return coder.decode(features, torch.arange(SIZE).repeat(len(x), 1)) if is_sparsify else coder.decode(features)


@pytest.mark.parametrize("kind", BUILDERS)
@pytest.mark.parametrize("place", ["resid1", "m1"])
@torch.no_grad()
def test_changing_features_equals_plain_hooks(kind, place):
    coder, (source, plain) = BUILDERS[kind](), both("llama")
    model, donor = plain.with_features({place: coder}), hooked(source, tokens_of(SOURCE))[1][place]
    donated = encoded(coder, donor)  # not between another `encode` and its `decode`, whose scale it would replace
    assert_close(model.activations(SOURCE, f"{place}.f*"), donated)
    assert_close(model.activations(SOURCE, f"{place}.error"), donor - coder(donor)[0 if "sparsify" in kind else ...])

    def change(features):
        return torch.cat([0 * features[:, :8], donated[:, 8:24], 3 * features[:, 24:]], 1)

    hook = only_at([1, 5], lambda x: x + decoded(coder, x, change) - decoded(coder, x, torch.clone))
    names, expected = [f"{place}.f{i}" for i in range(SIZE)], hooked(source, tokens_of(PROMPT), {place: hook})[0]
    changes = {"ablate": names[:8], "patch": names[8:24], "scale": dict.fromkeys(names[24:], 3)}
    assert_close(model.logits(PROMPT, **changes, source=SOURCE, at=[1, 5]), expected)
    assert (expected - model.logits(PROMPT)).abs().max() > 0.05
    assert_close(*(model.logits(PROMPT, patch=x, source=SOURCE) for x in ([*names, f"{place}.error"], place)))


@pytest.mark.parametrize("kind", BUILDERS)
def test_scores_are_exact_where_the_metric_is_linear_in_the_features(kind):
    """With no final norm, the logits are linear in the last stream."""
    coder, source = BUILDERS[kind](), tiny.hugging_face("no-norm", layers=1)
    model = edgewise.PatchableModel(source, tokenizer=tiny.tokenizer()).with_features({"resid1": coder})
    row = {"clean": PROMPT, "corrupted": SOURCE + "z", "answer": "x", "wrong_answer": "y"}
    scores, (right, wrong) = (
        model.score_features([row], metric="logit-diff", progress=False).scores,
        tokens_of("xy")[1:],
    )
    logits = torch.cat([model.logits(PROMPT, patch=x, source=SOURCE + "z", last=1) for x in [[], *scores.index]])
    clean, *patched = (logits[:, right] - logits[:, wrong]).numpy()
    assert np.abs(scores).max() > 0.01 and list(scores) == pytest.approx(np.array(patched) - clean, abs=1e-5)


def test_saelens_says_where_it_belongs_and_whether_it_is_centred():
    settings = {
        "hook_name": "blocks.0.hook_resid_post",
        "model_from_pretrained_kwargs": {"center_writing_weights": True},
    }
    metadata = pytest.importorskip("sae_lens.saes.sae").SAEMetadata(**settings)
    coder, model = of_saelens("StandardSAE", metadata=metadata), both("gpt2")[1]
    x = model.activations(PROMPT, "resid1")
    found = model.with_features({"resid1": coder}).activations(PROMPT, "resid1.f*")
    assert_close(found, coder.encode(x - x.mean(-1, keepdim=True)))
    with pytest.raises(EdgewiseError, match="Put it at 'resid1'"):
        model.with_features({"resid0": coder})


@pytest.mark.parametrize("library", ["sparsify", "SAELens"])
def test_a_transcoder_is_refused(library):
    settings = {"d_out": WIDTH, "apply_b_dec_to_input": False}
    coder = of_sparsify(transcode=True) if library == "sparsify" else of_saelens("Transcoder", **settings)
    with pytest.raises(EdgewiseError, match="is a transcoder"):
        both("gpt2")[1].with_features({"m0": coder})
