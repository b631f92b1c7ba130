"""`evaluate`: knockouts, circuits of nodes, accuracy and the spread over examples."""

import numpy as np
import pytest
import torch

import edgewise
from edgewise import EdgewiseError, Example, Subtask, Task
from edgewise.circuits.files import read_circuit
from edgewise.circuits.hard import Selection
from edgewise.tasks.examples import TokenId
from tests import seams, tiny, twin

MODEL = tiny.model("gpt2")
GRAPH = MODEL.transformer.graph
EVERY = set(GRAPH.edge_names())
NODES = ["a0.h1", "a1.h2", "m0", "m2"]


@pytest.fixture(scope="module")
def run():
    """The answers are the model's own in four rows of the six."""
    prompts, tokenizer = [f"{i}ab{i}" for i in range(6)], MODEL.tokenizer
    with torch.no_grad():
        said = [int(MODEL.source(torch.tensor([tokenizer.encode(text)])).logits[0, -1].argmax()) for text in prompts]
    answers = map(TokenId.of, [*said[:4], 5, 5])
    rows = [
        Example(text, answer, corrupted=f"{text[0]}cd{9 - int(text[0])}", wrong_answer=TokenId.of(6))
        for text, answer in zip(prompts, answers, strict=True)
    ]
    task = Task("t", [Subtask("a", rows[::2]), Subtask("b", rows[1::2])], metric="logit-diff")
    return edgewise.circuit(task, MODEL.source, tokenizer=tokenizer.inner, dtype="float64", steps=1, progress=False)


def pairs_of(run):
    return [pair for result in seams.stored(run) for pair in result.pairs]


def slow(run, ablated):
    """Each example's gain over the empty circuit, and the whole model's."""
    values = [twin.patched(MODEL.source, pair, "logit-diff", [ablated, set(), EVERY]) for pair in pairs_of(run)]
    own, full, empty = torch.stack(values).T.numpy()
    return own - empty, full - empty


def evaluate(run, *top, **options):
    return edgewise.evaluate(run, *top, progress=False, **options)


def test_a_knockout_ablates_the_circuit_and_keeps_the_rest(run):
    circuit, found = run.circuit().top(40), evaluate(run, 40, knockout=True)
    gain, full_gain = slow(run, set(circuit.edges))
    assert found["faithfulness"] == pytest.approx(gain.sum() / full_gain.sum())
    assert found.keys() == evaluate(run, 40).keys() | {"knockout"} and found["edges"] == len(circuit)
    assert evaluate(run, circuit=[], knockout=True)["random"] == [1, 1, 1]
    assert evaluate(run, circuit=EVERY, knockout=True)["faithfulness"] == 0
    with pytest.raises(EdgewiseError, match="of one circuit"):
        evaluate(run, knockout=True)


def test_nodes_keep_the_edges_among_them_and_are_knocked_out_whole(run):
    ends = {edge: edge.partition("<")[0].split("->") for edge in EVERY}
    outside = {edge for edge in EVERY if not {*NODES, "input", "logits"}.issuperset(ends[edge])}
    for knockout, ablated in (False, outside), (True, {edge for edge in EVERY if ends[edge][0] in NODES}):
        found, (gain, full_gain) = evaluate(run, circuit=NODES, knockout=knockout), slow(run, ablated)
        assert found["faithfulness"] == pytest.approx(gain.sum() / full_gain.sum())
        assert found["edges"] == len(ablated if knockout else EVERY - ablated) and "notices" not in found
    assert "m*" in evaluate(run, circuit="0.1", random=0)["notices"][0]
    without_input = evaluate(run, circuit=["input", *NODES, "logits"], knockout=True, random=0)
    assert without_input["faithfulness"] == pytest.approx(0, abs=1e-9) and "`input`" in without_input["notices"][0]


def test_random_nodes_are_as_many_of_each_kind():
    draws = [Selection.named(GRAPH, NODES).random_nodes(np.random.default_rng(seed)) for seed in range(3)]
    names = [tuple(np.array(GRAPH.nodes)[nodes]) for nodes in draws]
    assert len(set(names)) == 3 and all(sorted(name[0] for name in each) == list("aamm") for each in names)


def test_accuracy_and_spread_are_those_of_single_examples(run):
    ablated, found = EVERY - set(run.circuit().top(150).edges), evaluate(run, 150, random=0)
    gain, full_gain = slow(run, ablated)
    ratios = sorted(gain / full_gain)
    assert [found["spread"][key] for key in ("p5", "p25", "p75", "p95")] == pytest.approx(
        [ratios[i] for i in (0, 1, 4, 5)]
    )
    assert found["by_subtask"]["b"] == pytest.approx(gain[3:].sum() / full_gain[3:].sum())

    def said(pair, edges):
        outputs = twin.ablated_outputs(MODEL.source, pair, "corrupted", ())
        return int(
            twin.run(MODEL.source, twin.embed(MODEL.source, pair.clean), outputs, edges.__contains__)[0][-1].argmax()
        )

    own, full, empty = (np.array([said(pair, edges) for pair in pairs_of(run)]) for edges in (ablated, set(), EVERY))
    answers = [pair.answer[0] for pair in pairs_of(run)]
    expected = [np.mean(own == answers), np.mean(own == full), 4 / 6, np.mean(empty == answers)]
    assert [found[key] for key in ("accuracy", "agreement", "full_accuracy", "empty_accuracy")] == pytest.approx(
        expected
    )
    assert len(set(expected)) > 2


@pytest.mark.parametrize(
    "text",
    [
        "a0.h1,a1.h2,m0,m2",
        "0.1; L1H2  M0 m2",
        '["a0.h1", "1.2", "m0", "m2"]',
        "\ufeff# movers\r\na0.h1 # and\r\n\r\n1.2,\r\nm0\tm2\r\n",
    ],
)
def test_names_are_read_however_they_are_written(tmp_path, text):
    (tmp_path / "heads").write_bytes(text.encode())
    for given in text.lstrip("\ufeff"), str(tmp_path / "heads"):
        assert set(np.array(GRAPH.nodes)[read_circuit(GRAPH, given).nodes]) == set(NODES)


def test_patterns_and_edges_can_be_mixed():
    chosen = read_circuit(GRAPH, "m*, a1.*, a0.h0 -> a2.h3<k>" + ", m0" * 100)
    assert (chosen.nodes.sum(), chosen.edges.sum()) == (7, 1)


@pytest.mark.parametrize(
    ("given", "cause"),
    [("heads.txt", "Cannot read heads.txt"), ("3.0", "not a node"), (" ", "names no edge"), ([0.1], "not text")],
)
def test_a_bad_list_is_named(given, cause):
    with pytest.raises(EdgewiseError, match=cause):
        read_circuit(GRAPH, given)
