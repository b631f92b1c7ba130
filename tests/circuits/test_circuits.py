import json
import operator

import numpy as np
import pytest

from edgewise import EdgewiseError, HardCircuit, SoftCircuit, read_mib
from edgewise.circuits.files import to_mib
from edgewise.circuits.graph import Graph, StoredGraph, shape_of, transformer_graph
from edgewise.circuits.hard import prune, random_like, reaching_logits, top_edges
from edgewise.records import Record

GRAPH = transformer_graph(3, 2, 8)

# Layer 0 has two heads and no MLP, and layer 1 one head. The mixer s2 and the logits read only the latest sources.
_READS = {f"a0.h{head}<{kind}>": range(1) for kind in "qkv" for head in range(2)}
_READS |= {f"a1.h0<{kind}>": range(3) for kind in "qkv"} | {"m1": range(4), "s2": range(3, 5), "logits": range(2, 6)}
IRREGULAR = Graph(("input", "a0.h0", "a0.h1", "a1.h0", "m1", "s2"), tuple(_READS), tuple(_READS.values()), 8)


def soft(scores, sign=-1):
    values = np.zeros(GRAPH.n_edges)
    values[GRAPH.edge_numbers(scores)] = list(scores.values())
    return SoftCircuit(GRAPH, values, sign)


def slowly_pruned(edges):
    ends = {edge: (edge.split("->")[0], edge.split("->")[1].split("<")[0]) for edge in edges}
    starts, stops = {"logits", *(a for a, _ in ends.values())}, {"input", *(b for _, b in ends.values())}
    kept = [edge for edge, (a, b) in ends.items() if a in stops and b in starts]
    return kept if kept == edges else slowly_pruned(kept)


@pytest.mark.parametrize(
    ("graph", "edges"),
    [
        (transformer_graph(12, 12, 768), 32_491),
        (transformer_graph(30, 9, 576), 123_211),
        (transformer_graph(6, 8, 512, True), 3_580),
    ],
)
def test_the_number_of_edges(graph, edges):
    assert graph.n_edges == len(set(graph.edge_names())) == edges


@pytest.mark.parametrize("graph", [GRAPH, IRREGULAR])
def test_names_and_numbers_go_both_ways(graph):
    names = graph.edge_names()
    assert [graph.edge_name(i) for i in range(graph.n_edges)] == names
    assert graph.edge_numbers(names).tolist() == list(range(graph.n_edges))


def test_in_a_parallel_layer_no_head_feeds_the_mlp():
    assert set(GRAPH.edge_names()) - set(transformer_graph(3, 2, 8, True).edge_names()) == {
        f"a{i}.h{h}->m{i}" for i in range(3) for h in (0, 1)
    }


@pytest.mark.parametrize("name", ["m1->m0", "a0.h0->a0.h1<q>", "input->a0.h0", "input->a9.h0<q>", "logits->logits", ""])
def test_what_is_no_edge_is_named(name):
    with pytest.raises(EdgewiseError, match="is not an edge"):
        GRAPH.edge_numbers([name])


@pytest.mark.parametrize("graph", [transformer_graph(5, 2, 8), transformer_graph(5, 2, 8, True), IRREGULAR])
def test_pruning_removes_whole_chains_of_dead_ends(graph):
    rng = np.random.default_rng(0)
    for share in np.linspace(0, 0.4, 60):
        mask = rng.random(graph.n_edges) < share
        assert HardCircuit(graph, prune(graph, mask)).edges == slowly_pruned(HardCircuit(graph, mask).edges)


@pytest.mark.parametrize("k", [0, 1, 7, 49, 50, 51])
def test_top_edges_are_those_of_a_stable_sort(k):
    values = np.random.default_rng(0).integers(-3, 3, 50).astype(float)
    assert np.flatnonzero(top_edges(values, k)).tolist() == sorted(np.argsort(-values, kind="stable")[:k])


def test_signed_and_absolute_rankings_differ():
    scores = {"input->logits": 5, "input->m0": -4, "m0->logits": -3, "m1->logits": -9}
    assert soft(scores).top(2, pruned=False).edges == ["input->logits", "m1->logits"]
    assert soft(scores).top(3).edges == ["input->logits"]
    assert soft(scores).top(3, rank="signed").edges == ["input->m0", "m0->logits"]
    assert soft(scores, sign=1).top(1, rank="signed").edges == ["input->logits"]
    assert soft(scores).node_scores[["input", "m0", "a0.h0"]].tolist() == [1, -3, 0]
    for bad in {"k": -1}, {"rank": "best"}:
        with pytest.raises(EdgewiseError):
            soft(scores).top(**bad)


def test_overlap_and_containment():
    circuit = soft({"input->logits": 3, "input->m0": 2, "m0->logits": 1})
    small, large, none = circuit.top(1), circuit.top(3), circuit.top(0)
    assert (small.overlap(large), small.containment(large), large.containment(small)) == (1 / 3, 1, 1 / 3)
    assert (none.overlap(none), none.overlap(large), large.nodes) == (1, 0, ["input", "m0", "logits"])
    with pytest.raises(EdgewiseError, match="another model's graph"):
        small.overlap(HardCircuit(transformer_graph(3, 2, 16), small._mask))


@pytest.mark.parametrize("size", [0, 169, 951, 32_491])
def test_a_random_circuit_has_the_size_and_no_dead_ends(size):
    graph = transformer_graph(12, 12, 768)
    mask = random_like(graph, size, np.random.default_rng(0))
    assert mask.sum() == size
    assert (prune(graph, mask) == mask).all()


@pytest.mark.parametrize(("metric", "sign"), [("logit-diff", -1), ("kl", 1)])
def test_mib_json_goes_both_ways_in_any_order(tmp_path, metric, sign):
    circuit = SoftCircuit(GRAPH, np.random.default_rng(0).normal(size=GRAPH.n_edges), sign)
    document = json.loads(b"".join(to_mib(circuit, circuit.top(30))))
    assert document["edges"]["m0->m1"]["score"] == sign * circuit.scores["m0->m1"]
    assert [node for node, entry in document["nodes"].items() if entry["in_graph"]] == circuit.top(30).nodes
    document["edges"] = dict(sorted(document["edges"].items()))
    (tmp_path / "c.json").write_text(json.dumps(document), encoding="utf-8-sig")
    read, hard = read_mib(tmp_path / "c.json", metric=metric)
    assert read.scores.equals(circuit.scores)
    assert hard.edges == circuit.top(30).edges


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"cfg"', '"config"', "lacks the key 'cfg'"),
        ('"n_layers": 3', '"n_layers": 4', "not all those of the graph"),
        ('"n_layers": 3', '"n_layers": "3"', "whole numbers"),
        ('"score": -1.0', '"score": NaN', "finite number"),
        ('"in_graph": true', '"in_graph": "no"', "true or false"),
        ('"m0->m1"', '"m1->m0"', "is not an edge"),
        ("}}}", "", "cannot be read"),
    ],
)
def test_a_bad_mib_file_is_named(tmp_path, old, new, cause):
    circuit = soft({"input->logits": 1})
    (tmp_path / "c.json").write_text(b"".join(to_mib(circuit, circuit.top(1))).decode().replace(old, new))
    with pytest.raises(EdgewiseError, match=cause):
        read_mib(tmp_path / "c.json")


def test_an_irregular_graph_knows_its_layers_and_edges():
    assert (IRREGULAR.n_edges, IRREGULAR.n_layers) == (25, 3)
    assert list(map(IRREGULAR.heads_in, range(3))) == [range(1, 3), range(3, 4), range(0)]
    assert IRREGULAR.edge_names()[-6:-3] == ["a1.h0->s2", "m1->s2", "a0.h1->logits"]
    with pytest.raises(EdgewiseError, match="is not an edge"):
        IRREGULAR.edge_numbers(["input->s2"])
    circuit = SoftCircuit(IRREGULAR, np.ones(25), 1)
    assert circuit.node_scores.to_dict() == {"input": 10, "a0.h0": 4, "a0.h1": 5, "a1.h0": 3, "m1": 2, "s2": 1}
    mask = random_like(IRREGULAR, 9, np.random.default_rng(0))
    assert mask.sum() == 9 and (prune(IRREGULAR, mask) == mask).all()


def test_coupled_nodes_reach_the_logits_together():
    mask = np.isin(IRREGULAR.edge_names(), ["a0.h1->logits", "input->a0.h0<v>"])
    apart, coupled = (np.array(IRREGULAR.nodes)[reaching_logits(IRREGULAR, mask, each)] for each in ([], [range(1, 3)]))
    assert (apart.tolist(), coupled.tolist()) == (["a0.h1", "logits"], ["input", "a0.h0", "a0.h1", "logits"])


@pytest.mark.parametrize(
    "graph", [GRAPH, transformer_graph(2, 3, 8, True), transformer_graph(1, 1, 8, mlps=False), IRREGULAR]
)
def test_a_stored_graph_comes_back_the_same(graph):
    class Stored(Record):
        graph: StoredGraph

    stored = json.loads(json.dumps(Stored(graph=graph).to_json()))
    assert ("sources" in stored["graph"]) == (graph is IRREGULAR) == (shape_of(graph) is None)
    assert Stored.model_validate(stored).graph == graph


def test_mib_refuses_an_irregular_graph():
    circuit = SoftCircuit(IRREGULAR, np.ones(IRREGULAR.n_edges), 1)
    with pytest.raises(EdgewiseError, match="only transformers whose layers are all alike"):
        to_mib(circuit, circuit.top(5))


OPERATORS = [operator.sub, operator.and_, operator.or_]


@pytest.mark.parametrize("combine", OPERATORS)
def test_hard_circuits_combine_as_sets_and_are_not_pruned(combine):
    rng = np.random.default_rng(0)
    a, b = (SoftCircuit(GRAPH, rng.normal(size=GRAPH.n_edges), 1).top(40) for _ in range(2))
    before = a.edges, b.edges
    assert set(combine(a, b).edges) == combine(set(a.edges), set(b.edges)) != set()
    assert set(combine(a, a).edges) == combine(set(a.edges), set(a.edges))
    assert (a.edges, b.edges) == before


@pytest.mark.parametrize("combine", OPERATORS)
def test_only_hard_circuits_of_one_graph_combine(combine):
    scores = soft({"input->logits": 1})
    with pytest.raises(EdgewiseError, match="another model's graph"):
        combine(scores.top(1), HardCircuit(IRREGULAR, np.ones(IRREGULAR.n_edges, bool)))
    with pytest.raises(EdgewiseError, match="not a HardCircuit"):
        combine(scores.top(1), scores)


def test_combined_circuits_are_drawn_with_scores_only_where_those_have_one_scale():
    first, second = soft({"input->logits": 3, "m0->logits": 2, "input->m0": 1}, 1), soft({"input->logits": 7}, 1)

    def drawn(circuit):
        edges = circuit.draw().data["edges"]
        return dict(zip(edges["edge"], edges["score"], strict=True)) if "score" in edges else sorted(edges["edge"])

    a, b = first.top(3), second.top(1)
    assert drawn(a - b) == {"m0->logits": 2, "input->m0": 1}
    assert drawn(a & b) == {"input->logits": 3}
    assert drawn((a - b) | first.top(1)) == drawn(a)
    assert drawn(a | b) == sorted(a.edges)
    assert (a - a).draw().data["edges"].empty
