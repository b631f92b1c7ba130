import re

import pytest
import transformers

import edgewise as library
from benchmarks.census.tiny_models import tiny_model
from tests import tiny
from tests.variants import quantised


def test_it_prints_the_graph_the_memory_and_the_checks(edgewise, saved):
    out = edgewise("inspect", saved("pythia"), "--batch-tokens", 100).out
    model = tiny.model("pythia", "float32")
    assert f"17 nodes and {model.transformer.graph.n_edges:,} edges" in out
    assert "layers 0-2: 4 heads (a, packed), MLP (m) in parallel" in out
    assert "a batch of 100 tokens" in out and "float32 on cpu" in out
    rows = re.findall(r"(\d\.\de[-+]\d+) +(\d\.\de-\d+)$", out, re.MULTILINE)
    assert len(rows) == 1 + len(model.traced.checks)
    assert all(float(error) < float(tolerance) for error, tolerance in rows)
    assert out == f"{library.inspect(saved('pythia'), batch_tokens=100)}\n"


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("mamba", r"state-space mixer \(s, padded\)\n  Padded is the plain way"),
        ("mixtral", r"heads \(a, packed\), mixture of experts \(m\)"),
        ("deepseek_v3", r"whole attention \(a, \w+\).*Kept whole, since q, k and v are not linear .*: a0, a1"),
    ],
)
def test_it_names_each_kind_of_node(kind, expected):
    assert re.search(expected, str(library.inspect(tiny_model(kind), tokenizer=tiny.tokenizer())), re.DOTALL)


def test_quantised_weights_have_their_own_size_and_check(tmp_path):
    narrow, plain = (
        library.inspect(each, tokenizer=tiny.tokenizer()) for each in (quantised(tmp_path, "nf4"), tmp_path)
    )
    assert narrow.memory["the weights"] < 0.4 * plain.memory["the weights"]
    assert narrow.checks[-1].claim.startswith("Each quantised layer") and len(narrow.checks) == len(plain.checks) + 1


def test_a_refused_model_exits_with_2_and_the_module_at_fault(edgewise, tmp_path):
    sizes = {"hidden_size": 16, "word_embed_proj_dim": 16, "ffn_dim": 8, "num_attention_heads": 2, "vocab_size": 300}
    config = transformers.OPTConfig(do_layer_norm_before=False, num_hidden_layers=2, **sizes)
    transformers.OPTForCausalLM(config).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    assert "model.decoder.layers.0.self_attn_layer_norm" in edgewise("inspect", tmp_path / "model", status=2).err


def test_an_unknown_option_is_refused():
    with pytest.raises(library.EdgewiseError, match="Did you mean 'dtype'"):
        library.inspect("edgewise/dyck-2", dtyp="float32")
