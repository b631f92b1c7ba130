"""Tokenising many texts at once, against one at a time."""

import pytest

import edgewise
from edgewise.engine.pairs import noisy_to_clean, texts_to_encode
from edgewise.models import tokenizer as tokenizer_module
from edgewise.models.tokenizer import Tokenizer
from edgewise.tasks.examples import Example
from tests import tiny

EXAMPLES = [Example(f"{i} + é = ", str(i), corrupted=f"{i + 1} + e = ", wrong_answer=str(i + 1)) for i in range(20)]


def tokenizer_of(inner):
    return Tokenizer(inner, inner.bos_token_id, frozenset(), len(inner))


def pairs(tokenizer, examples, metric):
    return [noisy_to_clean(0, example, tokenizer, metric, "align") for example in examples]


@pytest.mark.parametrize("at_once", [1, 100, 100_000])
@pytest.mark.parametrize("metric", ["kl", "logit-diff"])
def test_the_pairs_are_the_same_and_no_prompt_is_encoded_by_itself(monkeypatch, metric, at_once):
    monkeypatch.setattr(tokenizer_module, "_CHARACTERS_AT_ONCE", at_once)
    right, tokenizer = pairs(tokenizer_of(tiny.tokenizer()), EXAMPLES, metric), tokenizer_of(tiny.tokenizer())
    vars(tokenizer)["_cached_encode"] = lambda text: pytest.fail(f"{text!r} was encoded by itself.")
    assert pairs(tokenizer, tokenizer.reading_ahead(EXAMPLES, lambda x: texts_to_encode(x, metric)), metric) == right
    assert not tokenizer._read_ahead


def test_a_long_text_is_given_back_before_the_next_is_read():
    texts = iter(["a" * tokenizer_module._CHARACTERS_AT_ONCE, "b"])
    next(tokenizer_of(tiny.tokenizer()).reading_ahead(texts, lambda text: [text]))
    assert list(texts) == ["b"]


def test_a_tokenizer_with_its_own_steps_reads_each_text_by_itself():
    inner = tiny.tokenizer()

    class Reversing(type(inner)):
        def encode(self, text, **options):
            return super().encode(text, **options)[::-1]

    right, inner.__class__ = tuple(inner.encode("xyz", add_special_tokens=False)[::-1]), Reversing
    tokenizer = tokenizer_of(inner)
    assert list(map(tokenizer.bare, tokenizer.reading_ahead(["xyz"], lambda text: [text]))) == [right]


def test_a_study_encodes_few_of_its_prompts_by_themselves(monkeypatch):
    inner, alone = tiny.tokenizer(), []
    encode = inner.encode
    monkeypatch.setattr(inner, "encode", lambda text, **options: alone.append(text) or encode(text, **options))
    rows = [{"clean": f"Is {i} odd?", "corrupted": f"Is {i + 1} odd?", "answer": " no"} for i in range(20, 80, 2)]
    edgewise.circuit(rows, tiny.hugging_face("llama", layers=1), tokenizer=inner, steps=1, progress=False)
    assert 0 < sum("odd" in text for text in alone) < len(rows) / 2
