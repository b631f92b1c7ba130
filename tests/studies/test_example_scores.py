"""Single examples' scores. Their slow twin is a run in which every example is a block of its own."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import edgewise
from edgewise import EdgewiseError
from edgewise.methods import scoring
from edgewise.methods import scoring as per_example
from edgewise.store.folder import Folder
from tests import seams
from tests.runs.format_1 import FOLDER
from tests.runs.rig import in_small_pieces, shallow_model, study

ABOUT = ["subtask", "example", "prompt", "answer", "correct"]
EDGES = ["m0->logits", "input->a0.h1<v>", "a0.h0->m0"]


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    in_small_pieces(monkeypatch)


def assert_close(table, expected):
    pd.testing.assert_frame_equal(table[ABOUT], expected[ABOUT])
    ours, theirs = (each.drop(columns=ABOUT) for each in (table, expected))
    pd.testing.assert_frame_equal(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs.to_numpy()).max())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "fisher"},
        {"method": "fisher", "metric": "joint-kl", "samples": 2},
        {"method": "eap", "metric": "logit-diff", "ablation": "mean"},
        {"method": "exact"},
    ],
    ids=str,
)
def test_each_row_is_that_examples_own_scores(options):
    run, alone = study(n=4, blocks=2, accuracy_n=3, **options), study(n=4, blocks=4, accuracy_n=0, **options)
    circuit, blocks = run.circuit(), [each.blocks for each in seams.stored(alone)]
    nodes, own = list(circuit.node_scores.index), np.vstack([each.scores for each in blocks])
    by_node, by_edge = run.example_scores(), run.example_scores(EDGES, progress=False)

    assert list(by_node) == [*ABOUT, *nodes] and list(by_edge) == [*ABOUT, *EDGES]
    totals = np.vstack([each.by_node(shallow_model().transformer.graph) for each in blocks])
    np.testing.assert_allclose(by_node[nodes], totals, atol=1e-5 * np.abs(totals).max())
    columns = circuit.scores.index.get_indexer(EDGES)
    np.testing.assert_allclose(by_edge[EDGES], own[:, columns], atol=1e-5 * np.abs(own).max())
    pd.testing.assert_frame_equal(by_node[ABOUT], by_edge[ABOUT])
    graded = by_node[by_node["example"] < 3]
    for column in "subtask", "prompt", "answer", "correct":
        assert graded[column].tolist() == run.responses[column].tolist()
    assert by_node["correct"].isna().tolist() == [False, False, False, True] * 2


def test_a_run_of_chosen_edges_keeps_their_scores(tmp_path):
    run = study(tmp_path, method="exact", edges=EDGES, n=3)
    stored = edgewise.load(tmp_path)  # which has no model
    np.testing.assert_allclose(stored.example_scores(subtask="carry")[EDGES].mean(), run.circuit("carry").scores, 1e-5)
    assert_close(stored.example_scores(EDGES[1]), stored.example_scores()[[*ABOUT, EDGES[1]]])
    other = study(method="exact", edges="a0.h2->logits", n=3).example_scores()
    assert_close(run.example_scores("a0.h2->logits", progress=False), other)


def test_examples_that_were_left_out_have_no_row():
    rows = [{"clean": f"{i}+1=", "corrupted": f"{i // 2 * 2}+1=", "answer": "3"} for i in range(6)]
    table = study(task=rows, examples="wrong", accuracy_n=0).example_scores()
    assert table[["example", "prompt", "correct"]].to_numpy().tolist() == [[i, f"{i}+1=", False] for i in (1, 3, 5)]


def examples_in(folder):
    return {path: path.read_bytes() for path in folder.glob("pieces/examples-*")}


def test_a_run_that_is_stopped_and_grown_only_appends(tmp_path, monkeypatch):
    expected = study(method="fisher").example_scores()
    small = study(tmp_path, method="fisher", n=4)
    before = examples_in(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(seams.Stopped):
        seams.stop_at(patch, "scoring", 3)
        study(tmp_path, method="fisher")
    assert_close(edgewise.load(tmp_path).example_scores(), small.example_scores())
    study(tmp_path, method="fisher")
    assert_close(edgewise.load(tmp_path).example_scores(), expected)
    assert before.items() < examples_in(tmp_path).items()
    stored = [Folder(tmp_path).read_piece(name) for name in Folder(tmp_path).pieces("pieces/examples-*")]
    of_the_task = [piece for piece in stored if piece.record["subtask"] in small.summary["subtask_names"]]
    assert sum(len(piece.tensors["sketches"]) for piece in of_the_task) == 18


def test_scores_that_a_new_mean_outdates_are_deleted(tmp_path):
    options = {"method": "eap", "metric": "logit-diff", "ablation": "mean"}
    study(tmp_path, n=3, **options)
    before = examples_in(tmp_path)
    study(tmp_path, n=6, **options)
    assert_close(edgewise.load(tmp_path).example_scores(), study(n=6, **options).example_scores())
    assert not before.keys() & examples_in(tmp_path).keys()


def test_a_damaged_piece_is_scored_again(tmp_path):
    expected, model = study(tmp_path, accuracy_n=0).example_scores(), shallow_model()
    next(iter(examples_in(tmp_path))).write_bytes(b"")
    with pytest.raises(EdgewiseError, match=r"no scores of their own.* Give `model=`"):
        edgewise.load(tmp_path).example_scores()
    given = {"model": model.source, "tokenizer": model.tokenizer.inner, "progress": False}
    assert_close(edgewise.load(tmp_path).example_scores(**given), expected)


def test_a_run_of_the_first_release_gets_them_before_and_after_it_grows(tmp_path):
    folder, quiet = shutil.copytree(FOLDER / "circuit", tmp_path / "run"), {"progress": False, "device": "cpu"}
    expected = edgewise.circuit("dyck", n=3, partition="type", **quiet).example_scores()
    assert_close(edgewise.load(folder).example_scores(**quiet), expected.query("example < 2").reset_index(drop=True))
    edgewise.circuit("dyck", out=folder, n=3, partition="type", **quiet)
    assert_close(edgewise.load(folder).example_scores(**quiet), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"edges": "m0"}, "'m0' is not an edge"),
        ({"edges": []}, "For a table by nodes, leave it out"),
        ({"edges": 5}, "the names of one or more edges, not 5"),
        ({"subtask": "none"}, "no subtask 'none'"),
        ({"devise": "cpu"}, "Did you mean 'device'"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(EdgewiseError, match=message):
        edgewise.load(FOLDER / "circuit").example_scores(**arguments)


@pytest.mark.parametrize(("n_edges", "error"), [(300, 1e-5), (50_000, 0.05)])
def test_sketches_keep_the_products_of_profiles(n_edges, error):
    rng = torch.Generator().manual_seed(0)
    common, own = torch.rand(n_edges, generator=rng), torch.rand(6, n_edges, generator=rng)
    profiles = scoring.profile_of(own + torch.arange(6)[:, None] * common)
    sketches = per_example.sketch_of(profiles)
    assert sketches.shape == (6, min(n_edges, 4096))
    np.testing.assert_allclose(sketches @ sketches.T, profiles @ profiles.T, atol=error)


def test_the_signs_of_stored_sketches_never_change():
    assert per_example.sketch_of(torch.ones(1, 8)).tolist() == [[-1, -1, -1, -1, 1, -1, 1, -1]]
