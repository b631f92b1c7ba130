import pytest
import torch
from jaxtyping import TypeCheckError

from edgewise.models.decoder.generation import Request, generate
from edgewise.models.decoder.packing import PackedBatch
from tests import seams, tiny, twin

ROWS = [pair.clean for pair in tiny.pairs()]


def their_logits(model, tokens):
    with torch.no_grad():
        return model.source(torch.tensor([tokens])).logits[0]


def test_logits_equal_hugging_faces_in_a_ragged_batch(family):
    model = tiny.model(family, "float32")
    ours = model.transformer
    packed = PackedBatch(ROWS, [0] * len(ROWS), (), [len(row) for row in ROWS], ours.device)
    logits = ours.logits(ours.final_stream(ours.embed(packed.tokens, packed), packed))
    torch.testing.assert_close(logits, torch.cat([their_logits(model, row) for row in ROWS]), atol=2e-5, rtol=0)


def test_logits_equal_hugging_faces_across_a_cached_prefix(family):
    model, starts = tiny.model(family, "float32"), [5, 7, 3, 6, 4]
    ours = model.transformer
    cache = ours.prefill([row[:start] for row, start in zip(ROWS, starts, strict=True)])
    rest = [row[start:] for row, start in zip(ROWS, starts, strict=True)]
    packed = PackedBatch(rest, starts, cache, [len(row) for row in rest], ours.device)
    logits = ours.logits(ours.final_stream(ours.embed(packed.tokens, packed), packed))
    expected = [their_logits(model, row)[start:] for row, start in zip(ROWS, starts, strict=True)]
    torch.testing.assert_close(logits, torch.cat(expected), atol=2e-5, rtol=0)


def test_the_twin_is_hugging_faces_model(family):
    model = tiny.model(family)
    logits, _, _ = twin.run(model.source, twin.embed(model.source, ROWS[0]))
    torch.testing.assert_close(logits.float(), their_logits(model, ROWS[0]), atol=2e-5, rtol=0)


def test_sources_add_up_to_hugging_faces_residual_stream(family):
    model = tiny.model(family, "float32")
    ours, row = model.transformer, ROWS[0]
    packed = PackedBatch([row], [0], (), [len(row)], ours.device)
    embedding = ours.embed(packed.tokens, packed)
    sources = ours.expand(ours.run(embedding, packed)[0])
    with torch.no_grad():
        *streams, normed = model.source(torch.tensor([row]), output_hidden_states=True).hidden_states
    bias = 0
    for layer, stream in enumerate(streams):
        torch.testing.assert_close(
            sources[: ours.graph.heads_in(layer).start].sum(0) + bias, stream[0], atol=2e-5, rtol=0
        )
        attention = next(each for each in ours.sublayers if each.name == f"a{layer}")
        bias = bias + attention.out.bias
    final = ours.unembedding.program.calls[0].path
    norm = model.source.get_submodule(final) if final != "lm_head" else torch.nn.Identity()
    torch.testing.assert_close(norm(sources.sum(0) + bias), normed[0], atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "off"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("llama3", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
        *((family, {"sliding_window": 100}) for family in ("mistral", "qwen2", "qwen3", "gemma2", "gemma3")),
    ],
)
def test_the_tiny_models_settings_bite(family, off):
    with torch.no_grad():
        without = tiny.hugging_face(family, **off)(torch.tensor([ROWS[0]])).logits[0]
    assert (without - their_logits(tiny.model(family), ROWS[0])).abs().max() > 0.05


def test_a_tensor_of_the_wrong_shape_is_caught():
    """PyTorch would broadcast the one row of token ids without complaint."""
    model = tiny.model("llama").transformer
    final, tokens = torch.zeros(3, 24, dtype=torch.float64), torch.zeros(3, 2, dtype=torch.long)
    assert model.logits_of(final, tokens).shape == (3, 2)
    with pytest.raises(TypeCheckError, match="scored=3"):
        model.logits_of(final, tokens[:1])


def test_what_rows_share_is_computed_once(monkeypatch):
    model, computed = tiny.model("llama").transformer, []
    embed = type(model).embed
    monkeypatch.setattr(type(model), "embed", lambda *args: computed.append(len(args[1])) or embed(*args))
    model.prefill([(0, 5, 6, 7, 8), (0, 5, 6, 7, 9, 9), (0, 5, 3), (0, 5, 3), (0, 5)])
    assert sum(computed) == len([0, 5, 6, 7, 8, 9, 9, 3])


def test_generation_equals_one_token_at_a_time(family):
    model = tiny.model(family, "float32")
    requests = [Request(row, limit) for row, limit in zip([*ROWS, (0,)], [4, 1, 6, 2, 6, 3], strict=True)]
    for request, reply in zip(requests, generate(model.transformer, requests), strict=True):
        expected = ()
        for _ in range(request.limit):
            expected += (int(their_logits(model, request.prompt + expected)[-1].argmax()),)
        assert reply == expected


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_a_draft_changes_no_reply_and_a_right_one_takes_one_pass(family, monkeypatch):
    model, passes = tiny.model(family, "float32").transformer, []
    replies = generate(model, [Request(row, 6) for row in ROWS])
    for first in range(3):
        drafts = [(*reply[: first + i], 9, *reply[first + i + 1 :], 9)[: 7 - i] for i, reply in enumerate(replies)]
        assert generate(model, [Request(row, 6, draft=x) for row, x in zip(ROWS, drafts, strict=True)]) == replies
    seams.watch_batches(monkeypatch, passes.append)
    generate(model, [Request(row, 1) for row in ROWS])
    for_one_token = len(passes)
    assert generate(model, [Request(row, 6, draft=x) for row, x in zip(ROWS, replies, strict=True)]) == replies
    assert len(passes) == 2 * for_one_token


def test_generation_ends_at_a_stop_and_at_the_context():
    model = tiny.model("gpt2", "float32").transformer
    stopped, full = generate(model, [Request(ROWS[0], 9, lambda reply: len(reply) == 2), Request((7,) * 2046, 9)])
    assert (len(stopped), len(full)) == (2, 3)
    assert generate(model, [Request((7,) * 2046, 9, draft=full * 3)]) == [full]
