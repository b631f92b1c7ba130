from itertools import combinations, pairwise
from random import Random

import pytest
import torch
import transformers

from edgewise.engine.batches import batches, chunks
from edgewise.errors import EdgewiseError
from edgewise.models.loading.language_model import load_model
from edgewise.progress import ignore_progress
from tests import tiny


def fewest_by_trying_every_cut(costs, budget):
    return next(
        count + 1
        for count in range(len(costs))
        for cuts in combinations(range(1, len(costs)), count)
        if all(b - a == 1 or sum(costs[a:b]) <= budget for a, b in pairwise([0, *cuts, len(costs)]))
    )


def test_two_items_that_each_nearly_fill_the_budget_are_not_put_together():
    assert list(chunks([90, 99, 100, 100], float, 100)) == [[90], [99], [100], [100]]


@pytest.mark.parametrize("seed", range(40))
def test_chunks_keep_to_the_budget_and_are_as_few_as_can_be(seed):
    rng = Random(seed)
    costs = [rng.randrange(rng.choice([20, 60, 130])) for _ in range(10)]
    made = list(chunks(costs, float, 100))
    assert [cost for chunk in made for cost in chunk] == costs
    assert all(made) and all(len(chunk) == 1 or sum(chunk) <= 100 for chunk in made)
    assert len(made) == fewest_by_trying_every_cut(costs, 100)


def test_no_chunk_is_left_nearly_empty():
    assert sorted(map(len, chunks(range(10), lambda item: 30, 100))) == [2, 2, 3, 3]
    rng = Random(0)
    costs = sorted(rng.uniform(8, 20) for _ in range(500))
    sizes = list(map(sum, chunks(costs, float, 512)))
    assert max(abs(size - sum(costs) / len(sizes)) for size in sizes) < max(costs)


def test_nothing_and_free_items_are_chunked_too():
    assert list(chunks([], float, 100)) == []
    assert list(chunks([0, 0, 0], float, 100)) == [[0, 0, 0]]


@pytest.mark.parametrize("batch_tokens", range(8, 40, 3))
def test_only_a_batch_of_one_pair_exceeds_batch_tokens(batch_tokens):
    for batch in batches(tiny.model("llama").transformer, tiny.pairs(), batch_tokens, ignore_progress, cache=True):
        assert len(batch.pairs) == 1 or (len(batch.clean) <= batch_tokens and batch.variants >= 2)


def test_a_model_whose_mlp_is_an_identity_is_run_as_it_is():
    source = tiny.hugging_face("llama")
    source.model.layers[1].mlp = torch.nn.Identity()
    model, pair = load_model(source, tiny.tokenizer()).transformer, tiny.pairs((1,))[0]
    (batch,) = batches(model, [pair], 512, ignore_progress, cache=True)
    logits = model.logits(model.final_stream(batch.clean, batch.packed))
    torch.testing.assert_close(logits, source(torch.tensor([pair.clean])).logits[:, -1], atol=1e-4, rtol=1e-4)


def test_a_model_that_lacks_an_mlp_is_refused():
    source = tiny.hugging_face("llama")
    source.model.layers[1].mlp = None
    with pytest.raises(EdgewiseError, match="cannot be run on token ids alone"):
        load_model(source, tiny.tokenizer())


@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("bfloat16", 2)])
def test_a_cached_token_holds_its_id_and_its_keys_and_values_in_the_models_dtype(dtype, size):
    layers, heads, d_head = 3, 2, 8
    assert tiny.model("llama", dtype).transformer.cache_bytes == 8 + layers * 2 * heads * d_head * size


def test_a_cached_token_costs_less_in_a_deep_model_unless_its_row_is_long():
    deep, shallow = (tiny.model("llama3", layers=layers).transformer for layers in (12, 1))
    assert deep.cached_cost(10) < deep.cached_cost(500) < deep.cached_cost(5000) == shallow.cached_cost(10) == 1 / 8


def test_a_cached_token_costs_the_most_in_a_model_that_runs_whole_rows_again():
    config = transformers.MambaConfig(vocab_size=tiny.VOCAB, hidden_size=16, state_size=2, num_hidden_layers=12)
    model = load_model(tiny.randomised(transformers.MambaForCausalLM(config)), tiny.tokenizer()).transformer
    assert model.reruns_whole_rows and model.cached_cost(10) == 1 / 8
