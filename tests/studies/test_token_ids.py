"""Answers that are token ids are shown as text, and refused if they are another tokenizer's."""

import pytest
import torch
from transformers import AutoTokenizer

import edgewise
from edgewise import EdgewiseError
from edgewise.models.decoder.generation import log_probabilities
from tests import tiny

PYTHIA = "EleutherAI/pythia-70m"
VERBS = [
    ("The dogs in the yard", "The dog in the yard", " are", " is"),
    ("The road to the farms", "The roads to the farms", " was", " were"),
    ("The books on the shelf", "The book on the shelf", " have", " has"),
    ("The man with the bags", "The men with the bags", " is", " are"),
]


def table(tokenizer, rows):
    return [
        {"clean": a, "corrupted": b, "correct_idx": tokenizer.encode(x)[0], "incorrect_idx": tokenizer.encode(y)[0]}
        for a, b, x, y in rows
    ]


def on_tiny(command, rows, **options):
    model = tiny.model("gpt2")
    return command(table(tiny.tokenizer(), rows), model.source, tokenizer=model.tokenizer.inner, **options)


def test_another_tokenizers_ids_are_refused_and_the_models_own_are_not():
    foreign, own = (table(AutoTokenizer.from_pretrained(name), VERBS) for name in ("openai-community/gpt2", PYTHIA))
    with pytest.raises(EdgewiseError, match=r"reads 389 as ' com'.*less likely than a blind guess.*another tokenizer"):
        edgewise.circuit(foreign, PYTHIA, steps=1, progress=False)
    run = edgewise.circuit(own, PYTHIA, steps=1, progress=False)
    assert any(f"reads {own[0]['correct_idx']} as ' are'" in notice for notice in run.summary["notices"])


@pytest.mark.parametrize("command", [edgewise.circuit, edgewise.patch, edgewise.discover])
def test_every_command_shows_the_text_of_ids_and_refuses_pieces_of_words(command):
    rows = [(f"row {i} is", f"row {i} in", " 1", " 2") for i in range(10, 50)]
    notices = on_tiny(command, rows, progress=False).summary["notices"]
    assert "The answers are token ids. This model reads 258 as ' 1', 259 as ' 2'." in notices
    with pytest.raises(EdgewiseError, match="runs into the prompt's last word, as in 'row 10 isx'"):
        on_tiny(command, [(*row[:2], "x", "y") for row in rows], progress=False)


def test_an_id_that_only_pads_the_vocabulary_is_refused():
    rows = [{"clean": "a", "corrupted": "b", "correct_idx": tiny.VOCAB, "incorrect_idx": 5}]
    with pytest.raises(EdgewiseError, match="266 stands for no text"):
        edgewise.circuit(rows, tiny.hugging_face("gpt2", vocab_size=270), tokenizer=tiny.tokenizer(), progress=False)


def test_log_probabilities_are_the_models_own(family):
    model, row = tiny.model(family), (0, 40, 7, 99, 23, 8)
    expected = model.source(torch.tensor([row])).logits[0].log_softmax(-1)[range(5), list(row[1:])]
    assert log_probabilities(model.transformer, row) == pytest.approx(expected.tolist(), abs=1e-5)
