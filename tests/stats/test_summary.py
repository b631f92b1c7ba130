import json
import re
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.calibration import Sampling
from benchmarks.stats import addition_study
from edgewise.circuits.graph import transformer_graph
from edgewise.circuits.soft import Blocks
from edgewise.errors import EdgewiseError
from edgewise.findings.compare import low_accuracy_in, said_once
from edgewise.options.groups import SIMILARITIES, AnalysisOptions
from edgewise.stats.results import StabilityStatistics
from edgewise.stats.subtasks import SubtaskScores
from tests.stats.studied import studied


def checked(subtasks, graph, **settings):
    """The summary and its findings, once both are known to be plain and free of NaN."""
    summary = studied(subtasks, graph, AnalysisOptions(**settings))
    stored = summary.to_json()
    assert repr(json.loads(json.dumps(stored, allow_nan=False))) == repr(stored)
    assert StabilityStatistics.model_validate(stored).to_json() == stored
    text = " ".join(summary.findings)
    assert not re.search(r"\b(nan|None|inf)\b", text + " ".join(summary.notes))
    return summary, text


def test_a_study_with_planted_families():
    graph = transformer_graph(n_layers=6, n_heads=6, d_model=8)
    summary, text = checked(addition_study(graph, digits=5), graph, epsilon=0.3)
    orders = [np.sign(s.labels["a_digits"] - s.labels["b_digits"]) for s in summary.subtasks]
    apart = np.not_equal.outer(orders, orders)
    family = [subtask.family for subtask in summary.subtasks]
    assert (np.not_equal.outer(family, family) == apart).all()
    assert (np.array(summary.p_values)[apart] < 0.05).all()
    assert summary.stability.value == pytest.approx(np.mean(summary.similarity, where=~np.eye(25, dtype=bool)))
    assert summary.stability.low < summary.stability.value < summary.stability.high
    assert [partition.by for partition in summary.partitions] == [None, "a_digits", "b_digits"]
    assert [fit.fit.a for fit in summary.fits] == pytest.approx([1, 1, 1], rel=1e-4)
    assert summary.mantel.given_length.p_value < 0.05
    assert (len(summary.differences), len(summary.tsne)) == (66, 25)
    assert "form 3 families" in text
    assert "is ε-stable" in text
    answer, *figures = summary.findings
    assert answer.startswith("No edges were knocked out, so there is no verdict")
    assert len(" ".join(figures)) < 1_200


def test_one_subtask(graph, world):
    summary, text = checked(world.subtasks([world.signal()]), graph, epsilon=0.5)
    assert (summary.similarity, summary.stability.value, summary.infimum) == ([[1]], None, None)
    assert 0 < summary.subtasks[0].ceiling < 1
    assert "There is one subtask" in text


@pytest.mark.parametrize(("n", "note"), [(1, "One block"), (2, "Two blocks"), (3, "Three blocks")])
@pytest.mark.parametrize("others", [0, 2])
def test_fewer_examples_than_blocks(graph, world, n, note, others):
    signal = world.signal()
    samplings = [Sampling(n=n)] * 2 + [Sampling()] * others
    subtasks = [SubtaskScores(f"s{i}", world.blocks(signal, how), 1, {"x": i % 2}) for i, how in enumerate(samplings)]
    summary, text = checked(subtasks, graph, epsilon=0.5)
    assert any(line.startswith(f"{note} only in s0; s1:") for line in summary.notes)
    assert summary.stability.value is not None
    assert (summary.stability.low is None) == (summary.subtasks[0].ceiling is None) == (n == 1)
    assert (summary.p_values[0][1] is None) == (n < 3) and f"{len(subtasks)} subtasks is" in text


@pytest.mark.parametrize("similarity", [*SIMILARITIES, lambda x, y: np.corrcoef(x, y)[0, 1]])
@pytest.mark.parametrize(("varied", "level"), [(0, 0.0), (1, 0.1), (3, 0.1)])
def test_constant_scores(graph, world, similarity, varied, level):
    flat = Blocks(np.full((5, graph.n_edges), level, dtype=np.float32), np.array([3, 3, 3, 2, 2]))
    others = world.subtasks([world.signal()] * varied, Sampling(blocks=5))
    subtasks = [SubtaskScores("flat", flat), SubtaskScores("level", flat), *others]
    subtasks = [replace(subtask, labels={"x": i // 2}, accuracy=i / 10) for i, subtask in enumerate(subtasks)]
    summary, text = checked(subtasks, graph, similarity=similarity)
    assert set(summary.similarity[0]) == {None}
    assert summary.subtasks[0].ceiling is None
    assert "constant" in text
    assert "flat; level" in text
    expected = studied(others, graph, AnalysisOptions(similarity=similarity)).stability.value if others else None
    assert summary.stability.value == pytest.approx(expected)


def test_identical_noise_free_subtasks_have_a_stability_of_one(graph, world):
    summary, _ = checked(world.subtasks([world.signal()] * 4, Sampling(noise=0)), graph)
    assert (summary.corrected[0][1], summary.stability.low) == (1, 1)


def test_alpha_above_the_ceiling_is_called_out(graph, world):
    summary, text = checked(world.subtasks([world.signal()] * 3, Sampling(n=300, blocks=300, noise=16)), graph)
    assert len(summary.families) == 3
    assert "α is above the noise ceiling of 3 subtasks" in text


def test_bad_partitions_are_refused(graph, world):
    subtasks = world.subtasks([world.signal()])
    with pytest.raises(EdgewiseError, match="no subtasks"):
        studied([], graph)
    with pytest.raises(EdgewiseError, match="called 's0'"):
        studied(subtasks * 2, graph)
    with pytest.raises(EdgewiseError, match="different graphs"):
        studied(subtasks, transformer_graph(1, 1, 8))


def test_a_note_of_several_runs_is_said_once_and_names_them_unless_all_have_it():
    notes = {"a": ["Common.", "Rare."], "b": ["Common."], "c": ["Rare.", "Common.", "Own."]}
    assert said_once(notes) == ["Common.", "a; c: Rare.", "c: Own."]
    assert low_accuracy_in({"a": True, "b": False, "c": True})[0].startswith("Accuracy is low in a and c, so")
    assert low_accuracy_in({"a": False, "b": False}) is None
