import pytest

import edgewise
from benchmarks.ground_truth import planted
from benchmarks.ground_truth.known_circuits import PLANTED_EDGES, PUBLISHED_NODES, planted_areas
from benchmarks.ground_truth.mib import areas
from benchmarks.ground_truth.roles import ROLES
from benchmarks.measuring import GPT2
from edgewise.methods.experiment import Experiment
from edgewise.models.loading.language_model import load_model
from tests import seams


@pytest.fixture(scope="module")
def run():
    model, tokenizer = planted.model()
    return edgewise.circuit(planted.task(), model, tokenizer=tokenizer, metric="logit-diff", n=16, progress=False)


@pytest.mark.parametrize("subtask", PLANTED_EDGES)
def test_the_planted_edges_are_enough_and_each_is_needed(run, subtask):
    def faithfulness(edges):
        return edgewise.evaluate(run, circuit=sorted(edges), subtask=subtask, random=0, progress=False)["faithfulness"]

    edges = PLANTED_EDGES[subtask]
    assert faithfulness(edges) > 0.9
    assert all(faithfulness(edges - {edge}) < 0.1 for edge in edges)


@pytest.mark.parametrize(("method", "metric"), [("eap", "logit-diff"), ("eap-ig", "kl"), ("fisher", "kl")])
def test_the_planted_edges_rank_first(method, metric):
    assert list(planted_areas(method, metric, 0.03, 0)) == [1, 1]


def test_the_published_circuits_have_their_sizes():
    assert {task: len(nodes) for task, nodes in PUBLISHED_NODES.items()} == {"ioi": 26, "greater-than": 17}


def test_the_benchmarks_areas_are_those_of_evaluate(run):
    model, tokenizer = planted.model()
    (pairs,) = (each.pairs for each in seams.stored(run) if each.name == "C")
    experiment = Experiment(load_model(model, tokenizer, device="cpu").transformer, pairs, "logit-diff", 512)
    curve = edgewise.evaluate(run, subtask="C", random=0, progress=False)
    assert areas(experiment, run.circuit("C")) == pytest.approx((curve["cpr"], curve["cmd"]), abs=1e-5)


def test_gpt2s_ioi_heads_are_described_in_their_published_roles():
    run = edgewise.circuit("ioi", edgewise.PatchableModel(GPT2), method="eap", n=1, accuracy_n=0, progress=False)
    heads = {"name mover": "a9.h9", "negative name mover": "a10.h7", "S-inhibition": "a8.h6", "induction": "a5.h5"}
    for role, head in heads.items():
        described = run.describe(head, n=4, progress=False)
        assert [name for name, (_, fits) in ROLES.items() if fits(described)] == [role]
