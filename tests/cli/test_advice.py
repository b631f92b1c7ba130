"""Advice in a refusal works when it is followed."""

import re
from itertools import product

import pytest

from edgewise import EdgewiseError
from edgewise.options.commands import CircuitOptions
from edgewise.options.groups import METHODS, METRICS
from edgewise.pipeline.plan import plan_study

CHOICES = {
    "method": [None, *METHODS],
    "metric": [None, *METRICS],
    "ablation": ["corrupted", "zero", "mean"],
    "patching": ["noisy-to-clean", "clean-to-clean"],
}


def followed(message, given):
    """The options after each of the mends that a message offers."""
    _, found, advice = message.partition("To mend this, ")
    assert found, message
    for mend in advice.split("; or "):
        to_give, _, to_leave = mend.partition("leave out")
        changed = given | dict(re.findall(r"--(\w+) ([\w-]+)", to_give))
        yield {name: value for name, value in changed.items() if f"`--{name}`" not in to_leave}


@pytest.mark.parametrize("task", ["addition", "ioi"])
@pytest.mark.parametrize(
    "more", [{}, {"steps": 2}, {"probes": 3, "refine": 2}, {"samples": 2}, {"verify": 2}, {"edges": "input->logits"}]
)
def test_each_mend_gives_a_plan_that_is_accepted(task, more):
    refused = 0
    for values in product(*CHOICES.values()):
        given = {"task": task, "n": 1, **dict(zip(CHOICES, values, strict=True)), **more}
        try:
            plan_study(CircuitOptions.of(**given))
        except EdgewiseError as error:
            refused += 1
            for mended in followed(str(error), given):
                assert mended != given and plan_study(CircuitOptions.of(**mended)).scoring.method
    assert refused > 50


def test_mean_ablation_leads_in_no_circle(edgewise, saved):
    """The advice was fisher, which refused the metric and sent the user back to eap-ig."""
    command = ["circuit", "ioi", "--model", saved("gpt2", layers=1), "--n", 1, "--metric", "logit-diff", "--dry-run"]
    said = edgewise(*command, "--ablation", "mean", status=2).err
    assert "give `--method eap`" in said and "fisher" not in said
    edgewise(*command, "--ablation", "mean", "--method", "eap")
