import copy
import gc
import itertools
import json
import re
import runpy
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import edgewise
from edgewise import EdgewiseError, Example, Subtask, Task
from edgewise.circuits.graph import transformer_graph
from edgewise.findings.track import track_findings
from edgewise.stats.estimates import Estimate, Interval
from edgewise.stats.series import NodeChange
from edgewise.studies.results import summary_from_json
from tests import seams, tiny
from tests.tracked import SMALL, lesioned_series, save, track, without_head
from tests.variants import peft


@pytest.fixture(scope="module", autouse=True)
def no_pages():
    with pytest.MonkeyPatch.context() as patch:
        seams.no_page(patch)
        yield


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    return lesioned_series(tmp_path_factory.mktemp("series"))


@pytest.fixture(scope="module")
def tracked(series, tmp_path_factory):
    return track(checkpoints=series, out=tmp_path_factory.mktemp("tracked"))


@pytest.fixture
def loaded(monkeypatch):
    """The name of each model that is loaded from here on. No earlier one may still be in memory by then."""
    names, alive, original = [], [], AutoModelForCausalLM.from_pretrained

    def load(source, *arguments, **options):
        assert all(reference() is None for reference in alive)
        found = original(source, *arguments, **options)
        model = found[0] if isinstance(found, tuple) else found
        names.append(Path(source).name)
        alive.extend(map(weakref.ref, [model, *model.parameters()]))
        return found

    def forget():
        gc.collect()
        names.clear()

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", load)
    return names, forget


def column(result, key):
    return [each[key] for each in result.summary["checkpoints"]]


def test_the_summary_names_the_zeroed_heads_and_nothing_between_copies(tracked):
    assert (
        json.loads((tracked.path / "summary.json").read_text())
        == edgewise.load(tracked.path).summary
        == tracked.summary
    )
    assert column(tracked, "name") == ["checkpoint-50", "checkpoint-500", "checkpoint-1000", "checkpoint-1500"]
    assert [changed[:1] for changed in column(tracked, "changed")] == [[], [], ["a1.h2"], ["a0.h1"]]
    assert column(tracked, "same_weights_as") == [None, "checkpoint-50", None, None]
    assert tracked.summary["arguments"]["method"] == "fisher"
    assert "a1.h2" in tracked.findings[0] and "a0.h1" in tracked.findings[0]
    assert tracked.findings[1].startswith("checkpoint-50 and checkpoint-500 have identical weights.")
    assert not any("circuit" in finding for finding in tracked.findings)
    corrected = [each["corrected"]["value"] for each in column(tracked, "likeness_to_first")]
    assert corrected[0] == corrected[1] == 1 > corrected[2] > corrected[3]
    faded = [each["node"] for each in tracked.summary["important"] if each["appears"] is None]
    assert faded == ["a0.h1"]
    # The other zeroed head was never as large as the smallest node that is left.
    shares = [dict(zip(tracked.summary["nodes"], each, strict=True)) for each in column(tracked, "shares")]
    assert 0 < max(each["a1.h2"] for each in shares) < min(filter(None, shares[-1].values()))


def test_each_checkpoint_is_an_ordinary_run_on_the_same_pairs(tracked, series):
    runs = [edgewise.load(tracked.path / folder) for folder in column(tracked, "folder")]
    assert len({tuple(run.example_scores()["prompt"]) for run in runs}) == 1
    assert column(tracked, "accuracy") == [run.responses["correct"].mean() for run in runs]
    alone = edgewise.circuit("addition", series / "checkpoint-50", method="fisher", **SMALL)
    assert runs[1].circuit().scores.equals(alone.circuit().scores)


@pytest.mark.parametrize(
    ("family", "seed", "heads", "method"),
    [
        ("gpt2", 0, ["a0.h0", "a2.h3"], "fisher"),
        ("gpt2", 1, ["a1.h1", "a0.h2"], "fisher"),
        ("llama", 2, ["a2.h0", "a0.h3"], "fisher"),
        ("llama", 3, ["a1.h3", "a0.h0"], "eap-ig"),
    ],
)
def test_a_zeroed_head_is_the_first_change_both_ways(family, seed, heads, method):
    model = tiny.hugging_face(family, seed)
    first, second = (without_head(model, head) for head in heads)
    result = track([first, model, second], tokenizer=tiny.tokenizer(), seed=seed, method=method, accuracy_n=0)
    assert [changed[0] for changed in column(result, "changed")[1:]] == heads
    assert [changes[0]["factor"]["value"] > 1 for changes in column(result, "changes")[1:]] == [True, False]


def test_rounded_weights_and_larger_logits_change_no_node():
    model = tiny.hugging_face("gpt2")
    rounded, larger = copy.deepcopy(model).bfloat16().float(), copy.deepcopy(model)
    with torch.no_grad():
        larger.transformer.ln_f.weight *= 3
    models = {"larger": larger, "model": model, "rounded": rounded}
    result = track(models, tokenizer=tiny.tokenizer(), method="eap", metric="logit-diff")
    assert column(result, "changed") == [[], [], []] and column(result, "same_weights_as") == [None] * 3
    assert column(result, "scale")[1] == pytest.approx(1 / 3, rel=1e-3)
    assert result.findings[0].startswith("From larger to rounded, no node changed beyond noise.")
    assert any("scores as a whole fell 3.0-fold" in finding for finding in result.findings)


def test_a_series_that_has_moved_on_loads_only_what_is_new_and_one_model_at_a_time(tracked, series, tmp_path, loaded):
    names, forget = loaded
    folder, out = shutil.copytree(series, tmp_path / "series"), tmp_path / "out"
    tiny.tokenizer().save_pretrained(folder)
    weights = folder / "checkpoint-1500/model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-100])
    early = track(checkpoints=folder, out=out)
    assert names == ["checkpoint-1000", "checkpoint-50", "checkpoint-500"]
    assert early.summary["notices"][0].startswith("checkpoint-1500 was left out")

    weights.write_bytes(whole)
    shutil.rmtree(folder / "checkpoint-50")
    forget()
    grown = track(checkpoints=folder, out=out)
    assert names == ["checkpoint-1500"] and grown.findings == tracked.findings
    assert "no longer in the folder" in grown.summary["notices"][0]

    shutil.copy(weights, folder / "checkpoint-1000")  # other weights under the same name
    next((out / column(grown, "folder")[1]).glob("pieces/subtask-*")).write_bytes(b"damaged")
    forget()
    changed = track(checkpoints=folder, out=out)
    assert names == ["checkpoint-1500", "checkpoint-500", "checkpoint-1000"]
    assert column(changed, "same_weights_as") == [None, "checkpoint-50", None, "checkpoint-1000"]


def test_a_checkpoint_that_an_interrupted_run_scored_stays_when_it_is_deleted(tracked, series, tmp_path, monkeypatch):
    def stop(name):
        if name == "summary.json" and next(summaries) == 3:
            raise seams.Stopped

    folder, out, summaries = shutil.copytree(series, tmp_path / "series"), tmp_path / "out", itertools.count(1)
    tiny.tokenizer().save_pretrained(folder)
    with monkeypatch.context() as patch, pytest.raises(seams.Stopped):
        seams.watch_writes(patch, stop)
        track(checkpoints=folder, out=out)
    shutil.rmtree(folder / "checkpoint-50")
    assert track(checkpoints=folder, out=out).findings == tracked.findings
    assert len(list(out.glob("pieces/*"))) == 1
    larger = track(checkpoints=folder, out=out, n=7)
    assert column(larger, "step") == [500, 1000, 1500] and "deleted before" in larger.summary["notices"][0]


def test_a_run_grows_and_another_is_refused(series, tmp_path):
    models = [series / "checkpoint-50", series / "checkpoint-1000"]
    track(models, out=tmp_path, n=3)
    assert track(models, out=tmp_path, n=4).summary["n"] == 4
    for change, cause in ({"n": 3}, "n, which there is 4"), ({"n": 4, "seed": 1}, "seed"):
        with pytest.raises(EdgewiseError, match=f"differs in: {cause}"):
            track(models, out=tmp_path, **change)
    with pytest.raises(EdgewiseError, match=r"differs in: the model .*checkpoint-1000, which this command lacks"):
        track([models[0], series / "checkpoint-1500"], out=tmp_path, n=4)


@pytest.mark.parametrize("chat", [False, True])
def test_other_special_tokens_do_not_pass_for_a_change(tmp_path, chat):
    model = tiny.hugging_face("llama")
    save(tmp_path, {"base": model, "instruct": model}, tokenizer=False)
    tiny.tokenizer(chat_template=None).save_pretrained(tmp_path / "base")
    tiny.tokenizer(bos_token="</s>", pad_token="<s>").save_pretrained(tmp_path / "instruct")
    result = track([tmp_path / "base", tmp_path / "instruct"], chat=chat, max_new_tokens=2)
    first, second = column(result, "top_edges")
    assert (
        first == second
        and f"the tokenizer of {tmp_path / ('instruct' if chat else 'base')}." in result.summary["notices"][0]
    )


def test_checkpoints_that_cannot_be_compared_are_refused(tmp_path, saved):
    shallow, odd = tiny.hugging_face("llama", num_hidden_layers=2), tiny.tokenizer()
    save(tmp_path, {"shallow": shallow})
    save(tmp_path, {"bare": shallow, "odd": shallow}, tokenizer=False)
    odd.save_pretrained(tmp_path / "odd")
    rules = json.loads((tmp_path / "odd/tokenizer.json").read_text())
    rules["model"]["vocab"] |= {"a": rules["model"]["vocab"]["b"], "b": rules["model"]["vocab"]["a"]}
    (tmp_path / "odd/tokenizer.json").write_text(json.dumps(rules))
    refusals = {
        "has 3 layers and .*shallow has 2": [saved("llama"), tmp_path / "shallow"],
        "have different nodes or edges": [saved("llama"), saved("pythia")],
        "odd has another vocabulary .* is 'b' in one and 'a'": [tmp_path / "shallow", tmp_path / "odd"],
        "None of the checkpoints has a tokenizer": [tmp_path / "bare"] * 2,
        "two or more checkpoints": saved("llama"),
        "not a int": [1, 2],
    }
    for message, models in refusals.items():
        with pytest.raises(EdgewiseError, match=message):
            track(models, n=1)


def test_examples_that_would_differ_between_checkpoints_are_refused(series):
    for options in {"examples": "correct"}, {"patching": "clean-to-clean"}, {"refine": 5}:
        with pytest.raises(EdgewiseError, match="does not apply to `track`"):
            track(checkpoints=series, **options)
    with pytest.raises(EdgewiseError, match="same examples"):
        track(checkpoints=series, metric="joint-kl")
    numbers = iter(range(100, 10**6))
    task = Task("unseeded", [Subtask("all", lambda _: Example(f"{next(numbers)}a", "x", corrupted="999b"))])
    with pytest.raises(EdgewiseError, match="got different examples"):
        track(task=task, checkpoints=series, n=1)


def test_workers_give_the_same_result(tracked, series):
    result = track([series / "checkpoint-50", series / "checkpoint-1000"], workers=1)
    assert column(result, "changed")[1] == column(tracked, "changed")[2]
    assert column(result, "shares")[1] == pytest.approx(column(tracked, "shares")[2], rel=1e-4)


@pytest.mark.parametrize("with_lora", [False, True])
def test_the_folder_that_hugging_faces_trainer_writes(tmp_path, saved, with_lora):
    model = AutoModelForCausalLM.from_pretrained(saved("llama", layers=2))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")) if with_lora else model
    rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]
    settings = TrainingArguments(tmp_path, max_steps=10, save_steps=5, learning_rate=0.01, use_cpu=True)
    Trainer(model, settings, train_dataset=rows).train()
    result = track(checkpoints=tmp_path, base=saved("llama", layers=2), n=2)
    assert column(result, "step") == [0, 5, 10] and column(result, "same_weights_as") == [None] * 3
    alone = edgewise.circuit("addition", model.eval(), tokenizer=tiny.tokenizer(), method="fisher", **SMALL | {"n": 2})
    top = column(result, "top_edges")[-1]
    assert alone.circuit().scores[list(top)].tolist() == pytest.approx(list(top.values()), rel=1e-3)


def test_many_changes_are_summed_up_by_direction_and_layer(tracked):
    def change(node, before, after):
        return NodeChange(node=node, before=before, after=after, factor=Interval(value=after / before), p_value=0)

    def directions(nodes, graph):
        summary = summary_from_json(tracked.summary)
        changed = {"graph": graph, "overall": summary.overall.model_copy(update={"nodes": nodes})}
        findings = track_findings(summary.model_copy(update=changed), "eap-ig")
        return [x for x in findings if re.match(r"\d+ nodes (fell|rose),", x)]

    fell = [change("a20.h3", 0.2, 0.1), change("m25", 0.1, 0.05), change("a1.h0", 0.002, 0.001)]
    deep, shallow = (transformer_graph(layers, 4, 8, False) for layers in (30, 12))
    assert directions([*fell, change("input", 0.01, 0.04), change("m2", 0.01, 0.02)], deep) == [
        "3 nodes fell, from 30.2% of all the scores to 15.1%, mostly in layers 20 to 25; "
        "2 nodes rose, from 2.0% of all the scores to 6.0%.",
    ]
    everywhere = [change(f"m{layer}", 0.1, 0.05) for layer in (0, 3, 6, 9, 11)]
    assert directions(everywhere, shallow) == ["5 nodes fell, from 50.0% of all the scores to 25.0%."]
    early = [change(f"m{layer}", 0.1, 0.05) for layer in range(4)]
    assert directions(early, deep)[0].endswith(", mostly in layers 0 to 3.")


def test_the_lora_example(tmp_path, saved, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example", saved("gpt2", layers=1), "2", "2"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/lora_tracking.py"), run_name="__main__")
    result = edgewise.load("runs/lora/track")
    assert column(result, "step") == [0, 1, 2] and column(result, "same_weights_as") == [None] * 3
    assert result.findings[0] in capsys.readouterr().out and column(result, "stability")[0]["value"] > 0


def test_shared_is_called_the_likeness_of_scores(tracked):
    points = [each | {"shared": Estimate(value=0.93).to_json()} for each in tracked.summary["checkpoints"]]
    text = " ".join(track_findings(summary_from_json(tracked.summary | {"checkpoints": points}), "fisher"))
    assert "The likeness of scores between subtasks went from 0.93 to 0.93." in text and "circuit" not in text


def test_a_folder_keeps_out_another_task_that_functions_draw(tmp_path):
    def task(**letters):
        def drawing(letter):
            return lambda rng: edgewise.Example(f"{rng.randrange(99)} {letter}", " 1", corrupted="0 z")

        return edgewise.Task("mine", [edgewise.Subtask(name, drawing(letter)) for name, letter in letters.items()])

    models = {step: tiny.hugging_face("gpt2", step, layers=1) for step in (0, 1)}
    options = {"tokenizer": tiny.tokenizer(), "n": 2, "out": tmp_path}
    track(models, task(a="x", b="y"), **options)
    for other in task(a="x", c="y"), task(a="x", b="w"):
        with pytest.raises(edgewise.EdgewiseError, match="holds a different run"):
            track(models, other, **options)
