"""Greater-than on a tokenizer that groups digits in threes, as Llama 3's does."""

import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

import edgewise
from tests import seams, tiny
from tests.runs.format_1 import as_format_1
from tests.runs.rig import assert_same

NUMBERS = [f"{n:0{width}}" for width in (1, 2, 3) for n in range(10**width)]
PIECES = ["<s>", *NUMBERS, *" ", *map(chr, range(65, 123))]


@pytest.fixture(scope="module")
def objects():
    inner = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(PIECES)}))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Split(Regex(r"\d{1,3}|."), "isolated"), decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="<s>")
    return {"model": tiny.hugging_face("llama", layers=1, vocab_size=len(PIECES)), "tokenizer": tokenizer}


def study(objects, **options):
    return edgewise.circuit("greater-than", **objects, n=2, steps=1, progress=False, **options)


def test_the_scored_tokens_are_those_of_whole_years(objects):
    run, tokenizer = study(objects), objects["tokenizer"]
    for record in seams.stored(run):
        assert len(record.pairs) == 2
        for pair, response in zip(record.pairs, record.responses, strict=True):
            text, century = response.prompt[:-2], response.prompt[-2:]
            start = int(next(word for word in text.split() if word.isdecimal())[2:])
            assert pair.clean == (0, *tokenizer.encode(text))
            assert tokenizer.decode(pair.corrupted[1:]) == text.replace(f"{century}{start:02}", f"{century}01")
            later = [f"{century}{decade}" for decade in range(10) if 10 * decade > start]
            earlier = [f"{century}{decade}" for decade in range(10) if 10 * decade + 9 <= start]
            assert [[PIECES[token] for token in side] for side in (pair.right, pair.wrong)] == [later, earlier]
    assert edgewise.evaluate(run, 5, progress=False)


@pytest.mark.parametrize("metric", ["prob-diff", "kl"])
def test_the_response_completes_the_century_in_the_tokenizers_own_tokens(objects, metric):
    for response in seams.stored(study(objects, metric=metric, max_new_tokens=1))[0].responses:
        text, century = response.prompt[:-2], response.prompt[-2:]
        row = [0, *objects["tokenizer"].encode(text)]
        for allowed in [i for i, piece in enumerate(PIECES) if piece.startswith(century)], range(len(PIECES)):
            logits = objects["model"](torch.tensor([row])).logits[0, -1]
            row.append(max(allowed, key=logits.__getitem__))
        assert response.prompt + response.response == objects["tokenizer"].decode(row, skip_special_tokens=True)


def test_a_run_whose_prompts_ended_inside_a_token_is_not_used_again(objects, tmp_path, monkeypatch):
    def with_the_century(pair):
        century = PIECES.index(PIECES[pair["right"][0]][:2])
        return pair | {side: [*pair[side], century] for side in ("clean", "corrupted")}

    seams.no_page(monkeypatch)
    first = study(objects, metric="prob-diff", out=tmp_path)
    with pytest.raises(edgewise.EdgewiseError, match="end inside a number"):
        edgewise.evaluate(as_format_1(first, with_the_century), 5, **objects, progress=False)
    assert_same(study(objects, metric="prob-diff", out=tmp_path), first)
