"""With no `--method`, the metric chooses one, unless an option was given that only one method takes."""

import pytest
import torch

import edgewise as library
from edgewise.options.commands import CircuitOptions
from edgewise.pipeline.plan import plan_study

pytestmark = pytest.mark.usefixtures("few_figures")

ROWS = [{"clean": "1 + 1 =", "corrupted": "1 + 2 =", "answer": " 2"}]


def total(logits, _):
    return logits.sum()


@pytest.mark.parametrize(
    ("task", "options", "method", "metric"),
    [
        ("addition", {}, "fisher", "kl"),
        (ROWS, {}, "fisher", "kl"),
        ("addition", {"metric": "joint-kl"}, "fisher", "joint-kl"),
        ("addition", {"metric": "logit-diff"}, "eap-ig", "logit-diff"),
        ("addition", {"metric": total}, "eap-ig", "function total"),
        ("ioi", {}, "eap-ig", "logit-diff"),
        ("greater-than", {}, "eap-ig", "prob-diff"),
        ("ioi", {"metric": "kl"}, "fisher", "kl"),
        ("ioi", {"method": "fisher"}, "fisher", "kl"),
        ("addition", {"method": "eap-ig"}, "eap-ig", "kl"),
        ("addition", {"steps": 10}, "eap-ig", "kl"),
        ("addition", {"steps": 5}, "eap-ig", "kl"),
        ("addition", {"probes": 4, "ablation": "zero", "refine": 2}, "fisher", "kl"),
        ("ioi", {"edges": "input->logits"}, "exact", "logit-diff"),
        ("addition", {"method": None, "edges": (), "floor": None}, "fisher", "kl"),
    ],
)
def test_the_method_and_metric_that_a_run_records(task, options, method, metric):
    arguments = plan_study(CircuitOptions.of(task=task, **options)).arguments
    assert (arguments["method"], arguments["metric"]) == (method, metric)


@pytest.mark.parametrize(
    ("command", "mend"),
    [
        ("circuit ioi --probes 4", "give `--method fisher`; or give `--metric kl`; or leave out `--probes`."),
        (
            "circuit addition --steps 2 --probes 4",
            "is eap-ig. To mend this, leave out `--steps`; or leave out `--probes`.",
        ),
        ("reproduce addition --steps 2 --probes 4", "leave out `--steps`; or leave out `--probes`."),
        ("circuit ioi --ablation zero", "give `--method fisher`; or give `--method eap`"),
        ("discover addition --steps 2", "give `--method eap-ig`; or leave out `--steps`."),
        ("track addition --model a/b --model a/c --steps 2", "give `--method eap-ig`; or leave out `--steps`."),
    ],
)
def test_an_option_that_the_default_does_not_take_is_refused_with_a_mend(edgewise, command, mend):
    assert mend in edgewise(*command.split(), status=2).err


@pytest.mark.parametrize(("metric", "method"), [("kl", "fisher"), ("logit-diff", "eap-ig")])
def test_a_dry_run_and_a_footer_name_the_method(edgewise, metric, method):
    command = ["circuit", "dyck", "--partition", "type", "--n", 2, "--metric", metric]
    assert f"Method: {method}, under {metric}, on " in edgewise(*command, "--dry-run").out
    edgewise(*command, "--out", "run")
    assert f"--method {method}" in library.load("run").summary["commands"]["shell"][0]


@pytest.mark.parametrize(
    ("metric", "options", "method"),
    [("kl", {}, "fisher"), (lambda output: output[:, 0], {}, "eap")],
)
def test_attribute_takes_fisher_under_kl_and_otherwise_eap(metric, options, method):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
        clean, corrupted = torch.randn(2, 5, 3)
    default, named = (library.attribute(network, clean, corrupted, metric, each, **options) for each in (None, method))
    assert default.scores.any() and default.scores.equals(named.scores)
