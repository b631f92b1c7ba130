import io
import re
import sys
from itertools import count
from pathlib import Path

import pytest

import edgewise as library
from edgewise.cli.commands import show_preview
from edgewise.options.commands import CircuitOptions, StabilityOptions
from edgewise.pipeline.plan import plan_study
from edgewise.studies.dry_run import preview
from tests import seams, tiny

PAIRS = """clean,corrupted,answer,wrong_answer,subtask
same,same, 1, 2,[red]first
"a\x1bb\n=","a\x1bx\n=", 1 2, 2 1,[red]first
cd=,c=, 2, 1,é:smile:
ef=,eg=, 1, 2,é:smile:
"""


@pytest.fixture
def dry(edgewise, saved, tmp_path):
    (tmp_path / "pairs.csv").write_text(PAIRS, encoding="utf-8")

    def run(command, *flags, task="pairs.csv", status=0):
        outcome = edgewise(command, task, "--model", saved("gpt2"), "--dry-run", "--out", "run", *flags, status=status)
        assert [path.name for path in tmp_path.iterdir()] == ["pairs.csv"]
        return [" ".join(line.split()) for line in (outcome.err if status else outcome.out).splitlines()]

    return run


def holds(lines, *run):
    return any(tuple(lines[i : i + len(run)]) == run for i in range(len(lines)))


def test_pairs_are_marked_and_the_rest_is_counted(dry):
    lines = dry("stability")
    assert lines[0] == "Example 2 of subtask '[red]first'"
    assert holds(
        lines,
        r"0-2 same '<s>' 'a' '\x1b'",
        "3 DIFFERS: clean 'b'",
        "corrupted 'x'",
        r"4 same '\n'",
        "5 same '='",
        "SCORED: next is ' 1'",
        "6 DIFFERS: clean ' 1'",
        "corrupted ' 2'",
        "SCORED: next is ' 2'",
    )
    assert holds(lines, "2 DIFFERS: clean 'd'", "corrupted (nothing)", "3 same '='")
    assert holds(lines, "[red]first 2 1 1 7", "é:smile: 2 2 2 4")
    text = "\n".join(lines)
    assert "1 of 4 examples dropped, since the two inputs are the same tokens. The first is example 1 of" in text
    assert re.search("1 of 4 examples with prompts of different lengths.* example 1 of subtask 'é:smile:'", text)
    assert "\x1b" not in text and "Time: " in text and "Memory: about" in text and "Disk: about" in text


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ("--metric logit-diff --method exact", "SCORED: next is ' 1' against ' 2'"),
        ("--metric prob-diff --method eap --ablation mean", "SCORED: next is ' 2' against ' 1'"),
        ("--metric joint-kl --samples 2 --unequal skip", "é:smile: 2 1 1 4"),
        ("--patching clean-to-clean --max-new-tokens 3", "corrupted '</s>' '</s>'"),
        ("--examples correct", "Only the model's correct answers will be scored, which these counts do not know."),
        ("--random-cells 2 --accuracy-n 0 --n 1 --seed 3 --blocks 1", "This was a dry run, so nothing was written."),
    ],
)
def test_other_settings(flags, line, dry):
    assert line in dry("circuit", *flags.split())


def test_a_long_prompt_is_cut_short(dry):
    lines = dry(
        "circuit", "--digits", 1, "--n", 2, "--prompting", "chain-of-thought", "--max-new-tokens", 2, task="addition"
    )
    assert re.fullmatch(r"0-\d{3} same '<s>'( '.+?'){3} \.\.\.( '.+?'){6}", lines[3])
    assert "1+1 2 ? 2" in lines


def test_what_a_run_refuses_a_dry_run_refuses(dry, saved):
    assert "has no MLP" in dry("circuit", "--neurons", "--model", saved("attention-only"), status=2)[-1]
    assert "eap-ig" in dry("circuit", "--method", "eap", status=2)[-1]
    assert "Cannot pool" in dry("stability", "--pool-by", "x", status=2)[-1]
    assert "tokens and the corrupted one" in dry("circuit", "--unequal", "error", status=2)[-1]
    assert "nothing to score" in dry("circuit", "--column", "corrupted=clean", "--column", "clean=clean", status=2)[-1]


def test_a_terminal_without_unicode_gets_escapes(dry, saved, monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    show_preview(CircuitOptions.of(task="pairs.csv", model=saved("gpt2")))
    assert rb"subtask '\xe9:smile:'" in sys.stdout.buffer.getvalue()


def test_the_estimates_follow_the_work(saved, monkeypatch):
    clock = count(step=100)  # each trial takes 100 s, and so the second, of 4 examples, is the last
    monkeypatch.setattr("edgewise.studies.costs.perf_counter", lambda: next(clock))
    rows = [{"clean": f"{i // 10}:{i % 10}", "corrupted": "xx=", "answer": " 1"} for i in range(80)]
    small, large = (
        preview(plan_study(CircuitOptions.of(task=rows, model=saved("gpt2"), method="eap-ig", n=n, batch_tokens=150)))
        for n in (8, 80)
    )
    assert (small.time.stages["the scores"], large.time.stages["the scores"]) == pytest.approx((200, 2000), abs=5)
    assert small.memory["a batch"] < large.memory["a batch"] == 150 * 160 * 3 * 24
    assert large.memory["the weights"] == 4 * tiny.hugging_face("gpt2").num_parameters()
    run = library.circuit(rows, saved("gpt2"), n=8, steps=1, progress=False)
    assert small.memory["the scores"] == sum(subtask.blocks.scores.nbytes for subtask in seams.stored(run))


@pytest.mark.parametrize("is_compact", [False, True])
def test_the_disk_and_every_stage_are_counted(saved, monkeypatch, tmp_path, is_compact):
    clock = count()  # each trial takes a second
    monkeypatch.setattr("edgewise.studies.costs.perf_counter", lambda: next(clock))
    monkeypatch.setattr("edgewise.studies.costs._PAGE_BYTES", 0)
    seams.no_page(monkeypatch)
    if is_compact:
        seams.compact_storage(monkeypatch, sampled=20, largest=10)
    rows = [
        {"clean": f"{i}:{j}", "corrupted": f"x:{j}{i}", "answer": " 1", "subtask": i} for i in "ab" for j in range(8)
    ]
    options = {"task": rows, "model": saved("gpt2"), "metric": "kl"}
    found = preview(plan_study(StabilityOptions.of(**options)))
    assert list(found.time.stages) == ["loading", "the scores", "the floor", "the knockouts", "the report"]
    # Each subtask has 4 held-out pairs, in as many runs as a trial has. A large graph's trial has only 2 pairs.
    assert found.time.stages["the knockouts"] == pytest.approx(4 if is_compact else 2) and found.time.if_alike > 2

    run = library.stability(**options, knockouts=False, out=tmp_path, progress=False)
    blocks = [each.blocks for each in (*seams.stored(run), seams.stored_floor(run))]
    scores = [x.nbytes for each in blocks for name, x in each.tensors().items() if name not in ("counts", "nodes")]
    assert found.memory["the scores"] == sum(scores)
    assert found.disk == pytest.approx(sum(path.stat().st_size for path in tmp_path.glob("pieces/[se]*")), rel=0.25)


@pytest.mark.parametrize("metric", ["kl", "logit-diff"])
def test_characters_that_take_several_tokens_are_shown_whole(edgewise, saved, metric):
    rows = ["clean,corrupted,answer,wrong_answer", "猫は,狐は,鳥,鳩", "狸は,狼は,鳩,鳥"]
    Path("rows.csv").write_text("\n".join(rows), "utf-8")
    shown = edgewise("circuit", "rows.csv", "--model", saved("gpt2", layers=1), "--metric", metric, "--dry-run").out
    assert all(part in shown for part in ("'猫 (3/3)'", "'狐 (3/3)'", "'は (1/3)'", "'鳥 (3/3)'"))
    assert not {"\N{REPLACEMENT CHARACTER}", "ç", "é"} & {*shown}
