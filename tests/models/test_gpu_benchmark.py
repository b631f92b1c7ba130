import pytest

from benchmarks import gpu
from benchmarks.counts import grid_counts

pytestmark = pytest.mark.unchecked_shapes


@pytest.mark.parametrize(("shape", "weights"), [("gemma-2-2b", 2_614_341_888), ("gemma-2-9b", 9_241_705_984)])
def test_the_models_are_as_large_as_gemmas(shape, weights):
    assert gpu.gemma(shape, "meta").num_parameters() == weights


def test_digits_are_tokenised_one_by_one():
    tokenizer = gpu.gemma_like_tokenizer(1000)
    assert tokenizer.tokenize("12 + 3 = 15\n") == ["1", "2", " +", " ", "3", " =", " ", "1", "5", "\n"]
    assert len(tokenizer) == 1000


def test_both_studies_run_at_a_tiny_size(capsys):
    assert gpu.main(["--tiny", "--n", "2"]) == 0
    printed = capsys.readouterr().out
    assert "fisher: 8 pairs in 4 subtasks" in printed and "eap-ig: 8 pairs in 4 subtasks" in printed
    assert "chain of thought: 10 responses" in printed


def test_a_sample_has_fewer_subtasks(capsys):
    assert gpu.main(["--tiny", "--n", "2", "--sample"]) == 0
    printed = capsys.readouterr().out
    assert "fisher: 4 pairs in 2 subtasks" in printed and "chain of thought: 2 responses" in printed


def test_counted_products_grow_with_the_examples_and_operations_only_with_the_batches():
    model, tokenizer = gpu.gemma("tiny", "meta"), gpu.gemma_like_tokenizer(1000)
    few, many = ([row.value for row in grid_counts(model, tokenizer, n)[1:3]] for n in (40, 160))
    assert many[0] / few[0] == pytest.approx(4, rel=0.1) and many[1] / few[1] == pytest.approx(1, rel=0.05)
