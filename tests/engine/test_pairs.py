from dataclasses import replace

import pytest
from tokenizers import processors

from edgewise import EdgewiseError, Example
from edgewise.engine.batches import chunks
from edgewise.engine.pairs import Pair, clean_to_clean, nearest_in_length, noisy_to_clean, with_partner
from edgewise.models.loading.language_model import load_model
from tests import tiny

TOKENIZER = tiny.model("gpt2").tokenizer


def shown(tokens):
    return "|".join(TOKENIZER.inner.decode([token]) for token in tokens)


def pair(clean, answer, corrupted, wrong=None, metric="kl", unequal="align", tokenizer=TOKENIZER, **more):
    example = Example(clean, answer, corrupted=corrupted, wrong_answer=wrong, **more)
    made = noisy_to_clean(0, example, tokenizer, metric, unequal)
    return made if isinstance(made, str) else tuple(map(shown, (made.clean, made.corrupted, made.answer)))


def test_exactly_one_bos_goes_first():
    adding = tiny.tokenizer()
    adding.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    assert shown(adding.encode("a")) == "<s>|a"
    for tokenizer in TOKENIZER, replace(TOKENIZER, inner=adding):
        assert {shown(tokenizer.encode(text)) for text in ("ab", "<s>ab", "<s><s>ab")} == {"<s>|a|b"}
    model = tiny.hugging_face("gpt2")
    for without in load_model(model, adding, bos=False), load_model(model, tiny.tokenizer(bos_token=None)):
        assert shown(without.tokenizer.encode("ab")) == "a|b"


def test_prompt_and_answer_are_tokenised_together():
    assert pair("a= ", "2", "b= ", "1") == pair("a=", " 2", "b=", " 1") == ("<s>|a|=", "<s>|b|=", " 2")
    assert pair("a", " A", "b", " B") == ("<s>|a| ", "<s>|b| ", " |A")  # " A" is two tokens here
    assert pair("a17", "50", "b17", "50")[::2] == ("<s>|a", "1750")


def test_the_corrupted_prompt_goes_on_with_its_own_answer_only_if_that_is_as_long():
    assert pair("a", "xyz", "b", "uvw") == ("<s>|a|x|y", "<s>|b|u|v", "x|y|z")
    assert pair("a", "xyz", "b", "uv")[1] == pair("a", "xyz", "b")[1] == "<s>|b|x|y"


def test_logit_diff_reads_the_first_token_at_which_the_answers_differ():
    assert pair("a", "xyz", "b", "xyw", "logit-diff") == ("<s>|a|x|y", "<s>|b|x|y", "z")
    assert pair("a", " A", "b", " B", "logit-diff") == ("<s>|a| ", "<s>|b| ", "A")
    assert pair("a", "xy", "b", "xyw", "logit-diff") == "undecided"


def test_prob_diff_keeps_the_prompt_and_drops_tokens_that_start_both_kinds_of_answer():
    example = Example("a17", "50", corrupted="b17", accepted=("50", "61", "49"), rejected=("48", "30"))
    made = noisy_to_clean(0, example, TOKENIZER, "prob-diff", "align")
    assert (shown(made.clean), set(shown(made.right).split("|")), shown(made.wrong)) == ("<s>|a|17", {"50", "6"}, "3")


def test_unequal_prompts_stay_as_they_were_written():
    assert pair("abcde", "z", "axe")[:2] == ("<s>|a|b|c|d|e", "<s>|a|x|e")
    assert pair("axe", "yz", "abcde", "uv")[:2] == ("<s>|a|x|e|y", "<s>|a|b|c|d|e|u")
    assert pair("cd", "z", "abcd")[:2] == ("<s>|c|d", "<s>|a|b|c|d")
    own, partner = Pair(0, (0, 5, 6, 7), (0, 1, 1, 7), (7, 8)), Pair(1, (0, 9, 10, 11), (0, 1, 1, 1), (12,))
    assert with_partner(own, partner).corrupted == (0, 9, 10, 11, 7)
    with pytest.raises(EdgewiseError, match="corrupted prompt has no token"):
        pair("axe", "z", " ", tokenizer=replace(TOKENIZER, bos=None))
    assert pair("axe", "z", "abcde", unequal="skip") == "unequal"
    with pytest.raises(EdgewiseError, match="4 tokens and the corrupted one 6"):
        pair("axe", "z", "abcde", unequal="error")


def test_identical_pairs_are_dropped():
    assert pair("a", "xy", "a", "uv") == pair("a ", "2", "a", " 1") == "identical"


def test_the_partner_is_as_long_or_else_the_nearest_shorter_one():
    def chosen(*partners):
        return nearest_in_length((Example("abcd", "z", corrupted=p) for p in partners), TOKENIZER, "kl").corrupted

    assert chosen("xxxxx", "abcd", "xxxx", "yyyy") == "xxxx"
    assert chosen("xxxxx", "x", "xx") == "xx"
    assert chosen("xxxxxxx", "xxxxx") == "xxxxx"


def test_clean_to_clean_sets_the_response_against_pads():
    made = clean_to_clean(0, TOKENIZER.encode("q"), (*TOKENIZER.bare("no"), 1), TOKENIZER)
    assert list(map(shown, (made.clean, made.corrupted, made.answer))) == ["<s>|q|n|o", "<s>|q|</s>|</s>", "n|o|</s>"]
    assert clean_to_clean(0, TOKENIZER.encode("q"), (1,), TOKENIZER) == "identical"


def test_batches_are_few_and_even():
    assert [len(chunk) for chunk in chunks(range(11), lambda item: 10, 100)] == [6, 5]
    assert list(chunks("ab", lambda item: 500, 100)) == [["a"], ["b"]]


def test_an_answer_that_merges_with_the_prompt_never_shifts_one_prompt_against_the_other():
    assert pair("a17", "45", "b17", "50") == ("<s>|a|17|4", "<s>|b|17|4", "4|5")
    assert pair("a17", "50", "b17", "45") == ("<s>|a", "<s>|b", "1750")
    assert pair("a17", "45", "b17", "50", "logit-diff") == ("<s>|a", "<s>|b", "17")
    merging, clear = (Example("a17", answer, corrupted="b17") for answer in ("50", "45"))
    assert [noisy_to_clean(0, e, TOKENIZER, "kl", "align").merged for e in (merging, clear)] == [True, False]
    assert nearest_in_length([merging, clear], TOKENIZER, "kl") == clear
