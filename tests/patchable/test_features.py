"""Sparse features are read, changed and scored as plain hooks on the Hugging Face model would have it."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import edgewise
from edgewise import EdgewiseError
from tests import tiny
from tests.patchable.coders import SIZE, Normalising, Plain, TopK, with_settings
from tests.patchable.hooks import KINDS, PROMPT, SOURCE, assert_close, both, hooked, only_at, tokens_of

pytestmark = pytest.mark.unchecked_shapes

CODERS = {"resid1": Normalising, "a1.h2": Plain, "m1": TopK, "a2": Plain}
ROWS = [
    {"clean": f"q{a}b={b}+", "corrupted": f"q{c}b={'d' * (1 + i % 3)}+", "answer": "x", "wrong_answer": "y"}
    for i, (a, b, c) in enumerate(zip("abcdefgh", "ijklmnop", "ABCDEFGH", strict=True))
]
EQUAL_ROWS = [row | {"corrupted": row["corrupted"][:5] + "+"} for row in ROWS]
QUIET = {"metric": "logit-diff", "progress": False}


def spliced(family, coders=CODERS):
    source, model = both(family)
    coders = {place: kind(source.config.hidden_size, i) for i, (place, kind) in enumerate(coders.items())}
    return source, model.with_features(coders), coders


def with_features(coder, change, x):
    """`x`, with its features changed and its error kept."""
    features = coder.features(x)
    return x + torch.einsum("tf,tfd->td", change(features.clone()) - features, coder.directions(x))


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_changing_features_equals_plain_hooks(kind):
    source, model, coders = spliced(KINDS[kind])
    assert model.logits(PROMPT).equal(both(KINDS[kind])[1].logits(PROMPT))
    donor, changes = hooked(source, tokens_of(SOURCE))[1], {"ablate": [], "patch": [], "scale": {}, "add": {}}
    for place in coders:
        changes["ablate"] += [f"{place}.f{i}" for i in range(8)]
        changes["patch"] += [f"{place}.f{i}" for i in range(8, 20)]
        changes["scale"] |= {f"{place}.f{i}": 3 for i in range(18, 26)}
        changes["add"][f"{place}.f29"] = 2

    def change(place, features):
        features[:, :8], features[:, 8:20] = 0, coders[place].features(donor[place])[:, 8:20]
        features[:, 18:26] *= 3
        features[:, 29] += 2
        seen[f"{place}.f*"] = features[positions]
        return features

    for at, positions in (None, slice(None)), ([1, -2], [1, 5]):
        seen, hooks = {}, {place: partial(with_features, coders[place], partial(change, place)) for place in coders}
        expected = hooked(source, tokens_of(PROMPT), {k: only_at(positions, f) for k, f in hooks.items()})[0]
        assert_close(model.logits(PROMPT, **changes, source=SOURCE, at=at), expected)
        assert (expected - model.logits(PROMPT)).abs().max() > 0.05
        for name, ours in model.activations(PROMPT, list(seen), **changes, source=SOURCE, at=at).items():
            assert_close(ours[positions], seen[name])


@pytest.mark.parametrize("kind", [Plain, Normalising, TopK])
@torch.no_grad()
def test_the_error_is_all_that_the_features_leave_out(kind):
    source, model, coders = spliced("gpt2", {"m1": kind})

    def rebuilt(x):
        encoded = coders["m1"].encode(x.double() if kind is TopK else x)
        return coders["m1"].decode(*encoded[:2] if kind is TopK else [encoded]).float()

    x = model.activations(PROMPT, "m1")
    assert_close(model.activations(PROMPT, "m1.error"), x - rebuilt(x))
    assert_close(model.logits(PROMPT, ablate="m1.error"), hooked(source, tokens_of(PROMPT), {"m1": rebuilt})[0])
    assert_close(*(model.logits(PROMPT, patch=names, source="y=xyzw+") for names in (["m1.f*", "m1.error"], "m1")))


def test_an_autoencoder_of_a_centred_stream_is_given_one():
    model, plain = both("gpt2")[1], Plain(24)
    x = model.activations(PROMPT, "resid2")
    centred = with_settings(Plain(24), model_from_pretrained_kwargs={"center_writing_weights": True})
    for coder, given, read in (
        (centred, None, x - x.mean(-1, True)),
        (plain, True, x - x.mean(-1, True)),
        (centred, False, x),
    ):
        found = model.with_features({"resid2": coder}, centred=given).activations(PROMPT, ["resid2.f*", "resid2.error"])
        assert_close(found["resid2.f*"], plain.encode(read))
        assert_close(found["resid2.error"], read - plain.decode(plain.encode(read)))


def difference(logits):
    return logits[-1, tokens_of("x")[1]] - logits[-1, tokens_of("y")[1]]


@pytest.mark.parametrize("family", ["gemma2", "qwen2_moe"])
def test_scores_equal_slow(family):
    source, model, coders = spliced(family)
    rows, expected = EQUAL_ROWS[:2], dict.fromkeys(coders, 0)
    for row in rows:
        with torch.no_grad():
            clean, donor = (hooked(source, tokens_of(row[key]))[1] for key in ("clean", "corrupted"))
        for place, coder in coders.items():
            x = clean[place]
            leaf = x.clone().requires_grad_()
            logits = hooked(source, tokens_of(row["clean"]), {place: lambda _, leaf=leaf: leaf})[0]
            (gradient,) = torch.autograd.grad(difference(logits), leaf)
            change = (coder.features(donor[place]) - coder.features(x)).detach()
            of_features = torch.einsum("tf,tfd,td->f", change, coder.directions(x), gradient)
            of_error = ((donor[place] - x) * gradient).sum() - of_features.sum()
            expected[place] += torch.cat([of_features, of_error[None]]) / len(rows)
    scores = model.score_features(rows, **QUIET).scores
    assert_close(torch.tensor(scores.to_numpy()).float(), torch.cat(list(expected.values())))
    assert list(scores.index[SIZE - 1 : SIZE + 2]) == ["resid1.f29", "resid1.error", "a1.h2.f0"]


@pytest.mark.parametrize(("place", "kind"), [("resid1", TopK), ("a0", Normalising)])
def test_scores_are_what_patching_gives_where_the_logits_are_linear_in_the_features(place, kind):
    """The prompts differ in length, and the model has no final norm. Fisher's estimate has a standard error of 10%."""
    model = edgewise.PatchableModel(tiny.hugging_face("no-norm", layers=1), tokenizer=tiny.tokenizer())
    model, row = model.with_features({place: kind(24)}), ROWS[1]
    linear, clean = model.score_features([row], **QUIET).scores, model.logits(row["clean"], last=1)
    changes = [model.logits(row["clean"], patch=name, source=row["corrupted"], last=1) - clean for name in linear.index]
    assert list(linear) == pytest.approx([float(difference(change)) for change in changes], abs=1e-5)
    assert linear.abs().max() > 0.01
    p = clean[0].softmax(-1)
    expected = [float(p @ (change[0] - p @ change[0]).square() / 2) for change in changes]
    fisher = model.score_features([row], metric="kl", probes=200, progress=False).scores
    assert list(fisher) == pytest.approx(expected, rel=0.3, abs=1e-9)


def test_the_top_features_are_chosen_on_some_examples_and_patched_on_the_others():
    _, model, _ = spliced("llama", {"resid1": TopK, "m1": Normalising})
    table = model.score_features(ROWS, **QUIET).evaluate(top=5)
    run = edgewise.circuit(ROWS, model, **QUIET)
    pairs = run._scores.scored()[0].record.pairs
    choosing, testing = ([ROWS[pair.index] for pair in pairs if pair.block % 2 == half] for half in (0, 1))
    chosen = model.score_features(choosing, **QUIET).top(100).filter(like=".f").index[:5]

    def mean(key, **changes):
        sources = {"source": [row["corrupted"] for row in testing]} if changes else {}
        return np.mean(list(map(difference, model.logits([row[key] for row in testing], **changes, **sources))))

    for label, names in {"top 5": chosen, "all features": "*.f*", "errors": "*.error"}.items():
        expected = (mean("clean", patch=names) - mean("clean")) / (mean("corrupted") - mean("clean"))
        assert table.moved[label] == pytest.approx(expected, abs=1e-3)
    assert (list(table.features), set(table.n)) == ([5, 2 * SIZE, 0], {len(testing)})
    assert model.score_features(run, progress=False).evaluate(5).equals(table)


def test_the_whole_tasks_scores_are_the_subtasks_by_weight():
    _, model, _ = spliced("gpt2", {"m0": Plain})
    examples = [edgewise.Example(**row) for row in ROWS]
    task = edgewise.Task("t", [edgewise.Subtask("a", examples[:3], weight=3), edgewise.Subtask("b", examples[3:])])
    result = model.score_features(task, **QUIET)
    assert np.allclose(result.scores, 0.75 * result.subtasks.a + 0.25 * result.subtasks.b)
    assert np.allclose(model.score_features(task, subtask="b", **QUIET).scores, result.subtasks.b)
    assert result.top(1).index[0] in repr(result)


class Narrowing(Plain):
    def decode(self, features):
        return super().decode(features)[:, :3]


@pytest.mark.parametrize(
    ("autoencoders", "cause"),
    [
        (Plain(24), "maps places to objects"),
        ({"m0": torch.nn.Linear(24, 24)}, "lacks `encode` or `decode`"),
        ({"m0": Plain(25)}, r"cannot encode and decode a tensor \[token, 24\]"),
        ({"m0": Narrowing(24)}, r"decodes it to \[3, 3\]"),
        ({"m*": Plain(24)}, "at one node or on the stream"),
        ({"m0.n1": Plain(24)}, "at one node or on the stream"),
        ({"resid1": with_settings(Plain(24), hook_name="blocks.1.hook_resid_post")}, "Put it at 'resid2'"),
        ({"a1": with_settings(Plain(24), hook_name="blocks.1.attn.hook_z")}, "has places for"),
        ({"m0": SimpleNamespace(encode=abs, decode=abs, cfg=SimpleNamespace(transcode=True))}, "is a transcoder"),
    ],
)
def test_an_autoencoder_that_does_not_fit_is_refused(autoencoders, cause):
    with pytest.raises(EdgewiseError, match=cause):
        both("gpt2")[1].with_features(autoencoders)


def test_what_cannot_be_scored_or_named_is_refused():
    def flat(logits, target):
        return (logits - target.clean_logits).square().sum()

    _, model, _ = spliced("gpt2", {"m0": Plain})
    frozen = SimpleNamespace(encode=torch.inference_mode()(torch.relu), decode=torch.no_grad()(torch.clone))
    for call, cause in [
        (lambda: model.with_features({"m0": frozen}).score_features(ROWS[:2], **QUIET), "No gradient passes"),
        (lambda: model.logits(PROMPT, ablate="m0.f30"), "m0.f0 to m0.f29"),
        (lambda: model.logits(PROMPT, ablate="m1.f0"), "There are autoencoders at"),
        (lambda: both("gpt2")[1].score_features(ROWS), "no features to score"),
        (lambda: model.score_features(ROWS[:2], metric=flat, progress=False), "no gradient on the clean run"),
        (lambda: model.score_features(ROWS, subtask="c"), "no subtask 'c'"),
        (lambda: model.score_features(ROWS[:1], **QUIET).evaluate(), "there are none"),
    ]:
        with pytest.raises(EdgewiseError, match=cause):
            call()
