"""Grading with drafts, and with replies that are cut short, against generating every reply whole."""

from dataclasses import replace
from functools import cache
from random import Random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import edgewise
from edgewise import Example, Prompting, Subtask, Task
from edgewise.engine.responses import respond
from edgewise.models.loading.language_model import load_model
from tests import seams, tiny

pytestmark = pytest.mark.unchecked_shapes

LINES = Prompting(template="{question} =")
CASES = {
    "bare": {},
    "stop string": {"prompting": LINES},
    "long stop string": {"prompting": Prompting(template="a {question}", separator="\n")},
    "choices": {"prompting": replace(LINES, choices=("1", "17", "a", "7"))},
    "chat": {"chat": True, "limit": 6},
    "chat with choices": {"chat": True, "limit": 6, "prompting": Prompting(choices=("1", "17", "a", "7"))},
    "chain of thought": {"prompting": replace(LINES, style="chain-of-thought"), "limit": 6},
    "merged": {"ending": "1", "start": "7"},
}
UNSETTLED = "chat", "chain of thought"


@cache
def speaker():
    """A model that writes only a few tokens, among them half of a character and the end of its reply."""
    source, tokenizer = tiny.hugging_face("llama", layers=1, tie_word_embeddings=False), tiny.tokenizer()
    tokens = [1, *tokenizer.convert_tokens_to_ids([*"17a.ĠĊÃ©", "17", "Ġ1", "50"])]
    source.lm_head.bias = torch.nn.Parameter(torch.zeros(tiny.VOCAB).index_fill(0, torch.tensor(tokens), 50))
    return load_model(source, tokenizer)


def examples(prompting, ending="", start=""):
    """Most answers are what the model writes, or nearly."""
    rng, model = Random(0), speaker()
    prompts = ["".join(rng.choices("bcdefghijk234 ", k=4)) + rng.choice("xyzw=:;-") + ending for _ in range(40)]
    written = respond(model, [Example(prompt, start + "0") for prompt in prompts], Prompting(), False, 4, 512)
    for prompt, own in zip(prompts, written, strict=True):
        said = (own.text.split() or ["1"])[0][: rng.randint(1, 4)]
        answer = rng.choice(prompting.choices or [said, said, said, said[:-1] + "7", "17"])
        space = "" if start or not own.text.startswith(" ") else " "
        yield Example(prompt, space + answer, accepted=(answer, "a") if rng.random() < 0.3 else ())


@pytest.mark.parametrize("name", CASES)
def test_grades_are_those_of_whole_replies(name, monkeypatch):
    case = {"prompting": Prompting(), "chat": False, "limit": None} | CASES[name]
    rows = list(examples(case["prompting"], case.pop("ending", ""), case.pop("start", "")))
    fast = respond(speaker(), rows, **case, batch_tokens=64, may_cut=[i % 8 > 0 for i in range(len(rows))])
    seams.plain_replies(monkeypatch, speaker().source)
    for ours, whole in zip(fast, respond(speaker(), rows, **case, batch_tokens=64), strict=True):
        assert (ours.grade.correct, ours.grade.answer is None) == (whole.grade.correct, whole.grade.answer is None)
        if not ours.cut_short:
            assert ours == whole
            continue
        assert ours.tokens == whole.tokens[: len(ours.tokens)] != whole.tokens and ours.text.endswith("…")
        assert ours.grade.answer == whole.grade.answer or ours.grade.answer.endswith("…")
    assert any(each.cut_short for each in fast) == (name not in UNSETTLED)
    assert not any(each.cut_short for each in fast[::8])
    merged = [each for each, x in zip(fast, rows, strict=True) if each.prompt != speaker().tokenizer.prompt(x.clean)]
    assert name != "merged" or any(each.cut_short for each in merged)
    assert name == "chain of thought" or {each.grade.correct for each in fast} == {True, False}


def test_a_reply_is_not_cut_within_a_run_of_bytes(monkeypatch):
    """A byte that belongs to no character makes SentencePiece read the whole run as errors, the answer included."""
    pieces = ["<s>", "q", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")
    model = load_model(tiny.hugging_face("llama", layers=1, eos_token_id=0), tokenizer)
    seams.script_replies(monkeypatch, lambda _: (*model.tokenizer.bare("é!"), pieces.index("<0xE2>")))
    cut, whole = respond(model, [Example("q", "é")] * 2, Prompting(), False, None, 512, may_cut=[True, False])
    assert cut == whole


def test_a_run_marks_what_it_cut_short_and_shows_only_whole_replies(monkeypatch):
    seams.no_figures(monkeypatch)
    rows = [replace(row, corrupted=row.clean if i < 9 else "q") for i, row in enumerate(examples(Prompting()))]
    task = Task("t", [Subtask("a", rows)])
    given = {"model": speaker().source, "tokenizer": speaker().tokenizer.inner, "progress": False}
    run, asked_for = (edgewise.circuit(task, **given, max_new_tokens=limit) for limit in (None, 5))
    cut = run.responses["cut_short"]
    assert cut[12:].any() and not cut[:12].any() and not asked_for.responses["cut_short"].any()
    assert cut.equals(run.responses["response"].str.endswith("…"))
    assert [each["prompt"] for each in run.summary["examples"]] == [row.clean for row in rows[9:12]]
    assert run.summary["subtasks"][0]["response_tokens"] == run.responses["tokens"][:8].mean()
    assert not edgewise.circuit(task, **given, examples="wrong").responses["cut_short"].any()
