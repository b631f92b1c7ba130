"""Each recipe on a tiny random model of the paper's own family."""

import json
from pathlib import Path

import numpy as np
import pytest

import edgewise as library

pytestmark = pytest.mark.usefixtures("few_figures")

SMALL = ["--quick", "--steps", 1, "--out", "run"]


def result():
    found = library.load("run").summary
    assert "neither confirm nor refute" in found["findings"][1]
    assert found["claims"][0]["verdict"] in Path("run/report.html").read_text()
    return found


def test_addition(edgewise, saved):
    model = saved("gemma2")  # deep enough that 200 edges are not all of it
    edgewise("reproduce", "addition", "--model", model, "--digits", 3, "--n", 6, "--accuracy-n", 8, *SMALL)
    found, grid = result(), library.load("run/digits")
    assert [(s["n"], s["accuracy_n"]) for s in found["subtasks"]] == [(6, 8)] * 9
    assert found["circuits"] == {name: grid.circuit(name).top(200).edges for name in ("3+3", "2+2", "2+3")}
    assert len({frozenset(edges) for edges in found["circuits"].values()}) == 3
    swapped, neighbours = found["tables"]
    assert [row[0] for row in swapped["rows"]] == ["1+2 and 2+1", "1+3 and 3+1", "2+3 and 3+2"]
    assert swapped["rows"][1][1].startswith(f"{grid.dissociation.loc['1+3', '3+1']:z.2f}")
    assert swapped["rows"][1][3].startswith(f"{grid.similarity.loc['1+3', '3+1']:.2f}")
    assert len(neighbours["rows"]) == 12
    assert list(library.load("run/carry").subtasks.index) == ["no-carry", "carry"]
    # A model that gets nothing right can bear out no claim about accuracy.
    assert {c["verdict"] for c in found["claims"] if "ccuracy" in c["claim"]} == {"could not be told"}


@pytest.mark.usefixtures("no_attention_patterns")
@pytest.mark.parametrize(
    ("recipe", "sizes", "said"),
    [
        ("addition", ["--digits", 3], "mean D"),
        ("boolean", ["--max-length", 3, "--max-depth", 1], "across"),
        ("chain-of-thought", ["--max-new-tokens", 2], "Beyond the floor and the noise, the likeness is"),
    ],
)
def test_a_recipe_by_fisher_scores(edgewise, saved, recipe, sizes, said):
    flags = ["--quick", "--method", "fisher", "--n", 4, "--accuracy-n", 2, "--out", "run"]
    edgewise("reproduce", recipe, "--model", saved("llama", layers=1), *sizes, *flags)
    found = result()
    assert any(said in claim["measured"] for claim in found["claims"])
    assert "--method fisher" in Path("run/report.html").read_text()
    if recipe == "boolean":
        assert found["contrasts"]["not-and"] == library.load("run/not-and").summary["contrast"]["shared"]


def test_numpys_numbers_are_stored_as_pythons(saved, tmp_path):
    sizes = dict(zip(("digits", "n", "accuracy_n", "steps"), np.array([3, 2, 2, 1]), strict=True))
    library.reproduce("addition", saved("gemma2", layers=1), quick=True, out=tmp_path / "run", progress=False, **sizes)
    assert library.load(tmp_path / "run").summary["arguments"].items() >= sizes.items()


def test_boolean(edgewise, saved):
    flags = ["--max-length", 4, "--max-depth", 1, "--n", 4, "--accuracy-n", 6]
    edgewise("reproduce", "boolean", "--model", saved("phi", layers=1), *flags, *SMALL)
    found, contrast = result(), library.load("run/not-and").summary["contrast"]
    assert [row[0] for row in found["tables"][0]["rows"]] == ["not", "not-and", "not-and-or"]
    assert (contrast["a"], contrast["b"]) == tuple([f"length {n}, depth {d}" for n in (3, 4)] for d in (0, 1))
    assert found["tables"][0]["rows"][1][4].startswith(f"{contrast['across']['value']:.2f}")
    assert {c["verdict"] for c in found["claims"] if "stability" not in c["claim"]} == {"could not be told"}
    assert any("left out" in notice for notice in found["notices"])


@pytest.mark.usefixtures("no_attention_patterns")
@pytest.mark.parametrize("family", ["llama3", "gemma2"])
def test_chain_of_thought(edgewise, saved, family):
    flags = ["--n", 2, "--max-new-tokens", 4]
    if family == "gemma2":
        examples = [{"input": f"Is {i} odd?", "target": "yes" if i % 2 else "no"} for i in range(40)]
        Path("odd.json").write_text(json.dumps({"examples": examples}))
        Path("odd.txt").write_text(
            "Say.\n\nQ: Is 99 odd?\nA: Let's think step by step. It ends in 9. So the answer is yes."
        )
        flags += ["--data", "odd.json", "--worked", "odd.txt", "--chat"]
    edgewise("reproduce", "chain-of-thought", "--model", saved(family, layers=1), *flags, *SMALL)
    found = result()
    assert [(run["subtasks"], run["response_tokens"] <= 4) for run in found["runs"]] == [(5, True)] * 6
    assert found["tables"][0]["rows"][0][:2] == ["chain-of-thought, clean-to-clean", "few-shot, clean-to-clean"]
    prompts = library.load("run/chain-of-thought-noisy-to-clean").responses["prompt"]
    assert prompts.str.contains("It ends in 9.*\\[assistant\\]", flags=16).all() == (family == "gemma2")
    assert any("No answer was found" in notice for notice in found["notices"])
    low, *others = found["notices"]
    assert low.startswith("Accuracy is low in every run") and "--forced" not in str(others)
    assert not [notice for notice in others if "Accuracy" in notice and notice not in found["placed"]]
    assert len({notice.partition(": ")[2] or notice for notice in others}) == len(others)
    assert not [notice for notice in others if notice.count("-to-clean") == 6]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["subtraction"], "Unknown recipe"),
        (["boolean", "--digits", 3], "digits does not apply"),
        (["addition", "--digits", 2], "3 digits or more"),
        (["addition", "--accuracy-n", 0], "cannot be 0"),
        (["chain-of-thought", "--data", "missing.json"], "is not a file"),
        (["addition"], "Cannot load the model"),
    ],
)
def test_bad_input_is_named_and_leaves_the_folder_free(edgewise, arguments, cause):
    assert cause in edgewise("reproduce", *arguments, "--model", "./no/such/model", *SMALL, status=2).err
    assert not Path("run").exists()
