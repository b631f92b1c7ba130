import pytest

from benchmarks import gpu
from benchmarks.counts import grid_counts, without_values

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
    assert "with accuracy and knockouts" in printed
    assert "chain of thought: 10 responses" in printed


def test_a_sample_has_fewer_subtasks(capsys):
    assert gpu.main(["--tiny", "--n", "2", "--sample"]) == 0
    printed = capsys.readouterr().out
    assert "fisher: 4 pairs in 2 subtasks" in printed and "chain of thought: 2 responses" in printed


def test_counted_products_grow_with_the_examples_and_operations_only_with_the_batches():
    traced, tokenizer = without_values(gpu.gemma("tiny", "meta")), gpu.gemma_like_tokenizer(1000)
    few, many = (grid_counts(traced, tokenizer, n, "fisher") for n in (40, 160))
    assert many["accuracy"]["FLOP"] / few["accuracy"]["FLOP"] == pytest.approx(4, rel=0.1)
    for stage in "accuracy", "fisher", "knockouts":
        for what in "operations", "waits":
            assert 0 < many[stage][what] < 1.05 * few[stage][what], (stage, what)
