"""A cache that is put together from earlier runs, against running each row whole."""

import pytest
import torch

import edgewise
from edgewise.models.decoder.generation import Request, generate
from edgewise.models.decoder.packing import PackedBatch
from edgewise.models.decoder.transformer import Transformer
from tests import tiny, twin

START = tuple(range(10, 18))
ANSWERED = [(*START, 3, 4, 5, 6), (*START, 3, 7, 8), (*START, 9, 9)]
LATER = [(*START, 3, 4), (*START, 3, 7, 2, 2, 2), (*START, 9, 5, 5), (*START, 9, 5, 6), START[:5], (0, 1, 2), ()]


@pytest.fixture
def prefilled(monkeypatch):
    """The number of tokens in each batch that is run only for its cache."""
    counts, extend = [], Transformer.extend_cache

    def counting(model, packed):
        if not len(packed._scored):
            counts.append(len(packed.tokens))
        return extend(model, packed)

    monkeypatch.setattr(Transformer, "extend_cache", counting)
    return counts


def answer(model):
    generate(model, [Request(row, 1) for row in ANSWERED])


@pytest.mark.parametrize("rows", [LATER, LATER[:4], LATER[:1]])
def test_kept_and_new_tokens_give_the_logits_of_whole_rows(family, rows):
    model, source = tiny.model(family).transformer, tiny.model(family).source
    with model.kept.keeping(lambda: 10**9):
        answer(model)
        packed = PackedBatch(
            [(7, 8)] * len(rows), list(map(len, rows)), model.prefill(rows), [2] * len(rows), model.device
        )
    logits = model.logits(model.final_stream(model.embed(packed.tokens, packed), packed))
    expected = [twin.run(source, twin.embed(source, (*row, 7, 8)))[0][-2:] for row in rows]
    torch.testing.assert_close(logits, torch.cat(expected), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("n_kept", "later"), [(13, [6]), (8, [10]), (0, [8, 10])])
def test_as_much_is_kept_as_there_is_room_for(prefilled, n_kept, later):
    model = tiny.model("llama").transformer
    room = n_kept * model.prefixes().with_rows([(0,)]).n_bytes + 1
    with model.kept.keeping(lambda: room):
        prefilled.clear()
        answer(model)
        model.prefill(LATER[:4])
    assert prefilled == [8, 5, *later]
    assert not model.prefixes().nodes


def test_what_is_kept_is_dropped_when_its_room_shrinks():
    model, room = tiny.model("llama").transformer, [10**9]
    with model.kept.keeping(lambda: room[0]):
        answer(model)
        assert len(model.prefixes().nodes) == 13
        room[0] = 100
        assert not model.prefixes().nodes


def test_scoring_runs_no_shot_that_accuracy_ran(prefilled):
    model, totals = tiny.model("llama"), []
    options = {"tokenizer": model.tokenizer.inner, "digits": 1, "n": 4, "steps": 1, "progress": False}
    for accuracy_n in 0, 4:
        prefilled.clear()
        edgewise.circuit("addition", model.source, accuracy_n=accuracy_n, batch_tokens=4096, **options)
        totals.append(sum(prefilled))
    assert 0 < totals[1] - totals[0] <= 4 * len("9 + 9 =")
