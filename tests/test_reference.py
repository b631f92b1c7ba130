"""Real models, against our own recorded scores and against those of the EAP-IG library."""

import json
from functools import cache, lru_cache

import numpy as np
import pandas as pd
import pytest

import edgewise
from tests import recorded, seams

pytestmark = pytest.mark.unchecked_shapes

MODELS = {
    "gpt2": ("openai-community/gpt2", 1e-4),
    "smollm2-135m": ("HuggingFaceTB/SmolLM2-135M", 1e-3),
    "pythia-70m": ("EleutherAI/pythia-70m", 2e-2),
}
FILES = [
    "gpt2.addition.eap-ig.kl",
    "gpt2.ioi-small.eap.logit-diff",
    "gpt2.ioi.eap-ig.logit-diff",
    "pythia-70m.addition-small.eap-ig.kl",
    "smollm2-135m.addition-small.eap-ig.kl",
]


@pytest.fixture(autouse=True)
def scores_alone(monkeypatch, no_attention_patterns):
    """Digests and the stages that change no score are left out, and subtasks of one pair share their batches."""
    seams.no_floor(monkeypatch)
    seams.no_digests(monkeypatch)
    seams.join_pieces(monkeypatch)


@pytest.fixture(scope="module", autouse=True)
def load_each_model_once():
    with pytest.MonkeyPatch.context() as patch:
        seams.wrap_loading(patch, lru_cache(1))
        yield


@cache
def run(folder, name):
    model, pairs, method, metric = name.split(".")
    options = {"method": method, "metric": metric, "accuracy_n": 0, "device": "cpu", "progress": False}
    return edgewise.circuit(folder / f"{pairs}.csv", MODELS[model][0], **options)


@pytest.mark.parametrize("case", recorded.CASES)
def test_recorded_scores_match(case):
    """GPT-2's estimates run in float32, as users' do. Elsewhere, float32 rounds too much for a tight test."""
    expected = pd.Series(json.loads(recorded.RECORDED.read_text())[case])
    dtype, rtol, atol = ("float32", 1e-3, 1e-5) if case in ("gpt2 eap-ig", "gpt2 fisher") else ("float64", 1e-5, 1e-9)
    scores = recorded.scores(case, dtype, expected.index)[expected.index]
    atol = 0 if "fisher" in case else atol  # a Fisher score is a sum of squares, so even the smallest is precise
    np.testing.assert_allclose(scores, expected, rtol=rtol, atol=atol)


def test_every_reference_file_is_checked(reference):
    assert sorted(path.name.removesuffix(".csv.gz") for path in reference.glob("*.csv.gz")) == FILES


@pytest.mark.parametrize("name", FILES)
def test_scores_match(reference, name):
    theirs = pd.read_csv(reference / f"{name}.csv.gz", index_col="edge")["score"]
    ours = run(reference, name).circuit().scores
    assert sorted(ours.index) == sorted(theirs.index)
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    print(f"{name}: relative error {error:.1e}")
    assert error < MODELS[name.split(".")[0]][1]


@pytest.mark.parametrize(("top", "left", "metric"), [(200, 169, -0.6781), (1000, 951, 1.5641)])
def test_hard_circuits_match(reference, top, left, metric):
    result = edgewise.evaluate(run(reference, "gpt2.ioi.eap-ig.logit-diff"), top, random=0, progress=False)
    assert result["edges"] == left
    assert [result[key] for key in ("empty", "metric", "full")] == pytest.approx([-0.1155, metric, 2.9462], abs=0.02)
    print(result)
