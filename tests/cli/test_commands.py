import io
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import edgewise as library
from tests import seams, tiny

PAIRS = """clean,corrupted,answer,wrong_answer,subtask
a b c,a x c, 1, 2,first
d e f g,d y f g, 2, 1,first
h i,h z, 1, 2,first
j k l,j w l, 2, 1,second
m n o,m v o, 1, 2,second
"""


def strict(text):
    return json.loads(text, parse_constant=lambda constant: pytest.fail(f"{constant} is not strict JSON"))


def summary(folder):
    return strict(Path(folder, "summary.json").read_text())


@pytest.fixture
def pairs(tmp_path):
    (tmp_path / "pairs.csv").write_text(PAIRS)
    return "pairs.csv"


def test_stability_keeps_the_contract(edgewise, saved):
    shown = edgewise(
        "stability", "addition", "--model", saved("llama", layers=2), "--digits", 2, "--n", 10, "--out", "run"
    )
    found = summary("run")
    assert [(s["name"], s["n"]) for s in found["subtasks"]] == [("1+1", 10), ("1+2", 10), ("2+1", 10), ("2+2", 10)]
    assert all(0 <= s["accuracy"] <= 1 and 0 <= s["ceiling"] <= 1 for s in found["subtasks"])
    assert np.shape(found["p_values"]) == (4, 4)
    assert found["stability"]["low"] < found["stability"]["value"] < found["stability"]["high"]
    assert (found["format"], found["arguments"]["steps"], found["versions"]["edgewise"]) == (2, 5, version("edgewise"))
    assert " ".join(shown.out.split()).count(found["findings"][0]) == 1
    assert f"Stability over 4 subtasks is {found['stability']['value']:.2f}" in Path("run/report.html").read_text()
    assert "left" in shown.err
    assert {path.suffix for path in Path("run").rglob("*.*")} == {".json", ".html", ".safetensors"}

    edgewise("export", "run", "--format", "csv", "--to", "scores.csv")
    table = pd.read_csv("scores.csv").pivot(index="edge", columns="subtask", values="score")
    np.testing.assert_allclose(found["similarity"], table.corr("spearman"), atol=1e-5)
    assert found["stability"]["value"] == pytest.approx(np.mean(np.array(found["similarity"])[np.triu_indices(4, 1)]))


def test_circuit_export_and_evaluate(edgewise, saved, pairs):
    edgewise("circuit", pairs, "--model", saved("gpt2"), "--metric", "logit-diff", "--verify", 5, "--out", "run")
    found = summary("run")
    assert (found["n"], found["verification"][0]["all"]["edges"]) == (5, 10)
    assert found["seconds"] > 0

    edgewise("export", "run", "--format", "csv", "--to", "scores.csv")
    edgewise("export", "run", "--format", "mib", "--to", "circuit.json", "--top", 60)
    scores, mib = pd.read_csv("scores.csv", index_col="edge"), strict(Path("circuit.json").read_text())
    assert list(scores.columns) == ["score"]
    assert mib["cfg"] == {"n_layers": 3, "n_heads": 4, "parallel_attn_mlp": False, "d_model": 24}
    np.testing.assert_allclose([-mib["edges"][edge]["score"] for edge in scores.index], scores["score"], rtol=1e-7)

    Path(pairs).unlink()  # the run holds its own examples
    result = strict(edgewise("evaluate", "run", "--top", 60).out)
    assert result["edges"] == sum(edge["in_graph"] for edge in mib["edges"].values()) > 0
    assert result["faithfulness"] == pytest.approx(
        (result["metric"] - result["empty"]) / (result["full"] - result["empty"])
    )
    assert len(result["random"]) == 3
    assert strict(edgewise("evaluate", "run", "--circuit", "circuit.json").out) == result
    assert len(strict(edgewise("evaluate", "run").out)["curve"]) == 10


@pytest.mark.parametrize(
    ("method", "metric", "ablation"),
    list(
        product(
            ["eap", "eap-ig", "exact"], ["kl", "joint-kl", "logit-diff", "prob-diff"], ["corrupted", "zero", "mean"]
        )
    ),
)
def test_each_method_metric_and_ablation_works_or_says_why_not(
    edgewise, saved, pairs, monkeypatch, method, metric, ablation
):
    seams.no_page(monkeypatch)
    flags = ["--method", method, "--metric", metric, "--ablation", ablation, "--out", "run"]
    if method == "eap" and "kl" in metric:
        assert "give `--method fisher`" in edgewise("circuit", pairs, "--model", "never loaded", *flags, status=2).err
    elif method == "eap-ig" and ablation != "corrupted":
        assert f"no {ablation} ablation" in edgewise("circuit", pairs, "--model", "never loaded", *flags, status=2).err
    else:
        shown = edgewise("circuit", pairs, "--model", saved("pythia", layers=2), *flags)
        assert "will take about" not in shown.err  # timing so small a graph would take about as long as scoring it
        assert library.load("run").circuit().scores.abs().max() > 0


def test_exact_patching_says_how_long_it_will_take(edgewise, saved, pairs, monkeypatch):
    seams.no_page(monkeypatch)
    assert (
        "will take about" in edgewise("circuit", pairs, "--model", saved("pythia", layers=3), "--method", "exact").err
    )


def test_analyze_compare_and_report_need_no_model(edgewise, saved, monkeypatch):
    for seed in 0, 1:
        flags = ["--digits", 2, "--n", 10, "--steps", 1, "--seed", seed, "--out", f"run{seed}", "--transfer"]
        edgewise("stability", "addition", "--model", saved("gpt2", seed, layers=2), "--top", 40, *flags)
    unit = next(Path("run1").glob("pieces/subtask-*"))
    before, scores = summary("run1"), unit.read_bytes()
    seams.wrap_loading(monkeypatch, lambda _: None)

    edgewise("analyze", "run1", "--alpha", -1)
    shown = edgewise("analyze", "run1", "--similarity", "pearson", "--contrast", "a_digits=1", "--epsilon", 0.1)
    assert "1+2" in edgewise("analyze", "run1", "--between", "1+2", "2+2").out.partition("kind")[2].splitlines()[0]
    after = summary("run1")
    assert {key: after["analysis"][key] for key in ("alpha", "seed")} == {"alpha": -1, "seed": 1}
    assert (len(after["families"]), after["contrast"]["a"]) == (1, ["1+1", "1+2"])
    assert after["similarity"] != before["similarity"]
    assert after["transfer"] == before["transfer"] and np.ptp(after["transfer"]["faithfulness"]) > 0.01
    assert "Between a_digits=1 and the rest" in shown.out
    assert unit.read_bytes() == scores

    assert "run0 and run1" in edgewise("compare", "run0", "run1", "--out", "both").out
    assert [run["name"] for run in summary("both")["runs"]] == ["run0", "run1"]
    for folder in "run1", "both":
        page = Path(folder, "report.html").read_text()
        Path(folder, "report.html").unlink()
        edgewise("report", folder)
        assert Path(folder, "report.html").read_text() == page
    assert "holds no scores" in edgewise("evaluate", "both", status=2).err


def test_a_folder_is_resumed_by_its_own_run_and_refused_to_any_other(edgewise, saved, pairs):
    command = ["circuit", pairs, "--model", saved("gpt2", layers=2), "--out", "run"]
    edgewise(*command)
    scores = library.load("run").circuit().scores
    for name in "summary.json", summary("run")["stored_subtasks"][1]["unit"] + ".safetensors":
        Path("run", name).unlink()
    assert "did not finish" in edgewise("report", "run", status=2).err
    assert "already holds 3 of the 5" in edgewise(*command).err
    pd.testing.assert_series_equal(library.load("run").circuit().scores, scores)

    files = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    assert "differs in: probes" in edgewise(*command, "--probes", 3, status=2).err
    assert "differs in: model" in edgewise(*command, "--model", saved("gpt2", 1, layers=2), status=2).err
    assert "run's own files" in edgewise("export", "run", "--to", "run/summary.json", status=2).err
    Path(pairs).write_text(PAIRS.replace("m v o", "m u o"))
    assert "differs in: the pairs or blocks of" in edgewise(*command, status=2).err
    assert "is not empty" in edgewise(*command, "--out", ".", status=2).err
    assert {path: path.read_bytes() for path in Path("run").rglob("*.*")} == files


def test_the_default_folder_is_named_after_the_run(edgewise, saved, pairs):
    for steps in 1, 1, 2:
        edgewise("circuit", pairs, "--model", saved("gpt2", layers=2), "--steps", steps)
    assert [path.name[:-6] for path in Path("runs").iterdir()] == ["pairs-gpt2-0-"] * 2


def test_users_text_stays_text(edgewise, saved):
    names = ["</script><b>[bold]x[/red] :smile:", "=cmd|../x"]
    Path("odd.csv").write_text(PAIRS.replace("first", names[0]).replace("second", names[1]))
    shown = edgewise("stability", "odd.csv", "--model", saved("gpt2", layers=2), "--out", "run")
    assert all(name in shown.out for name in names)
    assert "</script><b>" not in Path("run/report.html").read_text()
    edgewise("export", "run", "--to", "scores.csv")
    assert list(pd.read_csv("scores.csv")["subtask"].unique()) == [names[0], "'" + names[1]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["no-such-task"], "nor a built-in task: addition"),
        (["addition", "--model", "./no/such/model"], "Cannot load the model './no/such/model'"),
        (["addition", "--model", "."], "Cannot load the model '.'"),
        (["addition", "--method", "eap"], "no gradient on the clean run"),
        (["addition", "--method", "magic"], "Unknown method 'magic'"),
        (["addition", "--n", 0], "n must be a whole number, 1 or more"),
        (["addition", "--device", "abacus"], "The device 'abacus' cannot be used"),
        (["addition", "--dtype", "int8"], "Unknown dtype 'int8'"),
        (["addition", "--pool-by", "colour"], "Cannot pool by 'colour'"),
        (["addition", "--contrast", "9+9"], "No subtask has the name"),
        (["addition", "--method", "exact", "--edges", "m0->m1"], "Stability compares whole circuits"),
        (["pairs.csv", "--transfer"], "has no fresh examples"),
        (["long.csv"], "Example 6 of subtask 'first': The input has 3,001 tokens, past the model's context of 2,048"),
        (["same.csv"], "nothing to score. Left out 1 of 1 example, since the two inputs are the same tokens"),
        (["same.csv", "--metric", "logit-diff"], "needs a `wrong_answer`"),
    ],
)
def test_bad_input_is_named(edgewise, saved, pairs, arguments, cause):
    Path("long.csv").write_text(PAIRS.replace("second", "first") + f"{'x' * 3000},y, 1, 2,first\n")
    Path("same.csv").write_text("clean,corrupted,answer\na b,a b, 1\n")
    assert cause in edgewise("stability", "--model", saved("gpt2", layers=2), *arguments, status=2).err
    assert not Path("runs").exists() or "nothing" in cause


def test_nan_weights_give_no_number(edgewise, pairs):
    model, tokenizer = tiny.hugging_face("llama", tie_word_embeddings=False), tiny.tokenizer()
    model.get_input_embeddings().weight.data[tokenizer.encode("z")] = float("nan")  # only a corrupted prompt has it
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    assert "NaN" in edgewise("circuit", pairs, "--model", "model", "--out", "run", status=2).err
    assert not Path("run/summary.json").exists()


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("from edgewise.cli.main import app; app(['stability', '--help'], standalone_mode=False)", "torch"),
        ("import edgewise; edgewise.analyze, edgewise.compare, edgewise.export, edgewise.load", "torch"),
        ("import edgewise; [getattr(edgewise, name) for name in edgewise.__all__]", "vl_convert"),
    ],
)
def test_slow_libraries_load_only_where_they_are_needed(code, unwanted):
    done = subprocess.run(
        [sys.executable, "-c", f"{code}; import sys; sys.exit({unwanted!r} in sys.modules)"], capture_output=True
    )
    assert done.returncode == 0, done.stderr


def test_output_survives_a_terminal_that_is_not_utf_8(monkeypatch):
    from edgewise.progress import Terminal

    monkeypatch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    Terminal().say("ρ \x1b[bold]")
    assert stream.buffer.getvalue() == b"\\u03c1 \\x1b[bold]\n"


def test_export_spares_the_task_and_writes_into_a_pipe(edgewise, saved):
    Path("task.csv").write_text("clean,answer,corrupted\na,1,b\n")
    edgewise("circuit", "task.csv", "--model", saved("gpt2", layers=2), "--out", "run")
    assert "is the run's task" in edgewise("export", "run", "--to", "task.csv", status=2).err
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as threads:
        read = threads.submit(Path("pipe").read_text)
        edgewise("export", "run", "--to", "pipe")
    assert read.result().startswith("edge,score") and Path("pipe").is_fifo()
