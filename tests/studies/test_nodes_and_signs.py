"""A node is scored as a whole, helping has one sign, and only like scores get a verdict."""

import shutil

import numpy as np
import pytest
import torch

import edgewise
from edgewise import EdgewiseError, Example, Subtask, Task
from edgewise.methods.experiment import Experiment
from edgewise.methods.fisher import RandomSigns, probe_seed
from edgewise.methods.scoring import score_blocks
from edgewise.options.groups import ScoringOptions
from edgewise.report.circuit import top_edges_table
from edgewise.stats.series import NodeBlocks
from edgewise.stats.subtasks import SubtaskScores
from edgewise.studies.results import summary_from_json
from tests import seams, tiny, twin
from tests.runs import release_0_2 as release
from tests.tracked import track, without_head


@pytest.fixture(scope="module", autouse=True)
def no_pages():
    with pytest.MonkeyPatch.context() as patch:
        seams.no_page(patch)
        yield


def dyck(function=edgewise.circuit, **options):
    return function("dyck", **{"partition": "type", "n": 6, "device": "cpu", "progress": False} | options)


def edges_out_of(graph, source):
    return {edge for edge in graph.edge_names() if edge.startswith(f"{source}->")}


def node_rows(model, method, ablation):
    experiment = Experiment(model.transformer, tiny.in_blocks(tiny.pairs(), 5), "kl", 512).ablating(ablation)
    found = score_blocks(experiment, ScoringOptions(method=method, metric="kl", ablation=ablation))[""]
    np.testing.assert_allclose(found.blocks.nodes, found.examples.totals, rtol=1e-6)
    return found.examples.totals


@pytest.mark.parametrize(("family", "ablation"), [("gpt2", "corrupted"), ("llama", "mean")])
def test_a_nodes_fisher_score_squares_the_sum_of_its_edges_products(family, ablation):
    model, pair = tiny.model(family, layers=2), tiny.pairs()[1]
    graph, source = model.transformer.graph, model.source
    clean, ablated = twin.embed(source, pair.clean), twin.ablated_outputs(source, pair, ablation, tiny.pairs())
    n, zero = len(pair.answer), torch.zeros((), dtype=torch.float64)
    before, after = (twin.run(source, twin.embed(source, row))[0][-n:] for row in (pair.clean, pair.corrupted))
    p, d = before.softmax(-1), (after - before).flatten()
    fisher, root = (torch.block_diag(*map(matrix, p)) for matrix in (twin.fisher_matrix, twin.fisher_root))
    probes = [
        root @ RandomSigns([probe_seed(pair, 0)], [n], i, p.shape[1]).on("cpu").flatten().double() for i in (0, 1)
    ]
    probes = torch.stack([u + ((d @ fisher @ d).sqrt() - u @ d) * fisher @ d / (d @ fisher @ d) for u in probes])

    def slow(node):
        def logits(amount):
            return twin.run(source, clean, ablated, edges_out_of(graph, node).__contains__, amount)[0][-n:]

        change = torch.autograd.functional.jvp(logits, zero, zero + 1)[1]
        return (probes @ change.flatten()).square().mean().item() / 2

    expected = list(map(slow, graph.sources))
    np.testing.assert_allclose(node_rows(model, "fisher", ablation)[1], expected, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("ablation", ["corrupted", "zero"])
def test_an_exact_divergence_patches_each_node_as_a_whole(ablation):
    model = tiny.model("gpt2", layers=2)
    sets = [edges_out_of(model.transformer.graph, node) for node in model.transformer.graph.sources]
    expected = twin.patched(model.source, tiny.pairs()[1], "kl", sets, ablation, tiny.pairs())
    np.testing.assert_allclose(node_rows(model, "exact", ablation)[1], expected, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("method", ["fisher", "exact"])
def test_a_neuron_whose_edges_cancel_scores_nothing(method):
    """The first hidden neuron raises both logits alike, which changes no probability."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU(), torch.nn.Linear(2, 2)).double()
    with torch.no_grad():
        model[0].weight.copy_(torch.eye(2)), model[0].bias.fill_(5)
        model[2].weight.copy_(torch.tensor([[3.0, 0.1], [3.0, -0.1]])), model[2].bias.zero_()
    clean = torch.zeros(2, 2, dtype=torch.float64)
    circuit = edgewise.attribute(model, clean, clean + 1, "kl", method)
    cancelling, useful = circuit.node_scores.index[-2:]
    assert circuit.scores.filter(like=f"{cancelling}->").sum() > 1
    assert circuit.node_scores[cancelling] < 1e-12 and circuit.node_scores[useful] > 1e-3


@pytest.mark.parametrize("method", ["fisher", "exact"])
def test_every_view_of_a_run_has_the_same_nodes(method, tmp_path):
    options = {"method": method, "metric": "kl", "knockouts": False, "positions": True, "out": tmp_path}
    dyck(edgewise.stability, n=3, **options)
    dyck(edgewise.stability, **options)
    run = edgewise.load(tmp_path)
    names, graph = list(run.subtasks.index), summary_from_json(run.summary).graph
    by_example = run.example_scores().groupby("subtask")[list(graph.sources)].mean()
    for name, outline in zip(names, run.summary["side_by_side"]["circuits"], strict=True):
        circuit = run.circuit(name)
        assert not np.allclose(circuit.node_scores, np.bincount(graph.edge_sources, circuit.scores), rtol=0.1)
        np.testing.assert_allclose(by_example.loc[name], circuit.node_scores, rtol=1e-5)
        np.testing.assert_allclose(outline["node_scores"], circuit.node_scores, rtol=1e-5)
    nodes = run.circuit().node_scores
    np.testing.assert_allclose(run.summary["node_scores"], nodes, rtol=1e-5)
    tracked = NodeBlocks.of([SubtaskScores(each.name, each.blocks, each.weight) for each in seams.stored(run)], graph)
    np.testing.assert_allclose(tracked.weights @ tracked.scores, nodes, rtol=1e-5)
    # A head of the last layer acts only at the last token.
    assert run.position_scores().loc["a1.h1"].sum() == pytest.approx(nodes["a1.h1"], rel=1e-3)
    head = run.differences(*names[:2]).query("kind == 'head'").iloc[0]
    scale = run.summary["side_by_side"]["pairs"][0]["scales"][0]
    assert head["a"] * scale == pytest.approx(run.circuit(names[0]).node_scores[head["name"]], rel=1e-5)


def test_stored_sums_over_edges_are_never_given_as_nodes_scores(tmp_path):
    folder = shutil.copytree(release.FOLDER / "stability", tmp_path / "stability")
    old = edgewise.load(folder)
    for ask in (lambda: old.circuit().node_scores, old.position_scores):
        with pytest.raises(EdgewiseError, match="Repeat the run's command"):
            ask()
    assert not {"heads", "head-differences", "positions"} & old.charts.keys()
    assert edgewise.analyze(old).summary["node_scores"] is None
    by_example, scores = old.example_scores(progress=False), old.circuit().scores

    again, fresh = release.stability(folder), release.stability(None)
    np.testing.assert_allclose(again.circuit().scores, scores, rtol=1e-3, atol=1e-7)
    np.testing.assert_allclose(again.circuit().node_scores, fresh.circuit().node_scores, rtol=1e-5)
    np.testing.assert_allclose(again.position_scores(), fresh.position_scores(), rtol=1e-5)
    for table in by_example, edgewise.load(folder).example_scores():
        np.testing.assert_allclose(table["a0.h0"], fresh.example_scores()["a0.h0"], rtol=1e-3)


def test_stored_groups_and_series_get_their_nodes_again(tmp_path):
    stored = shutil.copytree(release.FOLDER, tmp_path / "stored")
    assert release.discover(stored / "discover").summary["details"] == release.discover(None).summary["details"]
    model = tiny.hugging_face("gpt2", layers=1)
    series, options = {0: model, 1: without_head(model, "a0.h0")}, {"tokenizer": tiny.tokenizer(), "device": "cpu"}
    old = edgewise.load(stored / "track").summary["checkpoints"][0]["shares"]
    again, fresh = (
        track(series, out=out, **options).summary["checkpoints"][0]["shares"] for out in (stored / "track", None)
    )
    assert again == pytest.approx(fresh) and again != pytest.approx(old, rel=0.01)


@pytest.mark.parametrize("method", ["fisher", "exact"])
def test_scores_that_have_no_sign_are_not_said_to_help(method):
    run = dyck(method=method, metric="kl", positions=True)
    said = [*run.findings, top_edges_table(summary_from_json(run.summary)).caption]
    assert "the nodes that matter most" in " ".join(said) and "help" not in " ".join(said)
    with pytest.raises(EdgewiseError, match="no signed ranking"):
        run.circuit().top(5, rank="signed")


def test_an_edge_that_helps_is_shown_above_zero_under_every_metric():
    for metric in "kl", "logit-diff", "prob-diff":
        run = dyck(method="eap-ig", metric=metric, positions=True)
        top, circuit = run.summary["top_edges"][0], run.circuit()
        assert (top["score"] > 0) == (metric == "kl") and circuit.scores[top["edge"]] == top["score"]
        assert f"{top['edge']}, at {abs(top['score']):.3g} (" in run.findings[1]
        for chart in run.charts["circuit"], circuit.draw(), circuit.top(20, pruned=False).draw():
            assert chart.data["edges"]["score"].iloc[0] == pytest.approx(abs(top["score"]), rel=1e-3)
        for name, table in ("heads", "nodes"), ("positions", "cells"):
            shown = run.charts[name].data[table]
            shown = shown[shown["subtask"] == "whole task"] if name == "positions" else shown
            assert shown[shown["node"] == "a1.h1"]["score"].sum() == pytest.approx(
                abs(circuit.node_scores["a1.h1"]), rel=1e-2
            )


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"metric": "kl"}, "`--metric` (logit-diff against kl)"),
        ({"metric": "prob-diff"}, "`--metric` (logit-diff against prob-diff)"),
        ({"method": "exact"}, "`--method` (eap-ig against exact)"),
        ({"steps": 2}, "`--steps` (5 against 2)"),
    ],
)
def test_one_task_is_not_called_different_from_itself_under_another_way_of_scoring(other, named):
    own = {"method": "eap-ig", "metric": "logit-diff", "n": 10}
    found = edgewise.compare({"a": dyck(**own), "b": dyck(**own | other, seed=1)})
    (pair,) = found.summary["pairs"]
    assert pair["pooled"]["verdict"] == "untested" and pair["pooled"]["similarity"]["value"] > 0
    assert "get no verdict" in found.findings[0] and named in found.findings[0]


@pytest.mark.parametrize("edges", [(), ["a0.h0->logits"]])
@pytest.mark.parametrize("layers", [1, 3])
def test_scores_that_are_all_zero_name_no_largest_edge(layers, edges):
    model = tiny.hugging_face("gpt2", layers=layers)
    task = Task("flat", [Subtask("all", [Example(f"{i} + 1 =", "2", corrupted=f"{i} + 2 =") for i in range(4)])])
    run = edgewise.circuit(
        *(task, model),
        tokenizer=tiny.tokenizer(),
        method="exact" if edges else "eap-ig",
        edges=edges,
        progress=False,
        metric=lambda logits, target: 0 * logits.sum(),
    )
    assert "edge scores 0" in run.findings[0] and "largest" not in " ".join(run.findings)
    assert len(run.summary["top_edges"]) == len(edges)
    assert ("circuit" in run.charts) == bool(edges)
