"""Prompts of different lengths, from the call to the result. Each letter is one token."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import edgewise
from edgewise import EdgewiseError, Example, Problem, Prompting, Subtask, Task
from edgewise.engine.labelled import labelled_floor, labelled_pair
from edgewise.methods.exact import patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.models.classifiers.classifier import load_classifier
from edgewise.models.loading.folders import classifier_kind
from tests import networks, tiny
from tests.computations import attribute
from tests.runs.format_1 import as_format_1

MODEL = tiny.model("llama")
GIVEN = {"tokenizer": MODEL.tokenizer.inner, "progress": False}
PROMPTS = [("ab:c,Q:", "ab:c,RST:"), ("ab:c,UVW:", "ab:c,X:"), ("abcd", "abef.abcd"), ("ghij", "gh")]
TASK = Task("t", [Subtask("s", [Example(a, "x", corrupted=b, wrong_answer="y") for a, b in PROMPTS])])


@torch.no_grad()
def own_logits(text):
    return MODEL.source(torch.tensor([MODEL.tokenizer.encode(text)])).logits[0]


def test_a_stored_run_is_evaluated_between_the_models_own_outputs(tmp_path):
    edgewise.circuit(TASK, MODEL.source, metric="logit-diff", positions=True, out=tmp_path, **GIVEN)
    found = edgewise.evaluate(edgewise.load(tmp_path), top=20, random=0, model=MODEL.source, **GIVEN)
    wrong_and_right = list(MODEL.tokenizer.bare("yx"))
    clean, corrupted = np.mean(
        [[float(own_logits(x)[-1, wrong_and_right].diff()) for x in each] for each in PROMPTS], 0
    )
    assert (found["full"], found["empty"]) == pytest.approx((clean, corrupted), abs=1e-5)


@pytest.mark.parametrize(("prompt", "source"), PROMPTS)
def test_a_patchable_model_takes_a_source_of_any_length(prompt, source):
    model = edgewise.PatchableModel(MODEL.source, tokenizer=MODEL.tokenizer.inner)
    for everything in {"keep": []}, {"patch": "input"}:
        logits = model.logits(prompt, source=source, **everything)
        assert len(logits) == len(prompt) + 1
        torch.testing.assert_close(logits[[0, 1, -1]].float(), own_logits(source)[[0, 1, -1]], atol=1e-4, rtol=0)
        assert model.generate(prompt, 3, source=source, **everything) == model.generate(source, 3)
    torch.testing.assert_close(model.logits(prompt, patch=[], source=source), model.logits(prompt))


@pytest.mark.parametrize("prompting", ["zero-shot", "chain-of-thought"])
def test_a_run_whose_prompts_were_padded_or_cut_opens_but_is_never_used_again(prompting, tmp_path):
    def padded_or_cut(pair):
        return pair | {"corrupted": ([1] * 200 + pair["corrupted"])[-len(pair["clean"]) :]}

    def score(out):
        task, options = TASK, {}
        if prompting == "chain-of-thought":
            worked = [Problem("k", "z", reasoning="So z.")]
            task, options = replace(TASK, prompting=Prompting(style=prompting, worked=worked)), {"max_new_tokens": 2}
        return edgewise.circuit(task, MODEL.source, out=tmp_path / out, **options, **GIVEN)

    old, objects = as_format_1(score("old"), padded_or_cut), {"model": MODEL.source, **GIVEN}
    for command in (
        lambda: edgewise.evaluate(old, top=20, **objects),
        lambda: edgewise.prune(old, 0.8, **objects),
        lambda: edgewise.compare([old, score("new")]),
    ):
        with pytest.raises(EdgewiseError, match="padded or cut corrupted prompts of subtask 's'"):
            command()


def test_a_classifiers_padded_floor_is_scored_again_before_it_is_compared(tmp_path):
    def padded_or_cut(pair):
        return pair | {"corrupted": (pair["corrupted"] * 9)[: len(pair["clean"])]}

    def score():
        rows = [{"text": text, "label": "012"[i % 3]} for i, text in enumerate(["ab", "cd", "ef", "gh", "ij", "kl"])]
        return edgewise.circuit(rows, source, tokenizer=networks.tokenizer(), out=tmp_path, progress=False)

    source = networks.hugging_face("bert")
    old = as_format_1(score(), padded_or_cut)
    with pytest.raises(EdgewiseError, match="padded or cut the texts of a run's floor"):
        edgewise.compare([old, old])
    new = score()
    assert len(edgewise.compare([new, new]).summary["runs"]) == 2


def classifier_and_pairs(source, mask=""):
    model = load_classifier(source.double(), classifier_kind(source), networks.tokenizer(), None, None, None, None)
    texts = [("aQ{}bc", "aRST{}bc"), ("aQRS{}b", "aT{}bcd"), ("ab{}c", "a{}bc"), ("abc{}de", "a{}"), ("aQ{}b", "aR{}b")]
    written = [[f"<s>{text.format(mask)}</s>" for text in each] for each in texts]
    rows = (Example(a, "x" if mask else "dog", corrupted=b) for a, b in written)
    pairs = [labelled_pair(model, i, row, "kl", False) for i, row in enumerate(rows)]
    return model, [pair for pair in pairs if pair != "identical"], written


@pytest.mark.parametrize(("kind", "head"), [("bert", None), ("distilbert", None), ("bert", "MaskedLM"), ("gpt2", None)])
def test_a_text_classifiers_empty_circuit_is_its_own_output_on_the_corrupted_text(kind, head):
    source = networks.hugging_face(kind, head)
    model, pairs, written = classifier_and_pairs(source, "<mask>" if head else "")
    network, tokenizer = model.network, networks.tokenizer()

    @torch.no_grad()
    def own(text):
        tokens = tokenizer.encode(text)
        logits = source(torch.tensor([tokens])).logits[0]
        return logits[tokens.index(tokenizer.mask_token_id)] if head else logits

    experiment, everything = Experiment(network, pairs, "kl", 512), np.ones(network.graph.n_edges, bool)
    (batch,) = experiment.batches()
    for side, circuit in enumerate([everything, ~everything]):
        logits = network.logits(experiment.runner_on(batch).run(circuit, batch.clean))
        torch.testing.assert_close(logits, torch.stack([own(written[pair.index][side]) for pair in batch.pairs]))


def test_an_encoders_estimates_are_the_slopes_of_its_exact_patches_and_its_path_starts_at_the_corrupted_run():
    model, pairs, _ = classifier_and_pairs(networks.hugging_face("bert"))
    experiment = Experiment(model.network, [replace(pair, wrong=(0,)) for pair in pairs], "logit-diff", 512)
    slopes = patch_exactly(experiment, np.arange(model.network.graph.n_edges), amount=1e-6) / 1e-6
    torch.testing.assert_close(attribute(experiment, None, n_blocks=1), slopes, atol=1e-6, rtol=0)
    (batch,) = experiment.batches()
    outputs, logits = batch.run_corrupted()
    torch.testing.assert_close(
        model.network.record(batch.corrupted, batch.packed, added=outputs.unmatched).logits, logits
    )


def test_an_encoder_that_pools_its_tokens_is_refused_texts_of_different_lengths():
    source = networks.hugging_face("bert")
    source.bert.pooler = MeanPooler()
    model, pairs, _ = classifier_and_pairs(source)
    assert list(Experiment(model.network, pairs[-1:], "kl", 512).batches())
    with pytest.raises(EdgewiseError, match=r"pools all of a text's tokens.*--unequal skip"):
        list(Experiment(model.network, pairs, "kl", 512).batches())
    floor = list(labelled_floor(model, ["ab", "cde", "fg", "hijk", "lmn"], 4, False))
    assert len(floor) == 2 and list(Experiment(model.network, floor, "kl", 512).batches())


class MeanPooler(torch.nn.Module):
    def forward(self, stream):
        return stream.mean(1)
