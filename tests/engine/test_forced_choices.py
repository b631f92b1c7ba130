"""A forced reply sets the choices against each other as the tokens that would follow the prompt."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from edgewise import Example, Prompting
from edgewise.engine.responses import respond
from edgewise.models.loading.language_model import load_model
from tests import tiny

PROMPTS = [f"{a}{b}:" for a in "abcde" for b in "uvwxyz"]


def sentencepiece():
    """As Llama-2's, it starts every text with a space, whether or not the text has one."""
    vocab = ["<s>", "</s>", "▁", ":", *"abcdeuvwxyz", "▁x", "▁y"]
    inner = Tokenizer(models.BPE({token: i for i, token in enumerate(vocab)}, [("▁", "x"), ("▁", "y")]))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize(
    ("tokenizer", "end", "answer", "choices", "chat", "read", "tokens"),
    [
        (tiny.tokenizer, "", " 1", ("1", "2"), False, "", ["Ġ1", "Ġ2"]),
        (tiny.tokenizer, " ", "1", ("1", "2"), False, "", ["Ġ1", "Ġ2"]),
        (tiny.tokenizer, "", " 1", (" 1", " 2"), False, "", ["Ġ1", "Ġ2"]),
        (tiny.tokenizer, "", " 3", ("3", "4"), False, " ", ["3", "4"]),  # the space is a token of its own
        (tiny.tokenizer, "\n", "1", ("1", "2"), False, "\n", ["1", "2"]),
        (tiny.tokenizer, "", "1", (" 1", " 2"), True, "", ["1", "2"]),
        (tiny.tokenizer, "1", "7", ("7", "8"), False, "1", ["7", "8"]),  # "17" is one token
        (sentencepiece, "", " x", ("x", "y"), False, "", ["▁x", "▁y"]),
        (sentencepiece, "", "x", ("x", "y"), False, "", ["x", "y"]),
    ],
)
def test_choices_are_spaced_as_the_answer_is(tokenizer, end, answer, choices, chat, read, tokens):
    model = load_model(tiny.hugging_face("llama"), tokenizer())
    allowed = model.tokenizer.inner.convert_tokens_to_ids(tokens)
    with torch.no_grad():
        rows = [torch.tensor([model.tokenizer.encode(prompt + read)]) for prompt in PROMPTS]
        best = [int(model.source(row).logits[0, -1, allowed].argmax()) for row in rows]
    examples = [Example(prompt + end, answer) for prompt in PROMPTS]
    responses = respond(model, examples, Prompting(choices=choices, forced=True), chat, None, 512)
    assert [r.prompt for r in responses] == [tuple(row[0].tolist()) for row in rows]
    assert [(r.tokens, r.grade.correct) for r in responses] == [((allowed[i],), i == 0) for i in best]
