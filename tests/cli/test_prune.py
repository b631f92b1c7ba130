import json
from pathlib import Path

from tests import seams


def test_prune_and_then_knock_the_circuit_out(edgewise, saved):
    edgewise("circuit", "addition", "--digits", 1, "--n", 4, "--steps", 1, "--model", saved("gpt2"), "--out", "run")
    quick = "--steps", 10, "--seeds", 1, "--held-out", 4
    outcome = edgewise("prune", "run", "--faithfulness", 0.5, "--to", "circuit.json", *quick)
    found, file = json.loads(outcome.out), json.loads(Path("circuit.json").read_text())
    assert found["edges"] == sum(edge["in_graph"] for edge in file["edges"].values()) > 0
    assert "Training masks" in outcome.err and found["faithfulness"] > 0

    knocked_out = json.loads(edgewise("evaluate", "run", "--circuit", "circuit.json", "--knockout").out)
    assert knocked_out["edges"] == found["edges"] and knocked_out["faithfulness"] < min(knocked_out["random"])
    assert json.loads(edgewise("evaluate", "run", "--circuit", "m*", "--random", 0).out)["edges"] == 10
    assert json.loads(edgewise("prune", "run", "--edges", 30, *quick).out)["file"] == str(Path("run/pruned.json"))
    assert "run's own files" in edgewise("prune", "run", "--to", "run/summary.json", status=2).err


def test_a_second_prune_is_refused_while_one_runs_and_later_keeps_the_first_ones_file(edgewise, saved, monkeypatch):
    edgewise("circuit", "addition", "--digits", 1, "--n", 4, "--steps", 1, "--model", saved("gpt2"), "--out", "run")
    quick = "--steps", 2, "--seeds", 1, "--held-out", 2

    def prune(edges):
        found = json.loads(edgewise("prune", "run", "--edges", edges, *quick).out)
        return Path(found["file"]).name, Path(found["file"]).read_bytes()

    refusals = []

    def with_a_second_command(*_):
        if not refusals:
            refusals.append("")
            refusals[0] = edgewise("prune", "run", "--edges", 9, *quick, status=2).err

    seams.watch_masks(monkeypatch, with_a_second_command)
    first, second, first_again = prune(30), prune(10), prune(30)
    assert "in use by another run" in refusals[0]
    assert (first[0], second[0]) == ("pruned.json", "pruned-2.json") and first[1] != second[1]
    assert first_again == first and Path("run/pruned-2.json").read_bytes() == second[1]
