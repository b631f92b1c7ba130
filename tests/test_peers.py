"""The arithmetic of `make bench-peers`. Nothing here installs or runs a peer."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks.peers import notebook
from benchmarks.peers.__main__ import PEERS
from benchmarks.peers.environments import REQUIREMENTS, version
from benchmarks.peers.jobs import Job, Pair, Result, batches
from benchmarks.peers.settled import settle
from benchmarks.peers.table import Comparison, Outcome, agreement, markdown, pooled

SCORES = {"a": 1.0, "b": 2.0, "c": 3.0, "d": 4.0}
OURS = Result(0.5, 1.0, {"kl": SCORES, "logit-diff": {edge: -score for edge, score in SCORES.items()}})
COMPARISON = Comparison("Sums", Job("addition", "eap-ig", "kl", 8), ("slow", "fast"), 3)


def taking(seconds, metric="kl", scores=SCORES):
    return Result(seconds, 2.0, {metric: scores})


def test_the_table_holds_the_fastest_peer_to_the_target():
    swapped = {"d": 30.0, "c": 40.0, "b": 20.0, "a": 10.0}  # ρ = 1 − 6·2 / (4·15)
    outcome = Outcome(COMPARISON, OURS, {"slow": taking(5, scores=swapped), "fast": taking(1, "logit-diff")})
    assert markdown([outcome]).splitlines()[2:] == [
        "| Sums, 8 pairs | edgewise | 0.500 | 1 |  | 1.0 |  |",
        "|  | slow | 5.000 | 10.0 |  | 2.0 | 0.800 |",
        "|  | fast | 1.000 | 2.0 | 3: MISSED | 2.0 | -1.000 (`logit-diff`) |",
    ]


@pytest.mark.parametrize(
    ("theirs", "verdict"),
    [
        ({"slow": taking(5), "fast": taking(1.5)}, "met"),
        ({"slow": taking(5), "fast": taking(1.49)}, "MISSED"),
        ({"slow": taking(5)}, "undecided"),
        ({"slow": taking(5), "fast": "ImportError"}, "undecided"),
        ({"slow": taking(1), "fast": "ImportError"}, "MISSED"),
    ],
)
def test_a_target_is_met_only_against_every_peer(theirs, verdict):
    assert Outcome(COMPARISON, OURS, theirs).verdict == verdict


def test_rounds_give_each_tools_median_and_range_and_keep_an_error():
    times = [(0.5, 9, taking(1)), (0.1, 2, taking(1)), (0.4, 4, "Killed")]
    rounds = [Outcome(COMPARISON, taking(ours), {"slow": taking(slow), "fast": fast}) for ours, slow, fast in times]
    assert markdown([pooled(rounds)]).splitlines()[2:5] == [
        "| Sums, 8 pairs | edgewise | 0.400 (0.100–0.500) | 1 |  | 2.0 |  |",
        "|  | slow | 4.000 (2.000–9.000) | 10.0 | 3: undecided | 2.0 | 1.000 |",
        "|  | fast | did not run |  |  |  |  |",
    ]


def test_a_notebook_call_is_held_to_the_fastest_peer_and_to_its_result():
    ours = torch.tensor([[1.0, 2.0, 6.0]])

    def cells(job, nnsight, theirs):
        taken = {"edgewise": (1, ours), "transformer-lens": (3, ours), "nnsight": (nnsight, theirs)}
        (row,) = notebook.table_rows([{tool: {(job, 1): (s, [x])} for tool, (s, x) in taken.items()}])
        return row[-2:]

    assert cells("head", 1, ours + 5) == ("1: met", "0e+00")
    assert cells("head", 0.9, -ours) == ("1: MISSED", "2e+00 DIFFERS")
    assert cells("sweep", 1.9, ours + 5) == ("2: MISSED", "5e+00 DIFFERS")
    assert cells("head", 2, ours[:, :2])[1] == cells("head", 2, ours * torch.nan)[1] == "inf DIFFERS"


def test_a_peer_that_failed_is_shown_with_its_error():
    table = markdown([Outcome(COMPARISON, OURS, {"fast": "ImportError: no"})])
    assert "| fast | did not run |" in table
    assert table.endswith("- Sums: fast did not run: `ImportError: no`")


@pytest.mark.parametrize("scores", [{"a": 1.0, "b": 2.0}, dict.fromkeys(SCORES, 0.0), SCORES | {"a": float("nan")}])
def test_missing_or_empty_scores_do_not_count_as_work(scores):
    with pytest.raises(ValueError, match=r"only one of|not finite"):
        agreement(OURS, taking(1, scores=scores))


def test_batches_hold_every_pair_once_and_no_padding():
    pairs = [Pair(text, "", "", "") for text in ("ab", "abcdefgh", "cd", "x", "ef")]
    made = batches(pairs, SimpleNamespace(tokenize=list), tokens=6)
    assert [[pair.clean for pair in batch] for batch in made] == [["x"], ["ab", "cd"], ["ef"], ["abcdefgh"]]


@pytest.mark.parametrize("peer", sorted({*PEERS, *notebook.PEERS}))
def test_each_peer_is_pinned_with_the_pytorch_that_edgewise_is_timed_on(peer):
    def torch_pin(path):
        (pin,) = (line for line in path.read_text().splitlines() if line.startswith("torch=="))
        return pin

    assert version(peer)
    assert torch_pin(REQUIREMENTS / f"{peer}.txt") == torch_pin(REQUIREMENTS.parents[2] / "constraints.txt")


@pytest.mark.parametrize(("sizes", "last"), [((1, 2), 2), ((4, 8, 64, 128), 64)])
def test_the_pairs_that_settle_an_answer_are_found_or_extrapolated(sizes, last):
    """With noise of four times the signal's variance, two means of n agree at n / (n + 4), which is 0.9 at 36."""
    rng = np.random.default_rng(0)
    each_pairs_scores = rng.normal(size=20_000) + 2 * rng.normal(size=(256, 20_000))
    found = settle(lambda some: (pd.Series(some.mean(0)), 0.5 * len(some)), each_pairs_scores, sizes)
    assert found.n == last
    assert found.rho == pytest.approx(6 / np.pi * np.arcsin(last / (last + 4) / 2), abs=0.02)  # Spearman's, of normals
    assert found.seconds == (32 if last == 64 else pytest.approx(18, rel=0.15))
    assert ("extrapolated" in str(found)) == (last < 36)
