"""What holds for every method: the table, the interface to models/, and graphs whose layers differ."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import edgewise
from edgewise import EdgewiseError, models
from edgewise.methods.activations import patch_activations
from edgewise.methods.experiment import Experiment
from edgewise.methods.interventions import run_circuits
from edgewise.methods.scoring import method_sums, score_blocks
from edgewise.models.loading.language_model import load_model
from edgewise.options.groups import METHODS, ScoringOptions
from tests import tiny
from tests.computations import in_blocks

PACKAGE = Path(edgewise.__file__).parent
STUDY = """
import sys
sys.modules["altair"] = sys.modules["vl_convert"] = None  # a study that is not saved needs neither
import edgewise
from edgewise.options.groups import ScoringOptions
assert ScoringOptions(method="gradient-x-output") and "torch" not in sys.modules
options = {"digits": 1, "n": 4, "metric": "logit-diff", "ablation": "zero", "progress": False}
for method in "gradient-x-output", "eap":
    print(*edgewise.circuit("addition", sys.argv[1], method=method, **options).circuit().scores)
assert edgewise.stability("dyck", n=2, partition="type", progress=False).findings
"""


def test_the_worked_example_of_the_docs_adds_a_method(tmp_path, saved):
    """Its file and its entry are put into a copy of the package. It should equal `eap` under zero ablation."""
    doc = (Path(__file__).parents[2] / "docs/architecture.md").read_text().partition("## Adding a method")[2]
    module, entry = re.findall(r"```python\n(.*?)```", doc, re.DOTALL)[:2]
    methods = shutil.copytree(PACKAGE, tmp_path / "edgewise", ignore=shutil.ignore_patterns("*.opt-*")) / "methods"
    (methods / "gradient_x_output.py").write_text(module)
    table = methods.parent / "options/groups.py"
    table.write_text(table.read_text().replace("METHODS = {", "METHODS = {" + entry))
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", STUDY, saved("llama")], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    toy, eap = (np.array(line.split(), float) for line in done.stdout.splitlines())
    assert np.abs(eap).max() > 0.01
    np.testing.assert_allclose(toy, eap, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"method": "fisher", "metric": "logit-diff"},
            "fisher estimates a KL divergence, so it cannot score logit-diff",
        ),
        ({"method": "eap", "metric": "kl"}, "eap cannot score kl"),
        ({"ablation": "zero"}, "eap-ig integrates toward the corrupted run, so it has no zero ablation"),
        ({"method": "eap-ig", "refine": 3, "metric": "kl"}, "To mend this, give `--method fisher`"),
        ({"refine": 3, "method": "exact"}, "The method exact gives no estimate to refine."),
        (
            {"method": "eap-ig", "edges": "input->logits"},
            "Only the method exact scores chosen edges; the others give all at once.",
        ),
        ({"method": "eap", "steps": 2}, "Only the method eap-ig takes steps."),
        ({"probes": 3}, "Only the method fisher takes probes."),
        ({"floor": "text.txt"}, "Only the method fisher has a floor."),
    ],
)
def test_options_that_do_not_fit_the_method_are_refused(options, message):
    with pytest.raises(EdgewiseError, match=re.escape(message)):
        ScoringOptions(**options).resolved("logit-diff", options)


@pytest.mark.parametrize("method", METHODS)
def test_only_fisher_has_probes_in_its_identity(method):
    keys = ScoringOptions(method=method).identity().keys()
    assert keys & {"steps", "edges", "probes", "floor", "refine"} == {"steps", "edges"} | (
        {"probes"} if method == "fisher" else set()
    )


@pytest.mark.parametrize("method", METHODS)
def test_progress_adds_up_to_one(method):
    fractions, experiment = [], Experiment(tiny.model("no-norm").transformer, tiny.pairs(), tiny.log_likelihood, 20)
    score_blocks(experiment, ScoringOptions(method=method), fractions.append)
    assert len(fractions) > 1 and min(fractions) > -1e-9
    assert sum(fractions) == pytest.approx(1)


def test_the_methods_use_only_the_calls_that_every_network_has():
    interface = set(re.findall(r"`(\w+)`", models.__doc__))
    for path in PACKAGE.glob("methods/*.py"):
        code = path.read_text()
        assert set(re.findall(r"\bmodel\.(\w+)", code)) <= interface, path
        assert not re.findall(r"\.(?:layers|parts|attention|mlp|n_heads)\b", code), path


def test_the_stages_do_not_ask_what_kind_of_model_they_have():
    asks = re.compile(r"isinstance\(.*\b(Classifier|LanguageModel|\w+Engine|Network|Encoder|\w+Reader)\b")
    for folder in "methods", "workers", "pipeline", "studies":
        assert not [path.name for path in (PACKAGE / folder).rglob("*.py") if asks.search(path.read_text())]


@pytest.fixture(scope="module")
def without_an_mlp():
    """A model whose middle layer has no MLP, one whose MLP there writes zeros, and the edges that both have."""
    source = tiny.hugging_face("mistral")
    source.model.layers[1].mlp.down_proj.weight.data.zero_()
    regular = load_model(source, tiny.tokenizer(), dtype="float64").transformer
    layer = source.model.layers[1]

    def attention_only(self, hidden_states, **arguments):
        return hidden_states + self.self_attn(self.input_layernorm(hidden_states), **arguments)[0]

    layer.__class__ = type("WithoutMLP", (type(layer),), {"forward": attention_only})
    irregular = load_model(source, tiny.tokenizer(), dtype="float64").transformer
    assert "m1" not in irregular.graph.sources
    return irregular, regular, regular.graph.edge_numbers(irregular.graph.edge_names())


@pytest.mark.parametrize("method", METHODS)
def test_every_method_scores_a_model_whose_layers_differ(without_an_mlp, method):
    *both, edges = without_an_mlp
    experiments = (Experiment(model, tiny.pairs()[:2], tiny.log_likelihood, 512) for model in both)
    irregular, regular = (method_sums(in_blocks(each, 2), ScoringOptions(method=method))[0] for each in experiments)
    torch.testing.assert_close(irregular, regular[:, edges], atol=1e-12, rtol=0)


@pytest.mark.parametrize("ablation", ["corrupted", "mean"])
def test_circuits_and_activations_are_patched_in_a_model_whose_layers_differ(without_an_mlp, ablation):
    *both, edges = without_an_mlp
    irregular, regular = (Experiment(model, tiny.pairs(), "kl", 512).ablating(ablation) for model in both)
    mask = np.random.default_rng(0).random(regular.model.graph.n_edges) < 0.5
    torch.testing.assert_close(
        run_circuits(irregular, [mask[edges]]), run_circuits(regular, [mask]), atol=1e-12, rtol=0
    )
    if ablation == "corrupted":
        ours, right = (patch_activations(each, tiny.model("mistral").tokenizer) for each in (irregular, regular))
        np.testing.assert_allclose(ours.heads["swap"].recovery, right.heads["swap"].recovery, atol=1e-12)
