"""Nothing is computed in 16 bits by default where that gives rounding error, and no result mixes two dtypes."""

import copy
from html import unescape

import pytest
import torch
import transformers

import edgewise
from edgewise.models.loading import language_model as loading
from tests import seams, tiny
from tests.tracked import save, track, without_head

pytestmark = pytest.mark.usefixtures("few_figures")
CUDA = torch.device("cuda")
SMALL = {"digits": 1, "n": 2, "accuracy_n": 0, "progress": False}


def narrow_and_wide(family):
    narrow = tiny.hugging_face(family, layers=1).bfloat16()
    return narrow, copy.deepcopy(narrow).float()


def circuit(model, **options):
    return edgewise.circuit("addition", model, tokenizer=tiny.tokenizer(), **SMALL | options)


def exact_scores(run):
    return {each["edge"]: each["exact"] for each in run.summary["verification"][0]["edges"]}


@pytest.fixture
def as_on_cuda(monkeypatch):
    """The CPU gets the dtype that CUDA would."""
    seams.dtypes_as_on(monkeypatch, CUDA)


@pytest.mark.parametrize(("family", "method"), [("llama", "exact"), ("gpt2", "eap")])
def test_a_model_in_memory_in_16_bits_gets_the_scores_of_float32_where_it_needs_them(family, method):
    narrow, wide = narrow_and_wide(family)
    options = {"method": method, "metric": "logit-diff"}
    run = circuit(narrow, **options)
    assert run.circuit().scores.equals(circuit(wide, **options).circuit().scores) and not run.summary["notices"]
    assert {weight.dtype for weight in narrow.parameters()} == {torch.bfloat16}
    assert edgewise.evaluate(run, 500, random=0, progress=False)["faithfulness"] == 1

    ids = torch.tensor([[0, 5, 6, 7]]), torch.tensor([[0, 9, 6, 7]])
    found = [edgewise.attribute(each, *ids, lambda x: x[:, -1, 3], method=method).scores for each in (narrow, wide)]
    assert found[0].equals(found[1])


def test_patch_widens_a_model_in_memory():
    options = {"tokenizer": tiny.tokenizer(), "n": 2, "progress": False}
    narrow, wide = (edgewise.patch("ioi", each, **options).summary for each in narrow_and_wide("llama"))
    assert narrow["patching"] == wide["patching"] and narrow["model"]["dtype"] == "float32"


def test_a_run_in_16_bits_is_verified_in_float32():
    narrow, wide = narrow_and_wide("llama")
    run = circuit(narrow, verify=99)
    assert (run.summary["model"]["dtype"], run.summary["model"]["exact_dtype"]) == ("bfloat16", "float32")
    assert exact_scores(run) == exact_scores(circuit(wide, verify=99))
    assert exact_scores(run) != exact_scores(circuit(narrow, verify=99, dtype="bfloat16"))


@pytest.mark.parametrize("random_weights", [False, True])
def test_on_cuda_refine_is_added_to_a_stored_run_and_patches_in_float32(as_on_cuda, tmp_path, random_weights):
    narrow, _ = narrow_and_wide("llama")
    folder, options = str(save(tmp_path, {"m": narrow}) / "m"), {"random_weights": random_weights}
    first = circuit(folder, out=tmp_path / "run", **options)
    stored = {path: path.stat().st_mtime_ns for path in first.path.glob("pieces/subtask-*")}
    # Exact scores that were asked for in 16 bits are not taken for the others.
    rounded = circuit(folder, out=first.path, refine=99, dtype="bfloat16", **options).circuit().scores
    circuit(folder, out=first.path, refine=99, **options)
    refined = edgewise.load(first.path)
    assert first.summary["model"]["dtype"] == refined.summary["model"]["dtype"] == "bfloat16"
    assert stored == {path: path.stat().st_mtime_ns for path in first.path.glob("pieces/subtask-*")}

    weights = loading.load_model(folder, random_seed=0 if random_weights else None).source
    right = circuit(weights, method="exact", dtype="float32").circuit().scores
    assert (refined.circuit().scores - right).abs().max() < 1e-3 * right.max() < (rounded - right).abs().max()
    assert "--dtype" not in unescape((first.path / "report.html").read_text()).rpartition("To repeat this")[2][:999]


@pytest.mark.parametrize("order", [1, -1])
def test_track_runs_checkpoints_in_memory_in_the_wider_of_their_dtypes(order):
    models = dict(zip("ab", narrow_and_wide("llama")[::order], strict=True))
    first, last = track(models, tokenizer=tiny.tokenizer(), n=2).summary["checkpoints"]
    assert first["model"]["dtype"] == last["model"]["dtype"] == "float32" and first["top_edges"] == last["top_edges"]


def test_on_cuda_track_runs_checkpoints_that_were_saved_in_two_dtypes_in_float32(as_on_cuda, tmp_path):
    config = transformers.StableLmConfig(
        vocab_size=tiny.VOCAB, hidden_size=32, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=4
    )
    model = tiny.randomised(transformers.AutoModelForCausalLM.from_config(config))
    save(tmp_path, {"step-1": model, "step-2": without_head(model, "a0.h0").bfloat16()})
    points = track(checkpoints=tmp_path, n=2).summary["checkpoints"]
    assert [point["model"]["dtype"] for point in points] == ["float32", "float32"]
