"""Neurons in `evaluate` and in `stability`."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM

import edgewise
from edgewise import EdgewiseError
from edgewise.circuits.neurons import NeuronNames
from edgewise.circuits.soft import Blocks
from edgewise.cli.main import main
from edgewise.findings.neurons import neuron_findings
from edgewise.options.groups import AnalysisOptions
from edgewise.stats.estimates import Estimate
from edgewise.stats.neurons import NeuronKnockout, NeuronPair, NeuronSummary, Usage, compare_usage
from edgewise.stats.verdicts import Shares
from tests import seams, tiny
from tests.neurons.hooks import ROWS, hooked, loaded, units_of

pytestmark = pytest.mark.unchecked_shapes

QUIET = {"accuracy_n": 0, "progress": False, "metric": "logit-diff", "method": "eap", "neurons": True}
UNEQUAL = [*ROWS[:2], ROWS[2] | {"corrupted": "2c="}]


def pairs_of(run, subtask=None):
    return [pair for result in run._scores.scored(subtask) for pair in result.record.pairs]


@torch.no_grad()
def patched_logits(source, pair, names):
    donor = {name: x[list(pair.counterparts)] for name, x in hooked(source, pair.corrupted)[1].items()}
    mask = torch.tensor([name in names for name in donor]).expand(len(pair.clean), -1)
    return hooked(source, pair.clean, donor, mask)[0][-1]


@pytest.mark.parametrize("kind", ["dense", "with a norm after it", "experts, and a shared one"])
def test_evaluating_neurons_equals_plain_hooks(kind):
    source = loaded(kind).source
    rows = [row | {"subtask": "x"} for row in UNEQUAL]
    run = edgewise.circuit(rows, source, tokenizer=tiny.tokenizer(), **QUIET)
    top, every = run.circuit().top_neurons(12), set(units_of(source))

    def by_hooks(names):
        logits = ((pair, patched_logits(source, pair, names)) for pair in pairs_of(run))
        return pytest.approx(np.mean([float(x[p.answer[0]] - x[p.wrong[0]]) for p, x in logits]), abs=1e-4)

    without = edgewise.evaluate(run, neurons=12, knockout=True, progress=False)
    assert (without.metric, without.neurons, without.edges) == (by_hooks(top), 12, 0)
    assert without.metric != by_hooks([]) and "Without 12 neurons," in repr(without)
    if kind != "experts, and a shared one":  # where an MLP is left out whole, its shared expert's gate is ablated too
        assert edgewise.evaluate(run, circuit=top, random=0, progress=False).metric == by_hooks(every - {*top})
    # A whole MLP and another's neurons
    of_m1 = [name for name in every if name.startswith("m1.")][:20]
    mixed = edgewise.evaluate(run, circuit=["m0", *of_m1], knockout=True, random=0, progress=False)
    assert mixed.metric == by_hooks({*of_m1, *(name for name in every if name.startswith("m0."))})


@pytest.fixture(scope="module")
def run(tmp_path_factory, saved):
    out = tmp_path_factory.mktemp("neurons")
    return edgewise.stability(ROWS, saved("gpt2", layers=2), out=out, blocks=8, **QUIET)


def test_the_command_line_takes_top_neurons_and_names_in_a_file(run, tmp_path, monkeypatch, capsys):
    (tmp_path / "names.txt").write_text("\n".join(run.circuit().top_neurons(5)))

    def printed(*flags):
        monkeypatch.setattr("sys.argv", ["edgewise", "evaluate", str(run.path), "--knockout", *flags])
        with pytest.raises(SystemExit):
            main()
        return json.loads(capsys.readouterr().out)

    by_rank, by_name = printed("--neurons", "5"), printed("--circuit", str(tmp_path / "names.txt"))
    assert by_rank == by_name and by_rank["neurons"] == 5


@pytest.mark.parametrize(
    ("options", "mend"),
    [
        ({"circuit": "m1.n96"}, "m1.n0 to m1.n95"),
        ({"circuit": "m0,m1.e3"}, "m1.n0 to m1.n95"),
        ({"circuit": "m*.n3"}, "m0.n0 to m1.n95"),
        ({"neurons": 3, "top": 3}, "Leave out `top`"),
    ],
)
def test_mistakes_are_refused(run, options, mend):
    with pytest.raises(EdgewiseError, match=mend):
        edgewise.evaluate(run, progress=False, **options)


def test_a_mistaken_name_is_not_described(run):
    with pytest.raises(EdgewiseError, match=r"m1.n0 to m1.n95"):
        run.describe("m1.n*", progress=False)


def damage_by_hooks(source, run, of, on):
    """The even blocks choose 19 neurons, a tenth of all, and the odd ones test them. The whole task takes 4 pairs."""
    squares = np.vstack([result.blocks.neurons[::2] ** 2 for result in run._scores.scored(of)])
    chosen = np.array(list(units_of(source)))[np.argsort(-(squares / squares.sum(1, keepdims=True)).mean(0))[:19]]
    distances = 0
    for pair in (pair for pair in pairs_of(run, on) if pair.block % 2 and (on or pair.block < 4)):
        clean, corrupted = (hooked(source, x)[0][-1].detach().softmax(-1) for x in (pair.clean, pair.corrupted))
        moved = torch.stack([patched_logits(source, pair, chosen).softmax(-1), corrupted])
        distances += (moved - clean).abs().sum(1)
    return float(distances[0] / distances[1])


def test_subtasks_are_compared_by_knockouts_on_the_blocks_that_did_not_choose(run, saved):
    source, rows = AutoModelForCausalLM.from_pretrained(saved("gpt2", layers=2)), run.tables["Top neurons knocked out"]
    expected = [damage_by_hooks(source, run, of, on) for of, on in ("xx", "yx", "yy", "xy")]
    assert list(rows["neurons of"] + rows["knocked out on"]) == ["xx", "yx", "yy", "xy"]
    np.testing.assert_allclose(rows["damage"], expected, rtol=1e-3)
    assert run.summary["neurons"]["dissociation"]["value"] == pytest.approx(
        np.dot(expected, [1, -1, 1, -1]) / 2, abs=1e-4
    )
    assert any(f"they share {run.neuron_overlap['overlap'][0]:.0%} of their top 19" in x for x in run.findings)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_circuit_has_its_top_neurons_knocked_out(is_large, monkeypatch):
    if is_large:
        seams.compact_storage(monkeypatch, 40, 20)
    source = loaded("dense").source
    run = edgewise.circuit(ROWS, source, tokenizer=tiny.tokenizer(), blocks=8, **QUIET)
    (row,), expected = (
        run.tables["Top neurons knocked out"].to_dict("records"),
        damage_by_hooks(source, run, None, None),
    )
    assert (row["n"], row["damage"]) == (4, pytest.approx(expected, rel=1e-3))
    assert any(f"top 19 of 192 neurons moves the prediction {expected:.0%} as far" in x for x in run.findings)


def test_the_page_lists_neurons_that_help_above_zero(run):
    again = edgewise.analyze(edgewise.load(run.path))
    listed, scores = again.tables["Top neurons"], run.circuit().neuron_scores
    assert list(listed["neuron"]) == run.circuit().top_neurons(20)
    np.testing.assert_allclose(listed["score"], -scores[listed["neuron"]])
    assert again.tables["Neurons that subtasks share"].equals(run.neuron_overlap)
    assert listed["neuron"][0] in (run.path / "report.html").read_text()


def test_overlap_is_at_its_ceiling_only_for_subtasks_that_use_the_same_neurons():
    rng, names = np.random.default_rng(0), NeuronNames({"m0": 1000, "m1": 1000})

    def usage(first):
        scores = rng.normal(size=(6, 2000)).astype(np.float32)
        scores[:, first : first + 100] += 2
        return Usage.of(Blocks(scores, np.full(6, 4)), Shares.of(scores**4, False), names, 0)

    same, beside, elsewhere = (compare_usage(("a", "b"), usage(0), usage(first)) for first in (0, 100, 1000))
    assert 0.5 < same.ceiling < 0.9 and same.overlap == pytest.approx(same.ceiling, abs=0.06)
    assert beside.overlap < 0.1 and beside.same_mlps > 0.9 and elsewhere.same_mlps < 0.5


@pytest.mark.parametrize(
    ("own", "other", "error", "margin", "words"),
    [
        (0.8, 0.1, 0.05, 0.2, "but different neurons"),
        (0.8, 0.75, 0.05, 0.2, "and the same neurons"),
        (0.2, 0.2, 0.05, 0.2, "does not settle"),
        (0.03, 0.03, 0.05, 0.2, "a and b can do without"),
        (0.8, 0.4, 0.3, 0.2, "does not settle"),
        (0.8, 0.4, 0.05, 0.6, "and the same neurons"),
    ],
)
def test_the_finding_needs_sure_knockouts(own, other, error, margin, words):
    pairs = [NeuronPair(names=("a", x), same_mlps=0.9, overlap=y, ceiling=0.8) for x, y in (("b", 0.4), ("c", 0.3))]
    damages = {(of, on): Estimate(value=own if of == on else other, high=own + error) for of in "ab" for on in "ab"}
    knockouts = [NeuronKnockout(of=of, on=on, n=8, damage=damage) for (of, on), damage in damages.items()]
    d = Estimate(value=own - other, low=own - other - error, high=own - other + error)
    untested = NeuronSummary(count=90, top=[], by_subtask={}, compared=9, pairs=pairs, knockouts=[])
    tested = untested.model_copy(update={"knockouts": knockouts, "dissociation": d})
    (finding,), (without,) = (neuron_findings(each, AnalysisOptions(margin=margin)) for each in (tested, untested))
    assert words in finding and "a and b use the same MLPs" in finding
    assert "a and c use the same MLPs, and they share 30%" in without and "Knocking" not in without


def test_an_exported_table_has_the_neurons_after_the_edges(tmp_path):
    run = edgewise.circuit(ROWS[:2], loaded("dense").source, tokenizer=tiny.tokenizer(), **QUIET)
    edgewise.export(run, tmp_path / "scores.csv")
    expected = pd.concat([run.circuit().scores, run.circuit().neuron_scores])
    assert pd.read_csv(tmp_path / "scores.csv", index_col="name")["score"].to_dict() == pytest.approx(dict(expected))
